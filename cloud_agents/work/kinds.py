"""The kinds of job. All that differs between them is in the table at the end."""

from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Any, Literal, NamedTuple

import numpy as np

from cloud_agents.jobs import JobType
from cloud_agents.work.request import Output, Request
from cloud_agents.work.rows import TokenRow, distinct_tokens

Progress = Callable[[], None]
# A job computes with the newest weights, those before the first step, or another model's.
Weights = Literal["current", "initial", "teacher"]


class Kind(NamedTuple):
    """A kind says which method of an agent's `Replica` computes a leaf, and what comes of it.

    `cost` is in tokens, and is compared only within one kind. A kind that returns rows has
    `lengths`, the most values that each may have, and `is_sound`, which gets the vocabulary's size.
    """

    method: Callable[[Any], Callable[[Request, Progress], Output]]
    cost: Callable[[Request], float] = lambda request: distinct_tokens(request.rows)
    has_gradient: bool = False
    weights: Weights = "current"
    lengths: Callable[[Request], Sequence[int]] | None = None
    is_sound: Callable[[Request, TokenRow, int, int], bool] = lambda *_: True


def _answer_lengths(request: Request) -> list[int]:
    assert request.sampling
    return [request.sampling.max_new_tokens] * (request.sampling.count * len(request.rows))


def _is_answer(request: Request, row: TokenRow, length: int, vocabulary: int) -> bool:
    tokens, choices = row.tokens, request.sampling and request.sampling.choices
    if (tokens.dtype.name, tokens.ndim) != ("int32", 1) or not 0 < len(tokens) <= length:
        return False
    if choices:
        answer = tokens.tolist()
        is_a_choice = any(choice[: len(answer)] == answer for choice in choices)
        return is_a_choice and _has_only(row, confidence=("float32", 1))
    return not row.arrays and 0 <= tokens.min() <= tokens.max() < vocabulary


def _teacher_lengths(request: Request) -> list[int]:
    assert request.top
    return [int(row.counted.sum()) * (1 + request.top.k) for row in request.rows]


def _is_teachers(request: Request, row: TokenRow, length: int, _: int) -> bool:
    assert request.top
    tokens, k = length // (1 + request.top.k), request.top.k
    top = {"top_tokens": ("int32", tokens, k), "top_log_probs": ("float32", tokens, k)}
    if not _has_only(row, log_probs=("float32", tokens), **top):
        return False
    ids = row.arrays["top_tokens"]
    return bool(((ids >= 0) & (ids < request.top.vocabulary)).all())


def _has_only(row: TokenRow, **wanted: tuple[object, ...]) -> bool:
    """Say whether the row's further arrays have these names, types and shapes, and are finite."""
    shapes = {name: (values.dtype.name, *values.shape) for name, values in row.arrays.items()}
    return shapes == wanted and all(np.isfinite(each).all() for each in row.arrays.values())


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
        weights="initial",
        lengths=lambda request: [int(row.counted.sum()) for row in request.rows],
        is_sound=lambda _, row, length, __: _has_only(row, log_probs=("float32", length)),
    ),
    "teacher": Kind(
        attrgetter("log_probs"), weights="teacher", lengths=_teacher_lengths, is_sound=_is_teachers
    ),
}
