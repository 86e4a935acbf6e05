"""The kinds of job. All that differs between them is in the table at the end."""

from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np

from cloud_agents.jobs import JobType
from cloud_agents.work.request import Output, Request
from cloud_agents.work.rows import TokenRow, distinct_tokens

Progress = Callable[[], None]


class Kind(NamedTuple):
    """A kind says which method of an agent's `Replica` computes a leaf, and what comes of it.

    `cost` is in tokens, and is compared only within one kind. A kind that returns rows has
    `lengths`, the most values that each may have, and `is_sound`, which gets the vocabulary's size.
    """

    method: Callable[[Any], Callable[[Request, Progress], Output]]
    cost: Callable[[Request], float] = lambda request: distinct_tokens(request.rows)
    has_gradient: bool = False
    uses_initial_weights: bool = False
    lengths: Callable[[Request], Sequence[int]] | None = None
    is_sound: Callable[[TokenRow, int, int], bool] = lambda row, length, vocabulary: True


def _answer_lengths(request: Request) -> list[int]:
    assert request.sampling
    return [request.sampling.max_new_tokens] * (request.sampling.count * len(request.rows))


def _is_answer(row: TokenRow, length: int, vocabulary: int) -> bool:
    tokens = row.tokens
    has_shape = (tokens.dtype.name, tokens.ndim) == ("int32", 1) and 0 < len(tokens) <= length
    return has_shape and not row.arrays and 0 <= tokens.min() <= tokens.max() < vocabulary


def _is_log_probs(row: TokenRow, length: int, vocabulary: int) -> bool:
    shapes = {name: (values.dtype.name, values.shape) for name, values in row.arrays.items()}
    has_shape = shapes == {"log_probs": ("float32", (length,))}
    return has_shape and bool(np.isfinite(row.arrays["log_probs"]).all())


KINDS: dict[JobType, Kind] = {
    "gradient_computation": Kind(attrgetter("train"), has_gradient=True),
    "evaluation": Kind(attrgetter("evaluate")),
    "generation": Kind(
        attrgetter("generate"),
        cost=lambda request: distinct_tokens(request.rows) + sum(_answer_lengths(request)),
        lengths=_answer_lengths,
        is_sound=_is_answer,
    ),
    "reference": Kind(
        attrgetter("log_probs"),
        uses_initial_weights=True,
        lengths=lambda request: [int(row.counted.sum()) for row in request.rows],
        is_sound=_is_log_probs,
    ),
}
