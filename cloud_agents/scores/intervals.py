"""95% confidence intervals for scores, which say how much they owe to the choice of rows."""

import math
from collections.abc import Sequence
from statistics import fmean, stdev

import numpy as np

from cloud_agents.scores.classification import Confusion, macro_f1

Interval = tuple[float, float]

Z, DRAWS = 1.959964, 2000


def of_a_mean(values: Sequence[float]) -> Interval | None:
    """Return Wilson's interval for zeros and ones, and the normal one for other values."""
    mean, count = fmean(values), len(values)
    if set(values) <= {0, 1}:
        centre, scale = mean + Z**2 / (2 * count), 1 + Z**2 / count
        half = Z * math.sqrt(mean * (1 - mean) / count + Z**2 / (4 * count**2))
        return max(0.0, min(mean, (centre - half) / scale)), min(
            1.0, max(mean, (centre + half) / scale)
        )
    if count < 2:
        return None
    half = Z * stdev(values) / math.sqrt(count)
    return mean - half, mean + half


def of_macro_f1(confusion: Confusion) -> Interval:
    """Return a Bayesian bootstrap's interval.

    One more right and one more wrong answer, spread over the labels, keep a perfect score on a
    few rows from seeming certain.
    """
    labels = np.arange(len(confusion.labels))
    right, wrong = (np.stack([labels, np.roll(labels, shift)], 1) for shift in (0, 1))
    cells = np.concatenate([confusion.cells, right, wrong])
    counts = [*confusion.counts.values(), *[1 / len(labels)] * (2 * len(labels))]
    generator, least = np.random.RandomState(0), np.finfo(float).tiny
    draws = [macro_f1(cells, generator.gamma(counts) + least) for _ in range(DRAWS)]
    low, high = np.percentile(draws, [2.5, 97.5]).tolist()
    return min(low, confusion.macro_f1), max(high, confusion.macro_f1)
