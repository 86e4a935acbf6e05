"""Chooses the held-out examples. The choice depends on their number alone, never on a seed."""

import hashlib
import math
from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from cloud_agents.data.example import Example, Examples, Question


class Selection:
    """These are some of the examples, in order."""

    def __init__(self, examples: Examples, indices: Sequence[int]) -> None:
        self._examples = examples
        self._indices = indices

    def __len__(self) -> int:
        return len(self._indices)

    def __getitem__(self, index: int, /) -> Example:
        return self._examples[self._indices[index]]

    def question(self, index: int, /) -> Question | None:
        return self._examples.question(self._indices[index])


class Remainder:
    """These are all but some of the examples, in memory that grows only with those left out."""

    def __init__(self, examples: Examples, left_out: Sequence[int]) -> None:
        self._examples = examples
        self._kept_before = np.array(left_out, dtype=np.int64) - np.arange(len(left_out))

    def __len__(self) -> int:
        return len(self._examples) - len(self._kept_before)

    def __getitem__(self, index: int, /) -> Example:
        return self._examples[self._among_all(index)]

    def question(self, index: int, /) -> Question | None:
        return self._examples.question(self._among_all(index))

    def _among_all(self, index: int) -> int:
        index = range(len(self))[index]
        return index + int(np.searchsorted(self._kept_before, index, side="right"))


class Split(NamedTuple):
    train: Examples
    held_out: Examples


def split_stream(windows: Examples, fraction: float, most: int) -> Split:
    """Neighbouring windows share their subject, so the held-out ones come from the end."""
    boundary = len(windows) - _share(len(windows), fraction)
    tail = range(boundary, len(windows))
    return Split(Selection(windows, range(boundary)), Selection(windows, tail[:most]))


def split_rows(rows: Examples, fraction: float, most: int, together: int = 1) -> Split:
    """`together` neighbours make one example, and are held out or kept as one."""
    total = len(rows) // together
    chosen = rows_of(spread(total, min(_share(total, fraction), most)), together)
    return Split(Remainder(rows, chosen), Selection(rows, chosen))


def rows_of(examples: Iterable[int], together: int) -> list[int]:
    return [together * example + row for example in examples for row in range(together)]


def spread(total: int, count: int) -> list[int]:
    """One index from each of `count` equal stretches, so that a sorted file is sampled fairly.

    A hash picks within the stretch: a fixed stride could fall in step with a pattern in the file,
    and a random generator may change between library versions.
    """
    edges = [total * stretch // count for stretch in range(count + 1)] if count else []
    return [
        start + int.from_bytes(hashlib.sha256(b"%d" % start).digest()) % (end - start)
        for start, end in pairwise(edges)
    ]


def _share(total: int, fraction: float) -> int:
    """Rounded up, but leaving one to train on. In floating point, 100 x 0.07 is above 7."""
    return min(math.ceil(round(total * fraction, 6)), total - 1)
