"""A job's rows as one flat array, and as the tensors that a model reads."""

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from cloud_agents.jobs import Inner, JobType, Outcome, Sampling
from cloud_agents.transport.staging import to_device

T = TypeVar("T")

# On a CPU, one more pass through the model costs about as much as this many tokens.
PASS_COST = 24


class TokenRow(NamedTuple):
    """A row is one sequence. Its `values` are the objective's, such as an advantage."""

    tokens: NDArray[np.int32]
    counted: NDArray[np.bool_]
    values: NDArray[np.float32] = np.empty(0, np.float32)

    @classmethod
    def uncounted(cls, tokens: ArrayLike) -> "TokenRow":
        ids = np.asarray(tokens, np.int32)
        return cls(ids, np.zeros(len(ids), np.bool_))

    def given(self, *values: ArrayLike) -> "TokenRow":
        return self._replace(values=np.hstack(values).astype(np.float32))


# The rows of one example, such as a pair. Batches are split only between examples.
ExampleRows = Sequence[TokenRow]
MicroBatch = Sequence[ExampleRows]


class Task(NamedTuple):
    """A task is a job as the model sees it. Its `batch_size` counts examples, not rows.

    It has several `steps` only with an `inner` optimizer.
    """

    steps: Sequence[Sequence[TokenRow]]
    batch_size: int
    seed: int = 0
    job_type: JobType = "gradient_computation"
    first_step: int = 0
    inner: Inner | None = None
    sampling: Sampling | None = None

    @property
    def train(self) -> bool:
        return self.job_type == "gradient_computation"

    @property
    def rows(self) -> list[TokenRow]:
        return [row for rows in self.steps for row in rows]


class Found(NamedTuple):
    """This is what a task found, apart from a gradient.

    A generation job gives a row for each answer. A reference job gives one for each of its own,
    whose values are the counted tokens' log-probabilities.
    """

    outcome: Outcome
    rows: Sequence[TokenRow] = ()


def counted_tokens(rows: Sequence[TokenRow]) -> int:
    return sum(int(row.counted.sum()) for row in rows)


def pack(steps: Sequence[Sequence[TokenRow]]) -> NDArray[np.int32]:
    """Return the rows of all steps as one array.

    A step is its number of rows, the lengths of their tokens and values, and then for each row
    its tokens doubled, plus 1 if they count, and the bits of its values.
    """
    parts: list[ArrayLike] = []
    for rows in steps:
        arrays = [
            array
            for row in rows
            for array in (2 * row.tokens + row.counted, row.values.view(np.int32))
        ]
        parts += [[len(rows), *map(len, arrays)], *arrays]
    return np.concatenate(parts).astype(np.int32)


def unpack(packed: NDArray[np.int32]) -> list[list[TokenRow]]:
    steps = []
    while len(packed):
        lengths, body = np.split(packed[1:], [2 * int(packed[0])])
        *arrays, packed = np.split(body, lengths.cumsum())
        pairs = zip(arrays[::2], arrays[1::2], strict=False)
        steps.append([TokenRow(t >> 1, (t & 1).astype(bool), v.view(np.float32)) for t, v in pairs])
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
    return max(len(row.tokens) for row in example)


class Batch(NamedTuple):
    """A batch is what one pass through the model reads, and where its counted tokens lie.

    `places` are the indices of the rows' tokens in the flattened `tokens`. They stay on the host,
    so that picking tokens never waits for the device. The rows of an example are neighbours.
    """

    rows: Sequence[TokenRow]
    places: Sequence[NDArray[np.int64]]
    tokens: Tensor
    inputs: dict[str, Any]

    @classmethod
    def padded(cls, batch: MicroBatch, device: torch.device, length: int = 0) -> "Batch":
        """Give each row a line of its own, of at least `length` tokens."""
        rows = [row for example in batch for row in example]
        shape = (len(rows), max(length, *(len(row.tokens) for row in rows)))
        lines, attention = np.zeros(shape, np.int64), np.zeros(shape, np.int64)
        for index, tokens in enumerate(row.tokens for row in rows):
            lines[index, : len(tokens)], attention[index, : len(tokens)] = tokens, 1
        places = [index * shape[1] + np.arange(len(row.tokens)) for index, row in enumerate(rows)]
        mask = {"attention_mask": to_device(attention, device)}
        return cls(rows, places, to_device(lines, device), mask)

    def counted(self, ahead: int = 1) -> tuple[Tensor, Tensor]:
        """Return the places that predict a counted token so far ahead, and those tokens."""
        picks = [
            (place[:-ahead][row.counted[ahead:]], row.tokens[ahead:][row.counted[ahead:]])
            for place, row in zip(self.places, self.rows, strict=True)
        ]
        both = to_device(np.concatenate(picks, axis=1).astype(np.int64), self.tokens.device)
        return both[0], both[1]

    def by_row(self, values: Tensor) -> Sequence[Tensor]:
        """Split what there is for each counted token into the rows' shares."""
        return torch.split(values, [int(row.counted[1:].sum()) for row in self.rows])

    def on_device(self, values: ArrayLike) -> Tensor:
        return to_device(np.asarray(values, np.float32), self.tokens.device)
