"""Which examples each step trains on, and how they are split into leaves."""

import hashlib
import math
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike

from cloud_agents.config import Settings
from cloud_agents.data import Corpus, Examples
from cloud_agents.data.split import rows_of
from cloud_agents.jobs import JobType, TopK
from cloud_agents.objectives.leaves import LeafRule, balance
from cloud_agents.work.request import Request
from cloud_agents.work.rows import Leaf, TokenRow, distinct_tokens, prefix_length
from cloud_agents.work.saved import SavedOutputs

ROWS_MEASURED = 50_000  # Among more than these, one is taken to be of full length.


def seed_of(*numbers: int) -> int:
    return int.from_bytes(hashlib.sha256(":".join(map(str, numbers)).encode()).digest()[:4])


class Split(NamedTuple):
    """A split has rows in leaves, the most examples of one pass, and the examples' indices.

    `skipped` rows count in their step, and have no gradient.
    """

    leaves: Sequence[Leaf]
    batch_size: int
    examples: Sequence[int] = ()
    skipped: Sequence[TokenRow] = ()

    @property
    def rows(self) -> list[TokenRow]:
        return [row for leaf in self.leaves for row in leaf.rows]

    def with_arrays(self, **arrays: Iterable[ArrayLike]) -> Self:
        """Give each row, in order, its own entry of each name."""
        own = (dict(zip(arrays, each, strict=True)) for each in zip(*arrays.values(), strict=True))
        leaves = [
            leaf._replace(rows=[row.with_arrays(**next(own)) for row in leaf.rows])
            for leaf in self.leaves
        ]
        return self._replace(leaves=leaves)

    def request(self, job_type: JobType, step: int, name: str = "job") -> Request:
        return Request(job_type, self.leaves, self.batch_size, step, name)


class Teacher(NamedTuple):
    """This is what a teacher is asked for, and where its outputs are kept."""

    top: TopK
    saved: SavedOutputs


class Batches:
    """A step's batch follows from its number alone, so a resume needs no more state."""

    def __init__(self, config: Settings, corpus: Corpus, trained_weights: int) -> None:
        self.config, self.corpus = config, corpus
        self.examples = len(corpus.train) // config.rows_together
        self.batches_per_pass = math.ceil(self.examples / config.global_batch)
        self.steps_per_epoch = config.steps_per_epoch or self.batches_per_pass
        self.steps = config.max_steps or config.num_epochs * self.steps_per_epoch
        self.leaves = LeafRule(config, trained_weights)
        self.teacher: Teacher | None = None
        self._order: tuple[int, np.ndarray] | None = None

    def batch(self, step: int) -> list[int]:
        """Return the examples of a step, which counts from 1."""
        number, index = divmod(step - 1, self.batches_per_pass)
        size = self.config.global_batch
        return [int(i) for i in self.order(number)[index * size : (index + 1) * size]]

    def order(self, number: int) -> np.ndarray:
        """Return the examples in the order of a pass, which counts from 0."""
        if self._order is None or self._order[0] != number:
            # NumPy promises that this generator, unlike its newer ones, will never change.
            generator = np.random.RandomState([self.config.seed, number])
            self._order = number, generator.permutation(self.examples)
        return self._order[1]

    @cached_property
    def longest_row(self) -> int:
        parts = self.corpus.train, self.corpus.held_out
        if sum(map(len, parts)) > ROWS_MEASURED:
            return self.config.max_length
        return max(len(rows[index].tokens) for rows in parts for index in range(len(rows)))

    def split(self, step: int, *, trains: bool = True) -> Split:
        return self._split(self.corpus.train, self.batch(step), step, trains)

    @cached_property
    def held_out(self) -> list[Split]:
        """Return a split of each source's held-out rows."""
        sources, together = self.corpus.held_out.sources.values(), self.config.rows_together
        return [self._split(rows, range(len(rows) // together), 0, False) for rows in sources]

    def seeded(self, step: int, parts: Iterable[Sequence[TokenRow]]) -> list[Leaf]:
        """Return a leaf for each part, with a seed of its own."""
        seed = self.config.seed
        return [Leaf(rows, seed_of(seed, step, number)) for number, rows in enumerate(parts)]

    def _split(self, data: Examples, examples: Sequence[int], step: int, trains: bool) -> Split:
        together = self.config.rows_together
        rows = [[TokenRow(*data[row]) for row in rows_of([each], together)] for each in examples]
        return self.cut(rows, examples, step, trains=trains)

    def cut(
        self,
        rows: Sequence[Sequence[TokenRow]],
        examples: Sequence[int],
        step: int,
        *,
        trains: bool,
    ) -> Split:
        """Cut examples, each of which has its `rows`, into leaves of about equal cost."""
        lengths = np.array([sum(len(row.tokens) for row in own) for own in rows])
        prefix = prefix_length([row.tokens for own in rows for row in own])
        costs = [distinct_tokens(own) - prefix for own in rows]
        leaves, size = self.leaves.cut(costs, prefix, trains=trains)
        parts = balance(lengths, leaves)
        in_leaves = ([row for index in part for row in rows[index]] for part in parts)
        order = [examples[index] for part in parts for index in part]
        return Split(self.seeded(step, in_leaves), size, order)
