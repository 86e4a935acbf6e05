"""What the loop tells of itself. Journals, reports and advice listen, and are not in its path."""

import math
from collections.abc import Iterator
from statistics import fmean

from cloud_agents.checkpoints.folder import TermFolder
from cloud_agents.checkpoints.journal import EVENTS, LEDGER, METRICS, Journal, Line
from cloud_agents.checkpoints.state import RunState
from cloud_agents.clock import Clock
from cloud_agents.engine.local_steps import added
from cloud_agents.engine.schedule import Schedule
from cloud_agents.machine import resident
from cloud_agents.objectives import Objective
from cloud_agents.pool.progress import Phase
from cloud_agents.scheduler.roster import Roster
from cloud_agents.training.reducer import Counted, Mean


class Listener:
    """A listener overrides the events that it cares about. They come in the loop's thread."""

    def on_phase(self, phase: Phase) -> None:
        """The loop begins another kind of work."""

    def on_round(self, step: int, results: list[Counted]) -> None:
        """These results have led to this step's weights."""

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

    def __init__(self, objective: Objective, schedule: Schedule, stopwatch: Stopwatch) -> None:
        self.listeners: list[Listener] = []
        self._objective, self._schedule, self._elapsed = objective, schedule, stopwatch.elapsed
        self._phase_began = 0.0

    def phase(self, phase: Phase) -> None:
        self._phase_began = self._elapsed()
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

    def evaluated(self, step: int, loss: float) -> None:
        line = {"step": step, "eval_loss": loss, "perplexity": perplexity(loss)}
        self._tell(line | {"elapsed": self._elapsed()})

    def _lines(self, mean: Mean) -> Iterator[Line]:
        """Yield one for each step. Of local steps, the norm is the mean of the jobs' own."""
        whole = added([result.outcome for result in mean.results])
        for index, step in enumerate(mean.steps):
            line = {"step": step, **self._objective.metrics(whole)}
            line |= {"grad_norm": mean.norm, "tokens": whole.tokens}
            if whole.step_losses:
                jobs = [(r.outcome, r.spec.rows_by_step[index]) for r in mean.results]
                at_work = [outcome for outcome, rows in jobs if rows]
                line["tokens"] = tokens = sum(self._objective.divisor(rows) for _, rows in jobs)
                line["loss"] = sum(outcome.step_losses[index] for outcome in at_work) / tokens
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
    """Writes `metrics.jsonl` and `jobs.jsonl`, which first go back to the checkpoint."""

    def __init__(self, folder: TermFolder, state: RunState, roster: Roster) -> None:
        def is_in_checkpoint(line: Line) -> bool:
            last = state.evaluated_at if "eval_loss" in line else state.step
            return last is not None and line["step"] <= last

        self._roster = roster
        self._metrics = Journal(folder, METRICS, is_in_checkpoint)
        self._ledger = Journal(folder, LEDGER, is_in_checkpoint)

    def on_phase(self, phase: Phase) -> None:
        if phase in ("saving", "finishing"):  # A checkpoint must not get ahead of them.
            self._metrics.sync()
            self._ledger.sync()

    def on_round(self, step: int, results: list[Counted]) -> None:
        memory = {"coordinator": resident()[0], "agent": self._roster.most_memory()}
        agents = [result.agent for result in results]
        self._ledger.append({"step": step, "agents": agents, "memory": memory})

    def on_metrics(self, line: Line) -> None:
        self._ledger.cut_back()
        self._metrics.append(line)

    def close(self) -> None:
        self._metrics.close()
        self._ledger.close()


def perplexity(loss: float) -> float:
    return math.exp(min(loss, 700))
