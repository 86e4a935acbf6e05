"""From a round's batches to jobs: which version they start from, and which results count."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

from cloud_agents.checkpoints.state import RunState
from cloud_agents.config import Settings
from cloud_agents.jobs import Params
from cloud_agents.objectives.objective import Model, RowSource
from cloud_agents.scheduler.dispatch import DEPTH
from cloud_agents.scheduler.scheduler import Scheduler
from cloud_agents.scheduler.work import Work
from cloud_agents.training.events import Events
from cloud_agents.training.job_builder import JobBuilder
from cloud_agents.training.plan import JobSpec, Plan, Round, Skipped
from cloud_agents.training.results import Gradient, ResultReader


@dataclass
class Rounds:
    """Makes a round's rows, for which the objective may first ask the model, and then its work."""

    plan: Plan
    source: RowSource
    builder: JobBuilder
    model_at: Callable[[Params], Model]
    events: Events

    def of(self, steps: range, version: Params) -> Round:
        found = self.plan.round_of(steps, self.source, self.model_at(version))
        self.events.go_on("training")
        return found

    def work(self, specs: Sequence[JobSpec], version: Params) -> dict[Work, JobSpec]:
        tasks = {f"step-{spec.step:07}-job-{spec.number:04}": spec.task for spec in specs}
        return dict(zip(self.builder.build(tasks, version), specs, strict=True))


class Mode(Protocol):
    """In both calls, `version` is the newest, which the round before these steps led to."""

    def jobs_for(self, steps: range, version: Params) -> list[Work]:
        """Return the jobs that must go out now."""

    def results(self, steps: range, version: Params) -> Iterator[Gradient | Skipped]:
        """Yield the results that make up the round."""


class SyncMode:
    """A round is made of its own jobs, in job order.

    With `overlap` each round starts one version back, and so is out before the one ahead of it is
    in. The delay is fixed, so no timing changes the result. A resumed run needs `previous`.
    """

    def __init__(
        self,
        rounds: Rounds,
        reader: ResultReader,
        *,
        overlap: bool,
        previous: Params | None,
    ) -> None:
        self._rounds, self._reader = rounds, reader
        self._overlap, self._previous = overlap, previous
        self._out: dict[range, tuple[dict[Work, JobSpec], Skipped]] = {}

    def jobs_for(self, steps: range, version: Params) -> list[Work]:
        starts = {} if steps in self._out else {steps: self._previous or version}
        if self._overlap:
            starts[self._rounds.plan.round_after(steps[-1])] = version
        for each, start in starts.items():
            specs, skipped = self._rounds.of(each, start)
            self._out[each] = self._rounds.work(specs, start), skipped
        return [work for each in starts for work in self._out[each][0]]

    def results(self, steps: range, version: Params) -> Iterator[Gradient | Skipped]:
        jobs, skipped = self._out.pop(steps)
        for work, spec in jobs.items():
            yield self._reader.read(work, spec)
        yield skipped


class AsyncMode:
    """A step is made of whichever jobs end first. Each agent always has one more to go on with."""

    def __init__(
        self,
        config: Settings,
        state: RunState,
        rounds: Rounds,
        reader: ResultReader,
        scheduler: Scheduler,
    ) -> None:
        self._config, self._plan, self._state = config, rounds.plan, state
        self._rounds, self._reader, self._scheduler = rounds, reader, scheduler
        self._waiting: list[JobSpec] = []
        self._of_the_last_term = list(state.unapplied)
        self._out: dict[Work, JobSpec] = {}
        state.end_exactness("mode: async applies results in the order in which they come")

    def jobs_for(self, steps: range, version: Params) -> list[Work]:
        """Top up the jobs that are out. More of them would, on average, come back too stale."""
        config, state = self._config, self._state
        self._waiting += [self._specs(step, version)[job] for step, job in self._of_the_last_term]
        self._of_the_last_term = []
        most = config.jobs_per_step * max(1, config.max_staleness)
        agents = max(1, len(self._scheduler.roster.available()))
        room = max(0, min(most, DEPTH * agents) - len(self._out))
        while len(self._waiting) < room and state.dealt < self._plan.steps:
            specs = self._specs(state.dealt + 1, version)
            state.dealt += 1
            state.unapplied += [(spec.step, spec.number) for spec in specs]
            self._waiting += specs
        new, self._waiting = self._rounds.work(self._waiting[:room], version), self._waiting[room:]
        for work in new:
            work.eager = True
        self._out |= new
        return list(new)

    def results(self, steps: range, version: Params) -> Iterator[Gradient]:
        wanted = min(self._config.jobs_per_step, len(self._plan.batch(steps.start)))
        while wanted:
            for work in self._scheduler.answered()[:wanted]:
                spec = self._out.pop(work)
                if version.version - work.params.version > self._config.max_staleness:
                    self._run_again(work, spec, version)
                else:
                    wanted -= 1
                    yield self._reader.read(work, spec)
            if wanted:
                self._scheduler.submit(self.jobs_for(steps, version))

    def _run_again(self, stale: Work, spec: JobSpec, version: Params) -> None:
        self._scheduler.withdraw(stale)
        (work,) = self._rounds.work([spec], version)
        work.issued, self._out[work] = stale.issued, spec
        self._scheduler.submit([work])

    def _specs(self, step: int, version: Params) -> list[JobSpec]:
        return self._rounds.of(range(step, step + 1), version).specs
