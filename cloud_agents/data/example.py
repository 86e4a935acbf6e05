"""What the data becomes: sequences of tokens, each marked as counted in the loss or not."""

from collections.abc import Mapping
from dataclasses import dataclass, field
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
    """

    place: str
    tokens: list[int]
    prompt: str | list[dict[str, Any]]
    reference: str | None
    columns: dict[str, Any]


@dataclass(frozen=True)
class Corpus:
    """This is a run's data. `sha256` covers the tokens and masks of `train` and of `held_out`.

    `newly_read` names what the rows have that an earlier release read in another way.
    """

    train: Examples
    held_out: Examples
    sha256: str
    notes: tuple[str, ...] = ()
    lengths: str | None = None
    newly_read: Mapping[str, int] = field(default_factory=dict)
    held_out_sha256: str | None = None
