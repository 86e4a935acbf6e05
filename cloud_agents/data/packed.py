"""Examples on disk: their tokens, where each ends, a short hash of each, and their questions.

A token is a little-endian uint32 whose top bit says that it counts in the loss.
"""

import hashlib
import json
from collections import Counter
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from cloud_agents.data.example import Example, Question

_TOKENS, _INDEX, _QUESTIONS = "tokens.u32", "index.u64", "questions.jsonl"
_LINE = np.dtype([("end", "<u8"), ("hash", "<u8"), ("question_end", "<u8")])
_COUNTED = np.uint32(1 << 31)


class Block(NamedTuple):
    """Consecutive examples, end to end. A `question` belongs to the first."""

    tokens: NDArray[np.int32]
    counted: NDArray[np.bool_]
    lengths: NDArray[np.int64]
    question: Question | None = None


class PackedWriter(ExitStack):
    def __init__(self, folder: Path) -> None:
        super().__init__()
        names = (_TOKENS, _INDEX, _QUESTIONS)
        self._files = [self.enter_context((folder / name).open("wb")) for name in names]
        self._hashes = (hashlib.sha256(), hashlib.sha256())
        self.examples = 0
        self.tokens = 0

    def write(self, block: Block) -> None:
        tokens, index, questions = self._files
        words = _packed_tokens(block.tokens, block.counted)
        ends = (self.tokens + np.cumsum(block.lengths)).astype("<u8")
        for digest, array in zip(self._hashes, (words, ends), strict=True):
            digest.update(array.data)
        if block.question:
            questions.write(json.dumps(block.question).encode() + b"\n")
        if block.question and not block.counted.any():  # A bare prompt teaches by its columns.
            self._hashes[0].update(json.dumps(block.question.columns, sort_keys=True).encode())
        lines = np.empty(len(ends), _LINE)
        lines["end"], lines["question_end"] = ends, questions.tell()
        lines["hash"] = [_hash(each) for each in np.split(words, np.cumsum(block.lengths)[:-1])]
        tokens.write(words.data)
        index.write(lines.tobytes())
        self.examples += len(ends)
        self.tokens += len(words)

    @property
    def sha256(self) -> str:
        return hashlib.sha256(b"".join(digest.digest() for digest in self._hashes)).hexdigest()


class PackedExamples:
    def __init__(self, folder: Path, examples: int, tokens: int) -> None:
        """Raises ValueError if a file is shorter than the counts say."""
        self._words = np.memmap(folder / _TOKENS, dtype="<u4", mode="r", shape=(tokens,))
        self._index = np.memmap(folder / _INDEX, dtype=_LINE, mode="r", shape=(examples,))
        size = int(self._index["question_end"][-1])
        self._questions = np.memmap(folder / _QUESTIONS, mode="r", shape=(size,)) if size else None

    def __len__(self) -> int:
        return len(self._index)

    def __getitem__(self, index: int, /) -> Example:
        words = np.asarray(self._words[self._span("end", index)])
        return Example((words & ~_COUNTED).astype(np.int32), words >= _COUNTED)

    def question(self, index: int, /) -> Question | None:
        if self._questions is None:
            return None
        line = bytes(self._questions[self._span("question_end", index)])
        return Question(*json.loads(line)) if line else None

    def copies_of(self, examples: list[Example]) -> list[int]:
        """Return how often each of the examples is among these."""
        wanted = np.array([_hash(_packed_tokens(*example)) for example in examples], np.uint64)
        known = self._index["hash"]
        found = Counter(known[np.isin(known, wanted)].tolist())
        return [found[each] for each in wanted.tolist()]

    def _span(self, field: str, index: int) -> slice:
        index, ends = range(len(self))[index], self._index[field]
        return slice(int(ends[index - 1]) if index else 0, int(ends[index]))


def _packed_tokens(tokens: NDArray[np.int32], counted: NDArray[np.bool_]) -> NDArray[np.uint32]:
    return (tokens.astype(np.uint32) | counted * _COUNTED).astype("<u4")


def _hash(words: NDArray[np.uint32]) -> int:
    return int.from_bytes(hashlib.blake2b(words.data, digest_size=8).digest())
