"""What the data becomes: sequences of tokens, each marked as counted in the loss or not."""

import hashlib
import json
from bisect import bisect_right
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray


class Example(NamedTuple):
    """This is one sequence. Its first token is never counted, and at least one other is."""

    tokens: NDArray[np.int32]
    counted: NDArray[np.bool_]


class Examples(Protocol):
    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> Example: ...

    def question(self, index: int, /) -> "Question | None":
        """Return the row's question, if it has one and the run asked for them."""


class Question(NamedTuple):
    """A question is what the model is asked for a row, and what its answer is judged by.

    `prompt` is a text or a list of messages, as the file has it. `columns` are the row's others.
    If the prompt was made from a template, `filling` has the cells that went into it.
    For an environment to add to, `messages` has all that the tokens were made of.
    """

    place: str
    tokens: list[int]
    prompt: str | list[dict[str, Any]]
    reference: str | None
    columns: dict[str, Any]
    filling: str = ""
    messages: Sequence[dict[str, Any]] = ()

    @property
    def shown(self) -> str | list[dict[str, Any]]:
        return self.filling or self.prompt


class MixedRows:
    """These are the rows of several sources, one source after another."""

    def __init__(self, sources: Mapping[str, Examples]) -> None:
        self.sources, self._parts = sources, list(sources.values())
        self._starts = list(accumulate(map(len, self._parts), initial=0))

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, index: int, /) -> Example:
        part, index = self._find(index)
        return part[index]

    def question(self, index: int, /) -> Question | None:
        part, index = self._find(index)
        return part.question(index)

    def _find(self, index: int) -> tuple[Examples, int]:
        index = range(len(self))[index]
        number = bisect_right(self._starts, index) - 1
        return self._parts[number], index - self._starts[number]


def questions_in(rows: Examples) -> Iterator[Question]:
    questions = map(rows.question, range(len(rows)))
    return (question for question in questions if question and question.tokens)


def questions_sha256(rows: Examples) -> str | None:
    """Hash the questions as the files have them, whatever their template and tokens."""
    asked = [[question.shown, question.reference] for question in questions_in(rows)]
    return hashlib.sha256(json.dumps(asked).encode()).hexdigest() if asked else None


@dataclass(frozen=True)
class Corpus:
    """This is a run's data. `sha256` covers the tokens and masks of `train` and of `held_out`.

    `train` has each row as often as a pass does, and `held_out` only the sources that have rows.
    `newly_read` names what the rows have that an earlier release read in another way.
    """

    train: MixedRows
    held_out: MixedRows
    sha256: str
    notes: tuple[str, ...] = ()
    lengths: str | None = None
    newly_read: Mapping[str, int] = field(default_factory=dict)
    held_out_sha256: str | None = None
