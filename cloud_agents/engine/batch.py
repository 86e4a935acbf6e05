"""A micro-batch as the tensors that a model reads."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from cloud_agents.transport.staging import to_device
from cloud_agents.work.rows import TokenRow

# On a CPU, one more pass through the model costs about as much as this many tokens.
PASS_COST = 24

# The rows of one example, such as a pair. Batches are split only between examples.
ExampleRows = Sequence[TokenRow]
MicroBatch = Sequence[ExampleRows]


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

    def per_token(self, name: str) -> Tensor:
        """Return the rows' arrays of this name, which have an entry for each counted token."""
        arrays = [row.arrays[name][: row.counted.sum()] for row in self.rows]
        return to_device(np.concatenate(arrays), self.tokens.device)

    def on_device(self, values: ArrayLike) -> Tensor:
        return to_device(np.asarray(values, np.float32), self.tokens.device)
