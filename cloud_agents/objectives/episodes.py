"""Answers that go on over rounds: agents generate up to a call, and the coordinator runs it."""

import copy
import hashlib
import itertools
import json
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from cloud_agents.data import Question
from cloud_agents.data.calls import MalformedCallError
from cloud_agents.data.conversation import ASSISTANT, TOOL, Conversation, Turn
from cloud_agents.data.messages import conversation_in
from cloud_agents.data.notes import Notes, Place, RowNotes
from cloud_agents.errors import ConfigError, ScoreError
from cloud_agents.objectives.batches import seed_of
from cloud_agents.objectives.objective import Model
from cloud_agents.objectives.score_functions import Score
from cloud_agents.objectives.scoring import Answer, Episode, Scoring, Tools, generators
from cloud_agents.objectives.tools import BeginAgainError, error_result
from cloud_agents.work.request import Request
from cloud_agents.work.rows import Leaf, TokenRow

MALFORMED = error_result("The call is malformed. It needs a name, and arguments in their form.")
LEAVES_AT_ONCE = 2  # Outside of a step, this bounds how many environments there are.
LONGEST_TOKEN = 128  # So a result with more characters for each token of an answer cannot fit.


def answers_to(
    questions: Sequence[Question],
    request: Request,
    model: Model,
    scoring: Scoring,
    scores: Sequence[Score] = (),
    step: int = 0,
) -> list[Answer]:
    """Return the answers to a request for generation, whose rows are the questions' tokens.

    Episodes with tools come with their `scores`, since those may need the environments.
    """
    if not (tools := scoring.tools):
        return scoring.answers(questions, model.run(request)[0].rows)
    assert request.sampling
    if tools.box.environment and request.sampling.count == 1 and request.leaves[LEAVES_AT_ONCE:]:
        answers: list[Answer] = []
        for start in request.root[::LEAVES_AT_ONCE]:
            leaves = request.leaves[start : start + LEAVES_AT_ONCE]
            part = request._replace(leaves=leaves, first=request.first + start)
            own = questions[len(answers) :][: len(part.rows)]
            answers += answers_to(own, part, model, scoring, scores, step)
        return answers
    attempts = itertools.count()
    while True:
        with suppress(BeginAgainError):
            return _ToolLoop(tools, scoring, model, request, next(attempts)).play(
                questions, scores, step
            )


@dataclass
class _EpisodeState:
    """This is an episode so far. Of its `tokens` after the prompt, the model's are `counted`."""

    question: Question
    leaf: int
    environment: Any = None
    tokens: list[int] = field(default_factory=list)
    counted: list[bool] = field(default_factory=list)
    turns: list[Turn] = field(default_factory=list)
    calls: int = 0

    def add(self, tokens: Sequence[int], turns: Sequence[Turn], *, counted: bool) -> None:
        self.tokens += tokens
        self.counted += [counted] * len(tokens)
        self.turns += turns

    def answer(self) -> Answer:
        episode = Episode(self.turns, self.counted, self.calls, self.environment)
        return Answer(self.question, self.tokens, self.turns[-1].content, {}, episode=episode)


