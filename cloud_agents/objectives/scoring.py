"""From the tokens that agents generated to texts, and from those to scores, on the coordinator."""

import copy
import inspect
import logging
import math
import pickle
import random
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np

from cloud_agents.data import Encoder, Question
from cloud_agents.data.calls import CallReader
from cloud_agents.data.conversation import Schemas, Turn
from cloud_agents.data.template import as_messages
from cloud_agents.errors import ScoreError
from cloud_agents.jobs import Sampling
from cloud_agents.objectives.labels import ROWS_NAMED, Labels
from cloud_agents.objectives.score_functions import Score, explained
from cloud_agents.objectives.tool_journal import ToolJournal
from cloud_agents.objectives.tools import Toolbox
from cloud_agents.scores.parsers import BEGINS_REASONING, ends_in_reasoning
from cloud_agents.system import user_code
from cloud_agents.system.clock import Halt
from cloud_agents.work.rows import TokenRow

LARGEST = 1e30  # A reward travels in fp32.

Values = list[float | None]

log = logging.getLogger(__name__)


class Episode(NamedTuple):
    """This is all of an answer with tools. Only the model's own tokens are `counted`."""

    turns: Sequence[Turn]
    counted: Sequence[bool]
    calls: int
    environment: Any


class Tools(NamedTuple):
    """This is what episodes need. The model reads at most `context` tokens."""

    box: Toolbox
    encoder: Encoder
    reader: CallReader
    context: int


class Answer(NamedTuple):
    """With tools, `text` is that of the last turn, and `tokens` has the results too."""

    question: Question
    tokens: list[int]
    text: str
    scores: dict[str, float | None]
    confidence: float | None = None
    episode: Episode | None = None

    @property
    def is_label(self) -> bool:
        return self.confidence is not None

    @property
    def completion(self) -> str | list[dict[str, Any]]:
        """Return it in the form of its prompt, as TRL does. An episode is always messages."""
        if self.episode:
            return as_messages(self.episode.turns)
        is_text = isinstance(self.question.prompt, str)
        return self.text if is_text else [{"role": "assistant", "content": self.text}]

    def as_record(self) -> dict[str, Any]:
        question = self.question
        texts = {"prompt": question.shown, "answer": self.text, "reference": question.reference}
        sure = {} if self.confidence is None else {"confidence": round(self.confidence, 4)}
        whole = {"episode": self.completion} if self.episode else {}
        return {"row": question.place, **texts, **whole, **sure, "scores": self.scores}


class _UnusableError(Exception):
    """A function failed, or returned something else than a score for each answer."""


class _OverdueError(_UnusableError):
    """A function did not return in time."""


class RepeatCheck:
    """Finds a reward that depends on its earlier calls, of which a resumed run has made fewer.

    It calls each reward a second time: once, and whenever that has drawn from a global generator.
    """

    def __init__(self, end_exactness: Callable[[str], None]) -> None:
        self._end_exactness = end_exactness
        self._repeats: dict[str, bool] = {}

    def call(self, name: str, reward: Callable[[], Values]) -> Values:
        before, values, after = generators(), reward(), generators()
        if name not in self._repeats or (self._repeats[name] and before != after):
            self._repeats[name] = reward() == values and generators() == after
        if not self._repeats[name]:
            self._end_exactness(
                f"the run was resumed, and the reward {name} is random or has state"
            )
        return values


def generators() -> bytes:
    return pickle.dumps([random.getstate(), np.random.get_state()])


