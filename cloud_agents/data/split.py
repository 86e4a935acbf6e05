"""Chooses the held-out examples. The choice depends on their number alone, never on a seed."""

import hashlib
import math
from bisect import bisect_right
from collections.abc import Iterable, Sequence
from itertools import pairwise

from cloud_agents.config import Settings
from cloud_agents.data.cache import Entry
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


def split(
    config: Settings, data: Entry, eval_data: Entry | None = None
) -> tuple[Examples, Examples]:
    """Return the rows to train on and those held out. The rows of one example stay together."""
    rows, manifest = eval_data or data
    is_stream = all(report.is_stream for report in manifest.sources)
    total = len(rows) // config.rows_together
    share = total if eval_data else _share(total, config.eval_fraction)
    count, boundary = min(share, config.max_eval_examples), total - share
    # Neighbouring windows share their subject, so a stream's held-out ones come from its end.
    examples = range(boundary, boundary + count) if is_stream else spread(total, count)
    chosen = rows_of(examples, config.rows_together)
    held_out = Selection(rows, chosen)
    if eval_data:
        return data.examples, held_out
    if is_stream:
        return Selection(rows, range(boundary)), held_out
    return Selection(rows, range(len(rows)), left_out=chosen), held_out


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
