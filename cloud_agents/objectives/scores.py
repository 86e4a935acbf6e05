"""From the tokens that agents generated to texts, and from those to scores, on the coordinator."""

import asyncio
import copy
import inspect
import pickle
import random
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from statistics import fmean
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from cloud_agents.data import Question
from cloud_agents.engine.generation import decoded
from cloud_agents.errors import ScoreError
from cloud_agents.jobs import Sampling
from cloud_agents.objectives.score_functions import Score, explained
from cloud_agents.work.rows import TokenRow

LARGEST = 1e30  # A reward travels in fp32.

Values = list[float | None]


class Answer(NamedTuple):
    question: Question
    tokens: list[int]
    text: str
    scores: dict[str, float | None]

    @property
    def completion(self) -> str | list[dict[str, str]]:
        """Return it in the form of its prompt, as TRL does."""
        is_text = isinstance(self.question.prompt, str)
        return self.text if is_text else [{"role": "assistant", "content": self.text}]

    def as_record(self) -> dict[str, Any]:
        question = self.question
        texts = {"prompt": question.prompt, "answer": self.text, "reference": question.reference}
        return {"row": question.place, **texts, "scores": self.scores}


class _UnusableError(Exception):
    """A function failed, or returned something else than a score for each answer."""


class RepeatCheck:
    """Finds a reward that depends on its earlier calls, of which a resumed run has made fewer.

    It calls each reward a second time: once, and whenever that has drawn from a global generator.
    """

    def __init__(self, end_exactness: Callable[[str], None]) -> None:
        self._end_exactness = end_exactness
        self._repeats: dict[str, bool] = {}

    def call(self, name: str, reward: Callable[[], Values]) -> Values:
        before, values, after = _generators(), reward(), _generators()
        if name not in self._repeats or (self._repeats[name] and before != after):
            self._repeats[name] = reward() == values and _generators() == after
        if not self._repeats[name]:
            self._end_exactness(
                f"the run was resumed, and the reward {name} is random or has state"
            )
        return values


def _generators() -> bytes:
    return pickle.dumps([random.getstate(), np.random.get_state()])


@dataclass(frozen=True)
class Scoring:
    """This is how a run's answers end, are decoded and are judged. `steps` is the run's length.

    The user's functions run inside of `watch`.
    """

    rewards: Sequence[Score] = ()
    scores: Sequence[Score] = ()
    tokenizer: Any = None
    ends: Sequence[int] = ()
    max_new_tokens: int = 1
    steps: int = 1
    watch: Callable[[], AbstractContextManager[None]] = nullcontext
    repeats: RepeatCheck | None = None

    @property
    def all(self) -> list[Score]:
        return list({score.name: score for score in (*self.scores, *self.rewards)}.values())

    def sampling(self, count: int = 1, temperature: float = 0.0) -> Sampling:
        most, ends = self.max_new_tokens, list(self.ends)
        return Sampling(count=count, temperature=temperature, max_new_tokens=most, ends=ends)

    def answers(self, questions: Sequence[Question], rows: Sequence[TokenRow]) -> list[Answer]:
        generated = [row.tokens.tolist() for row in rows]
        count = len(generated) // len(questions)
        return [
            Answer(
                questions[index // count], tokens, decoded(self.tokenizer, tokens, self.ends), {}
            )
            for index, tokens in enumerate(generated)
        ]

    def scored(self, scores: Sequence[Score], answers: Sequence[Answer], step: int) -> list[Answer]:
        with self.watch():
            found = {score.name: self._values(score, answers, step) for score in scores}
        return [
            answer._replace(scores={name: values[index] for name, values in found.items()})
            for index, answer in enumerate(answers)
        ]

    def _values(self, score: Score, answers: Sequence[Answer], step: int) -> Values:
        call = partial(self._call, score, answers, step)
        try:
            repeats = self.repeats if score in self.rewards else None
            values = repeats.call(score.name, call) if repeats else call()
        except _UnusableError as failure:
            raise _failed(score, str(failure), self._place(score, answers, step)) from None
        for value, answer in zip(values, answers, strict=True):
            if value is not None and not abs(value) < LARGEST:
                raise _failed(score, f"returned {value}", answer.question.place)
        return values

    def _place(self, score: Score, answers: Sequence[Answer], step: int) -> str:
        """Find the row, by asking for one answer at a time."""
        for answer in answers:
            try:
                self._call(score, [answer], step)
            except _UnusableError:
                return answer.question.place
        return f"the batch that begins with {answers[0].question.place}"

    def _call(self, score: Score, answers: Sequence[Answer], step: int) -> Values:
        if score.is_built_in:
            texts, references = [a.text for a in answers], [a.question.reference for a in answers]
            return list(score.function(texts, references))
        state = SimpleNamespace(global_step=step, max_steps=self.steps)
        try:
            found = score.function(**_accepted(score, _arguments(answers, state)))
            found = _awaited(found) if inspect.isawaitable(found) else found
        except (Exception, SystemExit) as error:
            raise _UnusableError(f"raised {explained(error)}") from None
        try:
            values = [None if value is None else _number(value) for value in found]
        except (TypeError, ValueError, RuntimeError):
            raise _UnusableError(f"returned {found!r:.80}, and no list of numbers,") from None
        if len(values) != len(answers):
            raise _UnusableError(f"returned {len(values)} values, in place of {len(answers)},")
        return values


def means(answers: Sequence[Answer]) -> dict[str, float]:
    """Return each score's mean over the answers that it has judged."""
    names = answers[0].scores if answers else {}
    known = {n: [v for answer in answers if (v := answer.scores[n]) is not None] for n in names}
    return {name: fmean(values) for name, values in known.items() if values}


def _arguments(answers: Sequence[Answer], state: object) -> dict[str, Any]:
    """Return what TRL gives a reward function, and each row's `reference`."""
    questions = [answer.question for answer in answers]
    names = dict.fromkeys(name for question in questions for name in question.columns)
    lists = {
        "reference": [question.reference for question in questions],
        **{name: [question.columns.get(name) for question in questions] for name in names},
        "prompts": [question.prompt for question in questions],
        "completions": [answer.completion for answer in answers],
        "completion_ids": [answer.tokens for answer in answers],
    }
    ignored = dict.fromkeys(["log_extra", "log_metric"], lambda *_, **__: None)
    return {**copy.deepcopy(lists), "trainer_state": state, **ignored}


def _accepted(score: Score, arguments: dict[str, Any]) -> dict[str, Any]:
    parameters = inspect.signature(score.function).parameters
    if any(each.kind is each.VAR_KEYWORD for each in parameters.values()):
        return arguments
    return {name: value for name, value in arguments.items() if name in parameters}


def _awaited(pending: Awaitable[Any]) -> Any:
    async def wait() -> Any:
        return await pending

    with ThreadPoolExecutor(1) as thread:  # In a notebook, this thread has a loop already.
        return thread.submit(asyncio.run, wait()).result()


def _number(value: Any) -> float:
    if isinstance(value, str):
        raise TypeError
    return float(value)


def _failed(score: Score, what: str, place: str) -> ScoreError:
    return ScoreError(
        f"the function {score.name} {what} for {place}.\n"
        "It must give a number, or None, for each answer. Fix it, and run the same command again."
    )
