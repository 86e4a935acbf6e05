"""Which examples each step trains on, and how they are dealt into jobs."""

import hashlib
import math
from collections.abc import Iterable, Sequence

import numpy as np

from cloud_agents.config import Settings
from cloud_agents.data import Corpus, Examples
from cloud_agents.data.split import rows_of
from cloud_agents.engine.batch import TokenRow

EVALUATION_JOB_FACTOR = 8  # Without gradients, a job of this many times the rows is still short.


class Batches:
    """A step's batch follows from its number alone, so a resume needs no more state."""

    def __init__(self, config: Settings, corpus: Corpus) -> None:
        self.config, self.corpus = config, corpus
        self.examples = len(corpus.train) // config.rows_together
        self.batches_per_pass = math.ceil(self.examples / config.global_batch)
        self.steps_per_epoch = config.steps_per_epoch or self.batches_per_pass
        self.steps = config.max_steps or config.num_epochs * self.steps_per_epoch
        self._order: tuple[int, np.ndarray] | None = None

    def batch(self, step: int) -> list[int]:
        """Return the examples of a step, which counts from 1. Each pass has an order of its own."""
        number, index = divmod(step - 1, self.batches_per_pass)
        if self._order is None or self._order[0] != number:
            # NumPy promises that this generator, unlike its newer ones, will never change.
            generator = np.random.RandomState([self.config.seed, number])
            self._order = number, generator.permutation(self.examples)
        size = self.config.global_batch
        return [int(i) for i in self._order[1][index * size : (index + 1) * size]]

    def dealt(self, step: int) -> list[list[int]]:
        """Return the examples of each of the step's jobs."""
        return self._dealt(self.corpus.train, self.batch(step), self.config.jobs_per_step)

    def rows(self, examples: Iterable[int]) -> list[TokenRow]:
        return self._rows(self.corpus.train, examples)

    def held_out_jobs(self) -> list[list[TokenRow]]:
        config, held_out = self.config, self.corpus.held_out
        examples = range(len(held_out) // config.rows_together)
        rounds = math.ceil(len(examples) / (config.global_batch * EVALUATION_JOB_FACTOR))
        dealt = self._dealt(held_out, examples, rounds * config.jobs_per_step)
        return [self._rows(held_out, job) for job in dealt]

    def seed(self, step: int, job: int) -> int:
        digest = hashlib.sha256(f"{self.config.seed}:{step}:{job}".encode()).digest()
        return int.from_bytes(digest[:4])

    def _dealt(self, rows: Examples, examples: Sequence[int], jobs: int) -> list[list[int]]:
        lengths = [sum(len(row.tokens) for row in self._rows(rows, [each])) for each in examples]
        return [[examples[i] for i in job] for job in deal(np.array(lengths), jobs)]

    def _rows(self, rows: Examples, examples: Iterable[int]) -> list[TokenRow]:
        return [TokenRow(*rows[index]) for index in rows_of(examples, self.config.rows_together)]


def deal(lengths: np.ndarray, jobs: int) -> list[list[int]]:
    """Give each job equally many examples, give or take one, and about equally many tokens."""
    longest_first = np.argsort(-lengths, kind="stable")
    dealt = [longest_first[start::jobs].copy() for start in range(min(jobs, len(lengths)))]
    for _ in lengths:
        loads = [lengths[job].sum() for job in dealt]
        heavy, light = dealt[int(np.argmax(loads))], dealt[int(np.argmin(loads))]
        gap = max(loads) - min(loads)
        if gap <= max(loads) / 200:
            break
        gaps = np.abs(gap - 2 * np.subtract.outer(lengths[heavy], lengths[light]))
        give, take = np.unravel_index(gaps.argmin(), gaps.shape)
        if gaps[give, take] >= gap:
            break
        heavy[give], light[take] = light[take], heavy[give]
    # Rows of like length then share a micro-batch, and need the least padding.
    return [sorted(job, key=lambda i: (-lengths[i], i)) for job in dealt]
