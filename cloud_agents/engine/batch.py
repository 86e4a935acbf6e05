"""A job's rows as one flat array, and as the padded tensors that a model reads."""

from collections.abc import Sequence
from typing import NamedTuple, TypeVar

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from cloud_agents.jobs import Inner

TokenRow = tuple[NDArray[np.int32], NDArray[np.bool_]]
# The rows of one example, such as a pair. Batches are split only between examples.
ExampleRows = Sequence[TokenRow]
MicroBatch = Sequence[ExampleRows]
T = TypeVar("T")

# On a CPU, one more pass through the model costs about as much as this many tokens.
PASS_COST = 24


class Task(NamedTuple):
    """A task is a job as the model sees it. Its `batch_size` counts examples, not rows.

    It has several `steps` only with an `inner` optimizer.
    """

    steps: Sequence[Sequence[TokenRow]]
    batch_size: int
    seed: int
    train: bool = True
    first_step: int = 0
    inner: Inner | None = None


def pack(steps: Sequence[Sequence[TokenRow]]) -> NDArray[np.int32]:
    """Return the rows of all steps as one array.

    A step is its number of rows, their lengths, and each token doubled, plus 1 if it counts.
    """
    parts: list[ArrayLike] = []
    for rows in steps:
        parts.append([len(rows), *(len(tokens) for tokens, _ in rows)])
        parts += [2 * tokens.astype(np.int32) + counted for tokens, counted in rows]
    return np.concatenate(parts).astype(np.int32)


def unpack(packed: NDArray[np.int32]) -> list[list[TokenRow]]:
    steps = []
    while len(packed):
        lengths, body = np.split(packed[1:], [packed[0]])
        *rows, packed = np.split(body, lengths.cumsum())
        steps.append([(row >> 1, (row & 1).astype(bool)) for row in rows])
    return steps


def in_parts(items: Sequence[T], size: int) -> list[Sequence[T]]:
    """Split the items into parts of this size. The last may be shorter."""
    return [items[start : start + size] for start in range(0, len(items), size)]


def by_length(batch: MicroBatch) -> Sequence[MicroBatch]:
    """Split a batch into parts so alike in length that padding costs less than another pass."""
    parts: list[list[ExampleRows]] = []
    for example in sorted(batch, key=_length, reverse=True):
        if parts and _length(parts[-1][0]) - _length(example) < PASS_COST:
            parts[-1].append(example)
        else:
            parts.append([example])
    return parts


def _length(example: ExampleRows) -> int:
    return max(len(tokens) for tokens, _ in example)


class Padded(NamedTuple):
    """A padded batch has one line for each row, and the rows of an example are neighbours."""

    tokens: Tensor
    counted: Tensor
    attention: Tensor

    @classmethod
    def of(cls, batch: MicroBatch, device: torch.device) -> "Padded":
        rows = [row for example in batch for row in example]
        shape = (len(rows), max(len(tokens) for tokens, _ in rows))
        tokens, attention = np.zeros(shape, np.int64), np.zeros(shape, np.int64)
        counted = np.zeros(shape, bool)
        for index, row in enumerate(rows):
            place = np.s_[index, : len(row[0])]
            tokens[place], counted[place], attention[place] = *row, 1
        return cls(*(torch.from_numpy(each).to(device) for each in (tokens, counted, attention)))
