"""Examples on disk: one file of tokens, and one of where each example ends.

A token is a little-endian uint32 whose top bit says that it counts in the loss.
"""

import hashlib
import os
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from cloud_agents.data.example import Example

_TOKENS, _ENDS = "tokens.u32", "ends.u64"
_COUNTED = np.uint32(1 << 31)


class Block(NamedTuple):
    """Consecutive examples, end to end."""

    tokens: NDArray[np.int32]
    counted: NDArray[np.bool_]
    lengths: NDArray[np.int64]

    @classmethod
    def of(cls, example: Example) -> Self:
        return cls(*example, np.array([len(example.tokens)]))


class PackedWriter:
    def __init__(self, folder: Path) -> None:
        self._files = ((folder / _TOKENS).open("wb"), (folder / _ENDS).open("wb"))
        self._hashes = (hashlib.sha256(), hashlib.sha256())
        self.examples = 0
        self.tokens = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        with self._files[0], self._files[1]:
            for file in self._files:
                file.flush()
                os.fsync(file.fileno())

    def write(self, block: Block) -> None:
        words = (block.tokens.astype(np.uint32) | block.counted * _COUNTED).astype("<u4")
        ends = (self.tokens + np.cumsum(block.lengths)).astype("<u8")
        for file, digest, array in zip(self._files, self._hashes, (words, ends), strict=True):
            file.write(array.data)
            digest.update(array.data)
        self.examples += len(ends)
        self.tokens += len(words)

    @property
    def sha256(self) -> str:
        return hashlib.sha256(b"".join(digest.digest() for digest in self._hashes)).hexdigest()


class PackedExamples:
    def __init__(self, folder: Path, examples: int, tokens: int) -> None:
        """Raises ValueError if a file is shorter than the counts say."""
        self._words = np.memmap(folder / _TOKENS, dtype="<u4", mode="r", shape=(tokens,))
        self._ends = np.memmap(folder / _ENDS, dtype="<u8", mode="r", shape=(examples,))

    def __len__(self) -> int:
        return len(self._ends)

    def __getitem__(self, index: int, /) -> Example:
        index = range(len(self))[index]
        words = np.asarray(self._words[self._ends[index - 1] if index else 0 : self._ends[index]])
        return Example((words & ~_COUNTED).astype(np.int32), words >= _COUNTED)
