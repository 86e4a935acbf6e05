"""Which examples each step trains on, and how they are dealt into jobs."""

import hashlib
import math
from collections.abc import Sequence
from itertools import zip_longest
from typing import NamedTuple

import numpy as np

from cloud_agents.config import Settings
from cloud_agents.data import Corpus, Example

EVALUATION_JOB_FACTOR = 8  # Without gradients, a job of this many times the rows is still short.


class JobSpec(NamedTuple):
    """One job's part of the batches of a round, which begins at `step`."""

    step: int
    number: int
    hands: list[list[Example]]
    seed: int

    @property
    def rows(self) -> list[Example]:
        return [row for hand in self.hands for row in hand]


class Plan:
    """A step's jobs depend on its number alone, so resuming needs no state of a data loader."""

    def __init__(self, config: Settings, corpus: Corpus) -> None:
        self._config, self._corpus = config, corpus
        self._batches_per_pass = math.ceil(len(corpus.train) / config.global_batch)
        self._order: tuple[int, np.ndarray] | None = None
        self.steps_per_epoch = config.steps_per_epoch or self._batches_per_pass
        self.steps = config.max_steps or config.num_epochs * self.steps_per_epoch

    def batch(self, step: int) -> list[int]:
        """The examples of a step, which counts from 1. Each pass has an order of its own."""
        number, index = divmod(step - 1, self._batches_per_pass)
        if self._order is None or self._order[0] != number:
            # NumPy promises that this generator, unlike its newer ones, will never change.
            generator = np.random.RandomState([self._config.seed, number])
            self._order = number, generator.permutation(len(self._corpus.train))
        size = self._config.global_batch
        return [int(i) for i in self._order[1][index * size : (index + 1) * size]]

    def round_after(self, step: int) -> range:
        """The steps that one update of the weights covers. None reaches into another epoch."""
        return range(step + 1, min(self._end_of_round(step), self.steps) + 1)

    def is_between_rounds(self, step: int) -> bool:
        return self._end_of_round(step - 1) == step

    def jobs_for(self, steps: range) -> list[JobSpec]:
        train, jobs = self._corpus.train, self._config.jobs_per_step
        dealt = [deal([train[index] for index in self.batch(step)], jobs) for step in steps]
        return [
            JobSpec(steps.start, number, list(hands), self._seed(steps.start, number))
            for number, hands in enumerate(zip_longest(*dealt, fillvalue=[]))
        ]

    def evaluation_jobs(self, step: int) -> list[JobSpec]:
        config, held_out = self._config, self._corpus.held_out
        rounds = math.ceil(len(held_out) / (config.global_batch * EVALUATION_JOB_FACTOR))
        rows = [held_out[index] for index in range(len(held_out))]
        hands = deal(rows, rounds * config.jobs_per_step)
        return [JobSpec(step, number, [hand], 0) for number, hand in enumerate(hands)]

    def _end_of_round(self, step: int) -> int:
        length = self._config.steps_per_round
        within = step % self.steps_per_epoch
        return step - within + min((within // length + 1) * length, self.steps_per_epoch)

    def _seed(self, step: int, index: int) -> int:
        digest = hashlib.sha256(f"{self._config.seed}:{step}:{index}".encode()).digest()
        return int.from_bytes(digest[:4])


def deal(rows: Sequence[Example], jobs: int) -> list[list[Example]]:
    """Hands of equally many rows, give or take one, and of about equally many tokens."""
    lengths = np.array([len(row.tokens) for row in rows])
    longest_first = np.argsort(-lengths, kind="stable")
    hands = [longest_first[start::jobs].copy() for start in range(min(jobs, len(rows)))]
    for _ in rows:
        loads = [lengths[hand].sum() for hand in hands]
        heavy, light = hands[int(np.argmax(loads))], hands[int(np.argmin(loads))]
        gap = max(loads) - min(loads)
        if gap <= max(loads) / 200:
            break
        gaps = np.abs(gap - 2 * np.subtract.outer(lengths[heavy], lengths[light]))
        give, take = np.unravel_index(gaps.argmin(), gaps.shape)
        if gaps[give, take] >= gap:
            break
        heavy[give], light[take] = light[take], heavy[give]
    # Rows of like length then share a micro-batch, and need the least padding.
    return [[rows[i] for i in sorted(hand, key=lambda i: (-lengths[i], i))] for hand in hands]
