"""A classifier's figures, as scikit-learn defines them."""

from collections import Counter
from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

ACCURACY, MACRO_F1 = "accuracy", "macro_f1"


class Confusion:
    """Counts each pair of a true and a given label. Its `labels` are those on either side."""

    def __init__(self, pairs: Iterable[tuple[str, str]]) -> None:
        self.counts = Counter(pairs)
        self.labels = sorted({label for pair in self.counts for label in pair})
        index = {label: number for number, label in enumerate(self.labels)}
        self.cells = np.array([[index[label] for label in pair] for pair in self.counts])

    @property
    def macro_f1(self) -> float:
        return macro_f1(self.cells, np.array(list(self.counts.values())))

    def classes(self) -> dict[str, dict[str, float]]:
        totals = _totals(self.cells, np.array(list(self.counts.values())))
        return {
            label: {
                "precision": right / given if given else 0.0,
                "recall": right / true if true else 0.0,
                "f1": 2 * right / (true + given),
                "support": int(true),
            }
            for label, (right, true, given) in zip(self.labels, totals.T.tolist(), strict=True)
        }

    def by_true_label(self) -> dict[str, dict[str, int]]:
        rows: dict[str, dict[str, int]] = {}
        for (true, given), count in sorted(self.counts.items()):
            rows.setdefault(true, {})[given] = count
        return rows


def macro_f1(cells: NDArray[np.int64], counts: NDArray[np.float64]) -> float:
    """Return the labels' mean F1. Each cell is the index of a true label and of a given one."""
    right, true, given = _totals(cells, counts)
    return float(np.mean(2 * right / (true + given)))


def _totals(cells: NDArray[np.int64], counts: NDArray[np.float64]) -> NDArray[np.float64]:
    """Return how often each label was right, was the true one, and was given."""
    (true, given), size = cells.T, cells.max() + 1
    parts = (true, counts * (true == given)), (true, counts), (given, counts)
    return np.array([np.bincount(labels, weights, size) for labels, weights in parts])
