"""From the agents' results to a round's mean gradient. None is added before it is checked."""

import math
from collections.abc import Callable
from functools import cached_property, partial
from typing import NamedTuple

from cloud_agents.engine.replica import Replica
from cloud_agents.errors import BadResultError, JobFailedError
from cloud_agents.jobs import Job, Layout, Outcome, Params, Seconds
from cloud_agents.scheduler.audit import Auditor
from cloud_agents.scheduler.scheduler import Scheduler
from cloud_agents.scheduler.work import Work
from cloud_agents.tensor_ops import Flat, TensorOps
from cloud_agents.training.plan import JobSpec, Plan
from cloud_agents.transport.codecs import Codec
from cloud_agents.transport.follower import Follower
from cloud_agents.transport.tensors import Tensors
from cloud_agents.transport.vectors import CodedVector

COORDINATOR = "coordinator"


class Gradient(NamedTuple):
    """This is a checked result.

    `gradient` is the sum over its job's rows, and still lies in the store.
    """

    spec: JobSpec
    agent: str
    outcome: Outcome
    seconds: Seconds
    gradient: CodedVector


class Counted(NamedTuple):
    """What is kept of a result once it is in the sum."""

    spec: JobSpec
    agent: str
    outcome: Outcome
    seconds: Seconds


class Mean(NamedTuple):
    """A round's mean gradient, with its norm and the results that it is made of."""

    steps: range
    gradient: Flat
    norm: float
    results: list[Counted]


class Referee:
    """Computes a job in this process, for an audit that has run out of agents, or for a replay."""

    def __init__(self, plan: Plan, codec: Codec, build: Callable[[], Replica]) -> None:
        self._plan, self._codec, self._build = plan, codec, build

    @cached_property
    def replica(self) -> Replica:
        return self._build()

    def compute(self, spec: JobSpec) -> Gradient:
        """Return the job's result from the replica's weights, coded as an agent's would be."""
        outcome, values = self.replica.perform(self._plan.task(spec)), self.replica.gradients
        gradient = CodedVector.empty(len(values), self._codec).encode(values)
        return Gradient(spec, COORDINATOR, outcome, Seconds(), gradient)


class ResultReader:
    """Waits for a job's result, and checks all that its agent says."""

    def __init__(
        self,
        scheduler: Scheduler,
        tensors: Tensors,
        codec: Codec,
        auditor: Auditor,
        referee: Referee,
        version_of: Callable[[int], Params],
        *,
        local_steps: bool,
    ) -> None:
        self._scheduler, self._tensors, self._codec = scheduler, tensors, codec
        self._auditor, self._referee, self._version_of = auditor, referee, version_of
        self._local_steps = local_steps

    def read(self, work: Work, spec: JobSpec) -> Gradient:
        def second_opinion(barring: str) -> Gradient:
            self._scheduler.resubmit(work, barring)
            return self._opinion(work, spec)

        return self._auditor.review(work.key, self._opinion(work, spec), second_opinion)

    def _opinion(self, work: Work, spec: JobSpec) -> Gradient:
        if checked := self._scheduler.result_of(work, partial(self._check, work, spec)):
            return checked
        follower = Follower(self._referee.replica.weights)
        follower.reach(work.params, self._tensors, self._version_of)
        return self._referee.compute(spec)

    def _check(self, work: Work, spec: JobSpec, job: Job) -> Gradient:
        outcome, result, weights = work.outcome_of(job), job.result, work.params.weights
        steps = len(spec.rows_by_step) * self._local_steps
        if not len(outcome.step_losses) == len(outcome.step_norms) == steps:
            raise BadResultError(f"the result does not tell of {steps} local steps")
        stored = result and result.gradient
        if not (result and stored) or (stored.area, stored.name) != (weights.area, job.gradient_id):
            raise BadResultError("the result does not name its own gradient")
        if stored.codec != self._codec.name:
            raise BadResultError(f"the result's codec is not {self._codec.name}")
        if stored.hash is None and not self._tensors.is_mapped:
            raise BadResultError("the result has crossed a network without a hash")
        gradient = CodedVector.fetch(self._tensors, stored, weights.length, must_be_finite=True)
        return Gradient(spec, str(job.agent), outcome, result.seconds, gradient)


class Reducer:
    """Adds results one at a time, so that its memory does not grow with their number."""

    def __init__(self, layout: Layout) -> None:
        self._sum = Flat(layout)
        self._counted: list[Counted] = []

    def add(self, result: Gradient) -> None:
        result.gradient.decode_into(self._sum, add=bool(self._counted))
        result.gradient.buffer.release()
        self._counted.append(Counted(result.spec, result.agent, result.outcome, result.seconds))

    def mean_gradient(self, steps: range) -> Mean:
        """Divide the sum by the results' counted tokens. The next `add` begins a new sum."""
        results, self._counted = self._counted, []
        self._sum.values.div_(sum(result.outcome.tokens for result in results))
        if not math.isfinite(norm := TensorOps.norm(self._sum.named)):
            raise JobFailedError(f"training diverged at step {steps[-1]}: lower learning_rate")
        return Mean(steps, self._sum, norm, results)
