"""Rows as named arrays, and as the safetensors file in which they travel."""

from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any, NamedTuple, Self, TypeVar

import numpy as np
import safetensors.numpy
from numpy.typing import ArrayLike, NDArray

from cloud_agents.errors import BadResultError

T = TypeVar("T")


class TokenRow(NamedTuple):
    """A row is one sequence. Its further `arrays` are the objective's, such as an advantage."""

    tokens: NDArray[np.int32]
    counted: NDArray[np.bool_]
    arrays: Mapping[str, NDArray[Any]] = {}

    @classmethod
    def uncounted(cls, tokens: ArrayLike) -> Self:
        ids = np.asarray(tokens, np.int32)
        return cls(ids, np.zeros(len(ids), np.bool_))

    @classmethod
    def answered(cls, prompt: ArrayLike, answer: ArrayLike, counted: ArrayLike = True) -> Self:
        """Return a prompt with its answer, of which by default every token counts."""
        row = cls.uncounted(np.concatenate([prompt, answer]))
        row.counted[np.size(prompt) :] = counted
        return row

    def with_arrays(self, **arrays: ArrayLike) -> Self:
        added = {name: np.atleast_1d(values) for name, values in arrays.items()}
        return self._replace(arrays={**self.arrays, **added})


class Leaf(NamedTuple):
    """A leaf is the least that an agent computes. As a rule it is one micro-batch."""

    rows: Sequence[TokenRow]
    seed: int = 0


def counted_tokens(rows: Sequence[TokenRow]) -> int:
    return sum(int(row.counted.sum()) for row in rows)


def prefix_length(rows: Sequence[NDArray[np.int32]]) -> int:
    """Return the number of tokens with which all these sequences begin."""
    shortest = min(map(len, rows))
    differs = np.ptp([row[:shortest] for row in rows], axis=0) > 0
    return int(differs.argmax()) if differs.any() else shortest


def distinct_tokens(rows: Sequence[TokenRow]) -> int:
    """Count the tokens, and only once a prefix that neighbours share."""
    tokens = [row.tokens for row in rows]
    return sum(map(len, tokens)) - sum(map(prefix_length, pairwise(tokens)))


def in_parts(items: Sequence[T], size: int) -> list[Sequence[T]]:
    """Split the items into parts of this size. The last may be shorter."""
    return [items[start : start + size] for start in range(0, len(items), size)]


def pack(leaves: Sequence[Leaf]) -> NDArray[np.uint8]:
    """Return a file that has each name's arrays end to end, and their lengths."""
    rows = [
        {"tokens": row.tokens, "counted": row.counted, **row.arrays}
        for leaf in leaves
        for row in leaf.rows
    ]
    file = {
        "leaves.lengths": np.array([len(leaf.rows) for leaf in leaves]),
        "leaves.seeds": np.array([leaf.seed for leaf in leaves]),
    }
    for name in rows[0]:
        file[name] = np.concatenate([row[name] for row in rows])
        file[f"{name}.lengths"] = np.array([len(row[name]) for row in rows], np.int32)
    return np.frombuffer(safetensors.numpy.save(file), np.uint8)


def unpack(packed: NDArray[np.uint8]) -> list[Leaf]:
    def split(values: Any, name: str) -> list[Any]:
        edges = pairwise([0, *file[f"{name}.lengths"].cumsum()])
        return [values[start:end] for start, end in edges]

    try:
        file = safetensors.numpy.load(packed.tobytes())
        columns = {name: split(values, name) for name, values in file.items() if "." not in name}
        rows = [
            TokenRow(tokens, counted, dict(zip(columns, arrays, strict=True)))
            for tokens, counted, *arrays in zip(
                columns.pop("tokens"), columns.pop("counted"), *columns.values(), strict=True
            )
        ]
        return list(map(Leaf, split(rows, "leaves"), file["leaves.seeds"].tolist()))
    except (safetensors.SafetensorError, LookupError, TypeError, ValueError) as error:
        raise BadResultError(f"the rows are not readable ({error!r:.100})") from None
