"""Which results make up a round, and which version their jobs start from."""

from collections.abc import Iterator
from typing import Protocol

from cloud_agents.checkpoints.state import RunState
from cloud_agents.config import Settings
from cloud_agents.jobs import Params
from cloud_agents.scheduler.dispatch import DEPTH
from cloud_agents.scheduler.scheduler import Scheduler
from cloud_agents.scheduler.work import Work
from cloud_agents.training.plan import JobSpec, Plan
from cloud_agents.training.reducer import Gradient
from cloud_agents.training.workshop import Workshop


class Flow(Protocol):
    def results(self, steps: range, version: Params) -> Iterator[Gradient]:
        """`version` is the newest, which the round before these steps led to."""

    def note_applied(self) -> None: ...


class SyncMode:
    """A round's own jobs, in job order whoever finished first.

    Given the `previous` version, rounds overlap: each starts one version back, and so is out
    before the one ahead of it is in. The delay is fixed, so no timing changes the result.
    """

    def __init__(self, plan: Plan, workshop: Workshop, previous: Params | None) -> None:
        self._plan, self._workshop, self._previous = plan, workshop, previous
        self._ahead: list[Work] = []

    def results(self, steps: range, version: Params) -> Iterator[Gradient]:
        works = self._ahead or self._post(steps, self._previous or version)
        if self._previous:
            self._ahead = self._post(self._plan.round_after(steps[-1]), version)
        return map(self._workshop.collect, works)

    def note_applied(self) -> None:
        pass

    def _post(self, steps: range, version: Params) -> list[Work]:
        return self._workshop.post(self._plan.jobs_for(steps), version)


class AsyncMode:
    """Any jobs, as many as the step has. Each agent always has one more to go on with."""

    def __init__(
        self, config: Settings, plan: Plan, workshop: Workshop, queue: Scheduler, state: RunState
    ) -> None:
        self._config, self._plan, self._state = config, plan, state
        self._workshop, self._queue = workshop, queue
        self._waiting = [self._shares(step)[number] for step, number in state.unapplied]
        self._out: list[Work] = []
        self._taken: list[JobSpec] = []
        state.end_exactness("mode: async applies results in the order in which they come")

    def results(self, steps: range, version: Params) -> Iterator[Gradient]:
        wanted = min(self._config.jobs_per_step, len(self._plan.batch(steps.start)))
        while len(self._taken) < wanted:
            self._top_up(version)
            for work in self._queue.answered()[: wanted - len(self._taken)]:
                self._out.remove(work)
                if version.version - work.params.version > self._config.max_staleness:
                    self._run_again(work, version)
                else:
                    self._taken.append(work.share)
                    yield self._workshop.collect(work)

    def note_applied(self) -> None:
        for share in self._taken:
            self._state.unapplied.remove((share.step, share.number))
        self._taken.clear()

    def _top_up(self, version: Params) -> None:
        """More jobs out than this would, on average, come back too stale."""
        config, state = self._config, self._state
        most = config.jobs_per_step * max(1, config.max_staleness)
        room = min(most, DEPTH * max(1, len(self._queue.roster.available()))) - len(self._out)
        while len(self._waiting) < room and state.dealt < self._plan.steps:
            state.dealt += 1
            shares = self._shares(state.dealt)
            state.unapplied += [(share.step, share.number) for share in shares]
            self._waiting += shares
        if room > 0:
            for work in self._workshop.post(self._waiting[:room], version):
                work.eager = True
                self._out.append(work)
            del self._waiting[:room]

    def _run_again(self, stale: Work, version: Params) -> None:
        self._queue.withdraw(stale)
        (work,) = self._workshop.post([stale.share], version)
        work.issued = stale.issued
        self._out.append(work)

    def _shares(self, step: int) -> list[JobSpec]:
        return self._plan.jobs_for(range(step, step + 1))
