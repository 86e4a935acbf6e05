"""From a round's batches to jobs: which version they start from, and which results count."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Protocol

from cloud_agents.checkpoints.state import RunState
from cloud_agents.clock import Clock
from cloud_agents.config import Settings
from cloud_agents.engine.batch import pack
from cloud_agents.jobs import JobType, Params
from cloud_agents.objectives import Objective
from cloud_agents.scheduler.dispatch import DEPTH
from cloud_agents.scheduler.scheduler import Scheduler
from cloud_agents.scheduler.work import Work
from cloud_agents.training.plan import JobSpec, Plan
from cloud_agents.training.reducer import Gradient, ResultReader
from cloud_agents.transport.tensors import Tensors

EVALUATION_COST = 0.4  # of training on the same tokens


class JobBuilder:
    """Stores each job's tokens beside the weights that it starts from, and describes the job."""

    def __init__(
        self,
        tensors: Tensors,
        clock: Clock,
        objective: Objective,
        batch_size: int,
        result_bytes: int,
    ) -> None:
        self._tensors, self._clock, self._objective = tensors, clock, objective
        self._batch_size, self._result_bytes = batch_size, result_bytes

    def build(
        self, specs: Sequence[JobSpec], version: Params, job_type: JobType = "gradient_computation"
    ) -> dict[Work, JobSpec]:
        works = self._clock.side_by_side([partial(self._one, s, version, job_type) for s in specs])
        return dict(zip(works, specs, strict=True))

    def _one(self, spec: JobSpec, version: Params, job_type: JobType) -> Work:
        training = job_type == "gradient_computation"
        key = f"step-{spec.step:07}-{'job' if training else 'test'}-{spec.number:04}"
        params = version.but(
            step=spec.step,
            batch=self._tensors.put(version.weights.area, key, pack(spec.rows_by_step)),
            batch_size=self._batch_size,
            seed=spec.seed,
            tokens=self._objective.divisor(spec.rows),
        )
        cost = sum(len(row.tokens) for row in spec.rows) * (1 if training else EVALUATION_COST)
        return Work(key, job_type, params, cost, self._result_bytes * training)


class Mode(Protocol):
    """In both calls, `version` is the newest, which the round before these steps led to."""

    def jobs_for(self, steps: range, version: Params) -> list[Work]:
        """Return the jobs that must go out now."""

    def results(self, steps: range, version: Params) -> Iterator[Gradient]:
        """Yield the results that make up the round."""


class SyncMode:
    """A round is made of its own jobs, in job order.

    With `overlap` each round starts one version back, and so is out before the one ahead of it is
    in. The delay is fixed, so no timing changes the result. A resumed run needs `previous`.
    """

    def __init__(
        self,
        plan: Plan,
        builder: JobBuilder,
        reader: ResultReader,
        *,
        overlap: bool,
        previous: Params | None,
    ) -> None:
        self._plan, self._builder, self._reader = plan, builder, reader
        self._overlap, self._previous = overlap, previous
        self._out: dict[range, dict[Work, JobSpec]] = {}

    def jobs_for(self, steps: range, version: Params) -> list[Work]:
        starts = {} if steps in self._out else {steps: self._previous or version}
        if self._overlap:
            starts[self._plan.round_after(steps[-1])] = version
        for each, start in starts.items():
            self._out[each] = self._builder.build(self._plan.jobs_for(each), start)
        return [work for each in starts for work in self._out[each]]

    def results(self, steps: range, version: Params) -> Iterator[Gradient]:
        for work, spec in self._out.pop(steps).items():
            yield self._reader.read(work, spec)


class AsyncMode:
    """A step is made of whichever jobs end first. Each agent always has one more to go on with."""

    def __init__(
        self,
        config: Settings,
        plan: Plan,
        state: RunState,
        builder: JobBuilder,
        reader: ResultReader,
        scheduler: Scheduler,
    ) -> None:
        self._config, self._plan, self._state = config, plan, state
        self._builder, self._reader, self._scheduler = builder, reader, scheduler
        self._waiting = [self._specs(step)[number] for step, number in state.unapplied]
        self._out: dict[Work, JobSpec] = {}
        state.end_exactness("mode: async applies results in the order in which they come")

    def jobs_for(self, steps: range, version: Params) -> list[Work]:
        """Top up the jobs that are out. More of them would, on average, come back too stale."""
        config, state = self._config, self._state
        most = config.jobs_per_step * max(1, config.max_staleness)
        agents = max(1, len(self._scheduler.roster.available()))
        room = max(0, min(most, DEPTH * agents) - len(self._out))
        while len(self._waiting) < room and state.dealt < self._plan.steps:
            state.dealt += 1
            specs = self._specs(state.dealt)
            state.unapplied += [(spec.step, spec.number) for spec in specs]
            self._waiting += specs
        new, self._waiting = (
            self._builder.build(self._waiting[:room], version),
            self._waiting[room:],
        )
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
        (work,) = self._builder.build([spec], version)
        work.issued, self._out[work] = stale.issued, spec
        self._scheduler.submit([work])

    def _specs(self, step: int) -> list[JobSpec]:
        return self._plan.jobs_for(range(step, step + 1))