@dataclass(frozen=True)
class Scoring:
    """This is how a run's answers end, are decoded and are judged. `steps` is the run's length.

    The functions run inside of `watch`, each for at most `timeout` seconds or until `halt`.
    `save` is called before any wait that follows a function's failure to return.
    """

    rewards: Sequence[Score] = ()
    scores: Sequence[Score] = ()
    decode: Callable[[Sequence[int]], str] = str
    ends: Sequence[int] = ()
    labels: Labels | None = None
    toolbox: Toolbox | None = None
    tools: Tools | None = None
    max_new_tokens: int = 1
    steps: int = 1
    steps_per_epoch: int = 1
    timeout: float = math.inf
    watch: Callable[[], AbstractContextManager[None]] = nullcontext
    halt: Halt = field(default_factory=Halt)
    save: Callable[[], object] = lambda: None
    repeats: RepeatCheck | None = None
    journal: ToolJournal = field(default_factory=ToolJournal)

    @property
    def all(self) -> list[Score]:
        return list({score.name: score for score in (*self.scores, *self.rewards)}.values())

    @property
    def schemas(self) -> Schemas:
        return self.toolbox.schemas if self.toolbox else ()

    def sampling(self, count: int = 1, temperature: float = 0.0) -> Sampling:
        most, ends = self.max_new_tokens, list(self.ends)
        return Sampling(count=count, temperature=temperature, max_new_tokens=most, ends=ends)

    def answers(self, questions: Sequence[Question], rows: Sequence[TokenRow]) -> list[Answer]:
        count, answers = len(rows) // len(questions), []
        for index, row in enumerate(rows):
            question, tokens = questions[index // count], row.tokens.tolist()
            if self.labels and row.arrays:
                text, confidence = self.labels.decode(tokens), row.arrays["confidence"].item()
            else:
                text, confidence = self.decode(tokens), None
            answers.append(Answer(question, tokens, text, {}, confidence))
        return answers

    def scored(self, scores: Sequence[Score], answers: Sequence[Answer], step: int) -> list[Answer]:
        """Return the answers with those of the scores too that they do not have yet."""
        lacking = [score for score in scores if score.name not in answers[0].scores]
        with self.watch():
            found = {score.name: self._values(score, answers, step) for score in lacking}
        return [
            answer._replace(scores=answer.scores | {n: own[index] for n, own in found.items()})
            for index, answer in enumerate(answers)
        ]

    def _values(self, score: Score, answers: Sequence[Answer], step: int) -> Values:
        call = partial(self._call, score, answers, step, self.timeout)
        try:
            repeats = self.repeats if score in self.rewards else None
            values = repeats.call(score.name, call) if repeats else call()
        except _UnusableError as failure:
            self.save()
            raise _failed(score, failure, self._place(score, answers, step)) from None
        for value, answer in zip(values, answers, strict=True):
            if value is not None and not abs(value) < LARGEST:
                raise _failed(score, _UnusableError(f"returned {value}"), answer.question.place)
        return values

    def _place(self, score: Score, answers: Sequence[Answer], step: int) -> str:
        """Find the row, by asking for one answer at a time, for as long as one call may take."""
        deadline = time.monotonic() + self.timeout
        for answer in answers:
            if (left := deadline - time.monotonic()) < self.timeout / 2:
                break  # They are all slow.
            try:
                self._call(score, [answer], step, left)
            except _UnusableError:
                return answer.question.place
        return _rows_of(answers)

    def _call(self, score: Score, answers: Sequence[Answer], step: int, seconds: float) -> Values:
        arguments = _accepted(score, self._arguments(score, answers, step))
        overdue = _OverdueError(f"did not return within {self.timeout:g} s")
        deadline = time.monotonic() + seconds

        def should_end() -> bool:
            return bool(self.halt.reason) or time.monotonic() > deadline

        def if_stuck() -> Exception:
            self.save()
            return _failed(score, _OverdueError("did not return"), _rows_of(answers))

        try:
            found = user_code.call(
                lambda: _listed(score.function(**arguments)), should_end, if_stuck
            )
        except user_code.Interrupted:
            if reason := self.halt.reason:
                log.warning(
                    "The function %s had not returned for %s.", score.name, _rows_of(answers)
                )
                raise reason from None
            raise overdue from None
        except (Exception, SystemExit) as error:
            raise _UnusableError(f"raised {explained(error)}") from None
        try:
            values = [None if value is None else _number(value) for value in found]
        except (TypeError, ValueError, RuntimeError):
            raise _UnusableError(f"returned {found!r:.80}, and no list of numbers,") from None
        if len(values) != len(answers):
            raise _UnusableError(f"returned {len(values)} values, in place of {len(answers)},")
        return values

    def _arguments(self, score: Score, answers: Sequence[Answer], step: int) -> dict[str, Any]:
        """Return what TRL gives a reward function, and what `cloud_agents.scores` takes."""
        from transformers import TrainerState

        questions = [answer.question for answer in answers]
        # A column of the same name would take the place of the reference that the settings chose.
        names = () if score.reading else dict.fromkeys(n for q in questions for n in q.columns)
        lists = {
            "reference": [question.reference for question in questions],
            **{name: [question.columns.get(name) for question in questions] for name in names},
            "prompts": [question.prompt for question in questions],
            "completions": [answer.completion for answer in answers],
            "completion_ids": [answer.tokens for answer in answers],
            BEGINS_REASONING: [ends_in_reasoning(self.decode(q.tokens[-8:])) for q in questions],
        }
        state = TrainerState(
            epoch=step / self.steps_per_epoch,
            global_step=step,
            max_steps=self.steps,
            num_train_epochs=math.ceil(self.steps / self.steps_per_epoch),
        )
        ignored = dict.fromkeys(["log_extra", "log_metric"], lambda *_, **__: None)
        environments = [each.episode.environment for each in answers if each.episode]
        live = {"environments": environments} if self.toolbox and self.toolbox.environment else {}
        return {**copy.deepcopy(lists), **live, "trainer_state": state, **ignored}


def means(answers: Sequence[Answer]) -> dict[str, float]:
    return {name: fmean(values) for name, values in judged(answers).items()}


def judged(answers: Sequence[Answer]) -> dict[str, list[float]]:
    """Return each score's values, of the answers that it has judged."""
    names = answers[0].scores if answers else {}
    known = {n: [v for answer in answers if (v := answer.scores[n]) is not None] for n in names}
    return {name: values for name, values in known.items() if values}


def _accepted(score: Score, arguments: dict[str, Any]) -> dict[str, Any]:
    parameters = inspect.signature(score.function, follow_wrapped=False).parameters
    if all(each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD) for each in parameters.values()):
        parameters = inspect.signature(score.function).parameters  # It only passes them on.
    if any(each.kind is each.VAR_KEYWORD for each in parameters.values()):
        return arguments
    return {name: value for name, value in arguments.items() if name in parameters}


def _listed(found: Any) -> Any:
    """Run a generator now, while its errors and its time count as its function's."""
    return list(found) if isinstance(found, Iterator) else found


def _number(value: Any) -> float:
    if isinstance(value, str):
        raise TypeError
    return float(value)


def _rows_of(answers: Sequence[Answer]) -> str:
    places = list(dict.fromkeys(answer.question.place for answer in answers))
    more = f", or one of {len(places) - ROWS_NAMED} more rows" if places[ROWS_NAMED:] else ""
    return " or ".join(places[:ROWS_NAMED]) + more


def _failed(score: Score, failure: _UnusableError, place: str) -> ScoreError:
    remedy = "It must give a number, or None, for each answer. Fix it"
    if isinstance(failure, _OverdueError):
        remedy = "Fix it or raise reward_timeout"
    return ScoreError(
        f"the function {score.name} {failure} for {place}.\n"
        f"{remedy}, and run the same command again."
    )
