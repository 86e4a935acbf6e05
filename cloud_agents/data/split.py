"""Which rows are held out, which depends on no seed or weight, and which a pass trains on."""

import hashlib
import math
from bisect import bisect_right
from collections.abc import Iterable, Sequence
from itertools import groupby, pairwise
from operator import attrgetter
from typing import NamedTuple

import numpy as np

from cloud_agents.config import Settings
from cloud_agents.data.example import Example, Examples, Question


class Selection:
    """These are the examples at `indices`, in order, less the positions that are `left_out`.

    With a range for `indices`, its memory grows only with those left out.
    """

    def __init__(
        self, examples: Examples, indices: Sequence[int], left_out: Sequence[int] = ()
    ) -> None:
        self._examples = examples
        self._indices = indices
        self._kept_before = [position - count for count, position in enumerate(left_out)]

    def __len__(self) -> int:
        return len(self._indices) - len(self._kept_before)

    def __getitem__(self, index: int, /) -> Example:
        return self._examples[self._among_all(index)]

    def question(self, index: int, /) -> Question | None:
        return self._examples.question(self._among_all(index))

    def _among_all(self, index: int) -> int:
        index = range(len(self))[index]
        return self._indices[index + bisect_right(self._kept_before, index)]


class WeightedRows:
    """These are a source's rows as a pass has them: whole copies, and a seeded part of one."""

    def __init__(self, rows: Examples, weight: float, together: int, seed: Sequence[int]) -> None:
        total = len(rows) // together
        self.rows, (self._copies, rest) = rows, divmod(max(1, round(weight * total)), total)
        chosen = np.sort(np.random.RandomState(seed).permutation(total)[:rest])
        self._part = (together * chosen[:, None] + np.arange(together)).ravel().astype("<i8")
        self.fingerprint = f"{self._copies} {hashlib.sha256(self._part.data).hexdigest()}"

    def __len__(self) -> int:
        return self._copies * len(self.rows) + len(self._part)

    def __getitem__(self, index: int, /) -> Example:
        return self.rows[self._among_all(index)]

    def question(self, index: int, /) -> Question | None:
        return self.rows.question(self._among_all(index))

    def _among_all(self, index: int) -> int:
        copy, within = divmod(range(len(self))[index], len(self.rows))
        return within if copy < self._copies else int(self._part[within])


class SourceSpan(NamedTuple):
    """A span is one source's rows in an entry of the cache.

    Neighbours with the same `kind` are read alike, and rows are held out of them as of one file.
    """

    name: str
    rows: range
    is_stream: bool
    kind: object


def hold_out(
    rows: Examples, spans: Sequence[SourceSpan], fraction: float | None, config: Settings
) -> tuple[dict[str, Examples], dict[str, Examples]]:
    """Return each source's rows to train on, and those held out. Without a `fraction` all are.

    The kinds of source share `max_eval_examples` evenly. The rows of one example stay together.
    """
    together = config.rows_together
    groups = [list(group) for _, group in groupby(spans, attrgetter("kind"))]
    totals = [sum(len(span.rows) for span in group) // together for group in groups]
    shares = [total if fraction is None else _share(total, fraction) for total in totals]
    counts = _within(shares, config.max_eval_examples)
    train: dict[str, Examples] = {}
    held_out: dict[str, Examples] = {}
    for group, total, share, count in zip(groups, totals, shares, counts, strict=True):
        # Neighbouring windows share their subject, so a stream's held-out ones come from its end.
        is_stream, first = all(span.is_stream for span in group), group[0].rows.start
        end = total - share if is_stream else total
        examples = range(end, end + count) if is_stream else spread(total, count)
        chosen = [first + row for row in rows_of(examples, together)]
        for name, own, _, _ in group:
            kept = range(own.start, min(own.stop, first + together * end))
            train[name] = Selection(rows, kept, [row - own.start for row in chosen if row in kept])
            held_out[name] = Selection(rows, [row for row in chosen if row in own])
    return train, held_out


def _within(wanted: Sequence[int], limit: int) -> list[int]:
    """Give each what it wants, or else an even share of what the more modest ones leave."""
    given = [0] * len(wanted)
    for done, index in enumerate(sorted(range(len(wanted)), key=wanted.__getitem__)):
        given[index] = min(wanted[index], (limit - sum(given)) // (len(wanted) - done))
    return given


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
    return min(math.ceil(round(total * fraction, 6)), max(0, total - 1))
