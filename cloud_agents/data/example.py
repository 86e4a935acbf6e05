"""What the data becomes: sequences of tokens, each marked as counted in the loss or not."""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray


class Example(NamedTuple):
    """This is one sequence. Its first token is never counted, and at least one other is."""

    tokens: NDArray[np.int32]
    counted: NDArray[np.bool_]


class Examples(Protocol):
    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> Example: ...


@dataclass(frozen=True)
class Corpus:
    """This is a run's data. `sha256` covers the tokens and masks of `train` and of `held_out`."""

    train: Examples
    held_out: Examples
    sha256: str
    notes: tuple[str, ...] = ()
