"""What the loop tells of itself. Journals, reports and advice listen, and are not in its path."""

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from functools import cache
from statistics import fmean

from cloud_agents.checkpoints.folder import TermFolder
from cloud_agents.checkpoints.journal import (
    ANSWERS,
    EVENTS,
    LEDGER,
    METRICS,
    REFERENCE,
    Journal,
    Line,
    read_journal,
)
from cloud_agents.checkpoints.state import RunState
from cloud_agents.config import Settings
from cloud_agents.engine.batch import counted_tokens
from cloud_agents.engine.schedule import Schedule
from cloud_agents.objectives.evaluation import Evaluation
from cloud_agents.objectives.objective import Memo
from cloud_agents.objectives.scores import Answer
from cloud_agents.pool.progress import Phase
from cloud_agents.scheduler.roster import Roster
from cloud_agents.system.clock import Clock
from cloud_agents.system.machine import resident
from cloud_agents.training.plan import Plan
from cloud_agents.training.reducer import Counted, Mean

ANSWERS_KEPT = 8


class Listener:
    """A listener overrides the events that it cares about. They come in the loop's thread."""

    def on_phase(self, phase: Phase) -> None:
        """The loop begins another kind of work."""

    def on_round(self, step: int, results: list[Counted]) -> None:
        """These results have led to this step's weights."""

    def on_answers(self, step: int, answers: Sequence[Answer]) -> None:
        """An evaluation has scored these."""

    def on_metrics(self, line: Line) -> None:
        """This is the next line of `metrics.jsonl`."""


class Stopwatch:
    """Measures the seconds that a run has taken, over all of its terms."""

    def __init__(self, clock: Clock, so_far: float) -> None:
        self._clock, self._began = clock, clock.now() - so_far

    def elapsed(self) -> float:
        return round(self._clock.now() - self._began, 3)


class Events:
    """Turns what the loop did into metrics, and tells the listeners."""

    def __init__(self, plan: Plan, schedule: Schedule, stopwatch: Stopwatch) -> None:
        self.listeners: list[Listener] = []
        self._plan, self._schedule, self._elapsed = plan, schedule, stopwatch.elapsed
        self._phase_began = 0.0

    def phase(self, phase: Phase) -> None:
        self._phase_began = self._elapsed()
        self.go_on(phase)

    def go_on(self, phase: Phase) -> None:
        """Tell of another kind of work within the same step or evaluation."""
        for listener in self.listeners:
            listener.on_phase(phase)

    def stepped(self, mean: Mean) -> None:
        """Tell of a round. Local steps are heard of together, so their times are spread over it."""
        for listener in self.listeners:
            listener.on_round(mean.steps[-1], mean.results)
        began = self._phase_began
        each = (self._elapsed() - began) / len(mean.steps)
        for done, line in enumerate(self._lines(mean), 1):
            rate = self._schedule.rate_at(line["step"])
            self._tell(line | {"learning_rate": rate, "elapsed": round(began + done * each, 3)})

    def evaluated(self, step: int, found: Evaluation) -> None:
        for listener in self.listeners:
            listener.on_answers(step, found.answers)
        more = {"perplexity": perplexity(found.loss, self._plan.config), "scores": found.scores}
        line = {"step": step, "eval_loss": found.loss} | {k: v for k, v in more.items() if v}
        self._tell(line | {"elapsed": self._elapsed()})

    def _lines(self, mean: Mean) -> Iterator[Line]:
        """Yield one for each step. Of local steps, the norm is the mean of the jobs' own."""
        objective = self._plan.objective
        metrics = objective.metrics([result.outcome for result in mean.results], mean.rows)
        for index, step in enumerate(mean.steps):
            line = {"step": step, **metrics}
            line |= {"grad_norm": mean.norm, "tokens": counted_tokens(mean.rows)}
            if self._plan.inner:
                jobs = [(r.outcome, r.spec.task.steps[index]) for r in mean.results]
                at_work = [outcome for outcome, rows in jobs if rows]
                rows = [row for _, own in jobs for row in own]
                total = sum(outcome.step_losses[index] for outcome in at_work)
                line |= {"loss": total / objective.divisor(rows), "tokens": counted_tokens(rows)}
                line["grad_norm"] = fmean(outcome.step_norms[index] for outcome in at_work)
            yield line

    def _tell(self, line: Line) -> None:
        for listener in self.listeners:
            listener.on_metrics(line)


class EventLog:
    """Writes `events.jsonl`, from any thread."""

    def __init__(self, folder: TermFolder, state: RunState, stopwatch: Stopwatch) -> None:
        self._state, self._elapsed = state, stopwatch.elapsed
        self._journal = Journal(folder, EVENTS, lambda line: line["at"] <= state.seconds)
        self._journal.cut_back()

    def note(self, event: str, **facts: object) -> None:
        line = {"step": self._state.step, "at": self._elapsed(), "event": event}
        self._journal.append(line | facts)

    def close(self) -> None:
        self._journal.close()


class Journals(Listener):
    """Writes the metrics, the jobs and some answers, which first go back to the checkpoint."""

    def __init__(
        self, folder: TermFolder, state: RunState, roster: Roster, *, with_answers: bool
    ) -> None:
        def is_in_checkpoint(line: Line) -> bool:
            last = state.evaluated_at if line.keys() & {"eval_loss", "answer"} else state.step
            return last is not None and line["step"] <= last

        self._roster = roster
        self._metrics = Journal(folder, METRICS, is_in_checkpoint)
        self._ledger = Journal(folder, LEDGER, is_in_checkpoint)
        self._all = [self._metrics, self._ledger]
        if with_answers:
            self._answers = Journal(folder, ANSWERS, is_in_checkpoint)
            self._all.append(self._answers)

    def on_phase(self, phase: Phase) -> None:
        if phase in ("saving", "finishing"):  # A checkpoint must not get ahead of them.
            for journal in self._all:
                journal.sync()

    def on_round(self, step: int, results: list[Counted]) -> None:
        memory = {"coordinator": resident()[0], "agent": self._roster.most_memory()}
        agents = [result.agent for result in results]
        self._ledger.append({"step": step, "agents": agents, "memory": memory})

    def on_answers(self, step: int, answers: Sequence[Answer]) -> None:
        for answer in answers[:ANSWERS_KEPT]:
            self._answers.append({"step": step, **answer.as_record()})

    def on_metrics(self, line: Line) -> None:
        self._ledger.cut_back()
        self._metrics.append(line)

    def close(self) -> None:
        for journal in self._all:
            journal.close()


@contextmanager
def reference_memo(folder: TermFolder, state: RunState) -> Iterator[Memo]:
    """Yield `reference.jsonl`. Only a checkpoint shows that its earlier lines are this run's."""
    if not state.step:
        folder.remove(folder.root / REFERENCE)
    with ExitStack() as stack:

        @cache
        def journal() -> Journal:
            return stack.enter_context(closing(Journal(folder, REFERENCE, lambda _: True)))

        earlier = list(read_journal(folder.root / REFERENCE))
        yield Memo(earlier, lambda line: journal().append({"step": state.step, **line}))


def perplexity(loss: float | None, config: Settings) -> float | None:
    """Return it where the loss is a cross-entropy."""
    return None if loss is None or config.objective != "sft" else math.exp(min(loss, 700))