@dataclass
class _ToolLoop:
    """These are the rounds of one request. Only the first `attempt` reads the journal."""

    tools: Tools
    scoring: Scoring
    model: Model
    request: Request
    attempt: int
    _episodes: Sequence[_EpisodeState] = ()
    _inexact: str | None = None

    def play(
        self, questions: Sequence[Question], scores: Sequence[Score], step: int
    ) -> list[Answer]:
        assert self.request.sampling
        leaves = (number for number, leaf in enumerate(self.request.leaves) for _ in leaf.rows)
        self._episodes = episodes = [
            _EpisodeState(question, leaf)
            for question, leaf in zip(questions, leaves, strict=True)
            for _ in range(self.request.sampling.count)
        ]
        if self.tools.box.environment:
            observations = self._journalled("observations", self._reset)
            for episode, text in zip(episodes, observations, strict=True):
                episode.question = self._with_observation(episode.question, text)
        going = episodes
        for number in range(self.tools.box.max_rounds + 1):
            calling = self._generate(going, number)
            if number == self.tools.box.max_rounds or not (going := self._call(calling)):
                break
        answers = [episode.answer() for episode in episodes]
        found = self._journalled(
            "scores", lambda: [each.scores for each in self.scoring.scored(scores, answers, step)]
        )
        return [answer._replace(scores=own) for answer, own in zip(answers, found, strict=True)]

    def _generate(self, episodes: Sequence[_EpisodeState], number: int) -> list[_EpisodeState]:
        """Have the model take a turn in each episode, and return those in which it calls."""
        sampling, leaves = self.request.sampling, []
        assert sampling
        for index, leaf in enumerate(self.request.leaves):
            rows = [
                TokenRow.uncounted(e.question.tokens + e.tokens)
                for e in episodes
                if e.leaf == index
            ]
            leaves += [Leaf(rows, seed_of(leaf.seed, number))] if rows else []
        request = self.request._replace(
            leaves=leaves,
            batch_size=self.request.batch_size * sampling.count,
            name=f"{self.request.name}-{number + 1}"
            + (f"-try-{self.attempt}" if self.attempt else ""),
            sampling=sampling.replace(count=1, max_new_tokens=max(map(self._room, episodes))),
        )
        calling = []
        for episode, row in zip(episodes, self.model.run(request)[0].rows, strict=True):
            tokens = row.tokens[: self._room(episode)].tolist()
            turn, calls = Turn(ASSISTANT, self.scoring.decode(tokens)), False
            if tokens[-1] in sampling.ends:
                try:
                    read = self.tools.reader.read(self.tools.encoder.spelt(tokens[:-1]))
                    turn, calls = (read, True) if read.calls else (turn, False)
                except MalformedCallError:
                    calls = True
            episode.add(tokens, [turn], counted=True)
            calling += [episode] if calls else []
        return calling

    def _call(self, episodes: Sequence[_EpisodeState]) -> list[_EpisodeState]:
        """Give the episodes their results. As in TRL, one ends if those leave it no room."""
        going = []
        found = self._journalled("calls", lambda: self._results(episodes)) if episodes else []
        for episode, calls in zip(episodes, found, strict=True):
            turns = [Turn(TOOL, call["result"], tool=call.get("name")) for call in calls]
            tokens = self.tools.encoder.results(turns)
            tokens = tokens[1:] if tokens[:1] == episode.tokens[-1:] else tokens
            episode.calls += len(calls)
            if len(tokens) < self._room(episode):
                episode.add(tokens, turns, counted=False)
                going.append(episode)
        return going

    def _results(self, episodes: Sequence[_EpisodeState]) -> list[list[dict[str, Any]]]:
        box, most = self.tools.box, LONGEST_TOKEN * self.scoring.max_new_tokens
        turns = [(each.environment, copy.deepcopy(each.turns[-1].calls)) for each in episodes]
        timeouts, before = box.timeouts, generators()
        with self.scoring.watch():
            results = box.results(turns, self.scoring.halt)
        if box.timeouts > timeouts:
            self._inexact = "a tool did not return in time"
        elif generators() != before:
            self._inexact = "tools drew from a global random generator, side by side"
        return [
            [
                {"name": call.name, "arguments": call.arguments, "result": result[:most]}
                for call, result in zip(episode.turns[-1].calls, own, strict=True)
            ]
            or [{"result": MALFORMED}]
            for episode, own in zip(episodes, results, strict=True)
        ]

    def _reset(self) -> list[str]:
        observations = []
        with self.scoring.watch():
            for number, episode in enumerate(self._episodes):
                question, leaf = episode.question, self.request.leaves[episode.leaf]
                row = copy.deepcopy({"prompt": question.prompt, **question.columns})
                episode.environment, text = self.tools.box.reset(
                    number,
                    row,
                    seed_of(leaf.seed, self.request.first, number),
                    question.place,
                    self.scoring.halt,
                )
                observations.append(text)
        return observations

    def _with_observation(self, question: Question, text: str) -> Question:
        """Add it to the prompt's last turn."""
        if not text:
            return question

        def extended(messages: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
            return [*messages[:-1], messages[-1] | {"content": messages[-1]["content"] + text}]

        turns = conversation_in(extended(question.messages), RowNotes(Notes(), Place(1)))
        tokens, prompt = self.tools.encoder.prompt(Conversation(turns)), question.prompt
        if len(tokens) >= self.tools.context:
            raise ScoreError(
                f"with its environment's observation, {question.place} has {len(tokens):,} tokens, "
                f"and the model reads at most {self.tools.context:,}. Shorten the observation."
            )
        prompt = prompt + text if isinstance(prompt, str) else extended(prompt)
        return question._replace(tokens=tokens, prompt=prompt)

    def _room(self, episode: _EpisodeState) -> int:
        most = min(self.scoring.max_new_tokens, self.tools.context - len(episode.question.tokens))
        return most - len(episode.tokens)

    def _journalled(self, name: str, call: Callable[[], list[Any]]) -> list[Any]:
        """Return what user code gives, from the journal if the episodes stood just so before."""
        journal, step = self.scoring.journal, self.request.step
        state = [
            [e.question.tokens, e.question.reference, e.question.columns, e.tokens]
            for e in self._episodes
        ]
        asked = json.dumps([name, self.request.key(self.request.root), self.request.seed, state])
        key = hashlib.sha256(asked.encode()).hexdigest()[:32]
        code = " ".join([self.tools.box.source, *(score.source for score in self.scoring.all)])
        known = journal.find(key, code)
        if self.attempt or not known:
            if journal.is_closed:
                raise ConfigError(
                    f"the journal of tool calls lacks the episodes that step {step} gives here, so "
                    "the step cannot be replayed. Audit it on the agents' kind of machine."
                )
            if self.tools.box.environment and not self.attempt:
                raise BeginAgainError
            self._inexact = None
            line: dict[str, Any] = {"step": step, "key": key, "code": code, name: call()}
            if known and known[name] != line[name]:
                self._inexact = "the run was resumed, and its environment is random"
            journal.write(known := line | {"inexact": self._inexact})
        journal.end_exactness(known["inexact"])
        return list(known[name])
