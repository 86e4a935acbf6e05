"""Waiting for a job's result, and checking all that its agent says."""

from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import NamedTuple, Self, TypeVar

import numpy as np

from cloud_agents.engine.batch import Found, Task, TokenRow, pack, unpack
from cloud_agents.engine.replica import Replica
from cloud_agents.errors import BadResultError
from cloud_agents.jobs import Job, Manifest, Outcome, Params, Profile, Seconds
from cloud_agents.scheduler.audit import Auditor
from cloud_agents.scheduler.scheduler import Scheduler
from cloud_agents.scheduler.work import Work
from cloud_agents.training.plan import JobSpec
from cloud_agents.transport.codecs import Codec
from cloud_agents.transport.follower import Follower
from cloud_agents.transport.tensors import Tensors
from cloud_agents.transport.vectors import CodedVector

COORDINATOR = "coordinator"


class Gradient(NamedTuple):
    """This is a checked result. `values` are the sum over its rows, and still lie in the store."""

    spec: JobSpec
    agent: str
    outcome: Outcome
    seconds: Seconds
    values: CodedVector


class OutputRows(NamedTuple):
    """These are answers or log-probabilities, as an audit compares them.

    Answers have no distance, so only agents of one profile can contradict each other's.
    """

    rows: Sequence[TokenRow]
    coding_error: float = 0.0

    def norm(self) -> float:
        return float(np.linalg.norm(self._values()))

    def distance(self, other: Self) -> float:
        return float(np.linalg.norm(self._values() - other._values()))

    def equals(self, other: Self) -> bool:
        return np.array_equal(pack([self.rows]), pack([other.rows]))

    def _values(self) -> np.ndarray:
        return np.concatenate([row.values for row in self.rows])


class Output(NamedTuple):
    agent: str
    outcome: Outcome
    values: OutputRows


R = TypeVar("R", Gradient, Output)


class Referee:
    """Computes a job in this process, for an audit that has run out of agents, or for a replay."""

    def __init__(self, codec: Codec, build: Callable[[], Replica], frozen_base: bool = False):
        self.codec, self._build, self._frozen_base = codec, build, frozen_base

    def can_stand_in_for(self, profile: Profile) -> bool:
        """Say whether a job takes no longer here than there, and needs no frozen base loaded."""
        return profile.hardware.startswith("cpu") and not self._frozen_base

    @cached_property
    def replica(self) -> Replica:
        return self._build()

    def gradient(self, spec: JobSpec) -> Gradient:
        """Return the job's result from the replica's weights, coded as an agent's would be."""
        outcome, values = self.replica.perform(spec.task).outcome, self.replica.gradients
        gradient = CodedVector.empty(len(values), self.codec).encode(values)
        return Gradient(spec, COORDINATOR, outcome, Seconds(), gradient)

    def output(self, task: Task) -> Output:
        outcome, rows = self.replica.perform(task)
        return Output(COORDINATOR, outcome, OutputRows(rows))


class ResultReader:
    """A reader returns only results that have passed their checks, and any audit."""

    def __init__(
        self,
        scheduler: Scheduler,
        tensors: Tensors,
        new_auditor: Callable[[], Auditor],
        referee: Referee,
        version_of: Callable[[int], Params],
        vocabulary: int,
    ) -> None:
        self._scheduler, self._tensors, self._vocabulary = scheduler, tensors, vocabulary
        self._referee, self._version_of = referee, version_of
        kinds = ("gradient_computation", "generation", "reference")
        self._auditors = {kind: new_auditor() for kind in kinds}

    def read(self, work: Work, spec: JobSpec) -> Gradient:
        check = partial(self._gradient, work, spec)
        return self._reviewed(work, check, partial(self._referee.gradient, spec))

    def read_output(self, work: Work, task: Task) -> Found:
        if task.job_type == "evaluation":
            outcome = self._scheduler.result_of(work, work.outcome_of)
            assert outcome  # No agent is barred from it.
            return Found(outcome)
        check = partial(self._output, work, task)
        output = self._reviewed(work, check, partial(self._referee.output, task))
        return Found(output.outcome, output.values.rows)

    def _reviewed(self, work: Work, check: Callable[[Job], R], compute: Callable[[], R]) -> R:
        asked: list[str] = []

        def from_the_referee() -> R:
            follower = Follower(self._referee.replica.weights)
            follower.reach(work.params, self._tensors, self._version_of)
            return compute()

        def second_opinion(barring: str) -> R | None:
            asked.append(barring)
            self._scheduler.resubmit(work, barring)
            if found := self._scheduler.result_of(work, check):
                return found
            # A dispute between two agents must be settled, whatever that costs.
            is_cheap = self._referee.can_stand_in_for(first.outcome.profile)
            return from_the_referee() if is_cheap or asked[1:] else None

        first: R = self._scheduler.result_of(work, check) or from_the_referee()
        return self._auditors[work.job_type].review(work.key, first, second_opinion)

    def _gradient(self, work: Work, spec: JobSpec, job: Job) -> Gradient:
        outcome, result, codec = work.outcome_of(job), job.result, self._referee.codec
        steps = len(spec.task.steps) * bool(spec.task.inner)
        if not len(outcome.step_losses) == len(outcome.step_norms) == steps:
            raise BadResultError(f"the result does not tell of {steps} local steps")
        assert result
        stored = _own(result.gradient, work, job, "gradient")
        if stored.codec != codec.name:
            raise BadResultError(f"the result's codec is not {codec.name}")
        if stored.hash is None and not self._tensors.is_mapped:
            raise BadResultError("the result has crossed a network without a hash")
        length = work.params.weights.length
        gradient = CodedVector.fetch(self._tensors, stored, length, must_be_finite=True)
        return Gradient(spec, str(job.agent), outcome, result.seconds, gradient)

    def _output(self, work: Work, task: Task, job: Job) -> Output:
        outcome, sampling = work.outcome_of(job), task.sampling
        stored = _own(job.result.output if job.result else None, work, job, "output")
        count = len(task.rows) * (sampling.count if sampling else 1)
        most = count * sampling.max_new_tokens if sampling else work.params.tokens
        if not 0 < stored.length <= 1 + 2 * count + most:
            raise BadResultError(f"the output has {stored.length} values")
        self._tensors.get(stored, packed := np.empty(stored.length, np.int32))
        rows = unpack(packed)[0]
        if len(rows) != count or not self._is_sound(rows, task):
            raise BadResultError(f"the output is not that of this {task.job_type} job")
        return Output(str(job.agent), outcome, OutputRows(rows))

    def _is_sound(self, rows: Sequence[TokenRow], task: Task) -> bool:
        if sampling := task.sampling:
            return all(
                0 < len(row.tokens) <= sampling.max_new_tokens
                and 0 <= row.tokens.min() <= row.tokens.max() < self._vocabulary
                and not len(row.values)
                for row in rows
            )
        return all(
            len(row.values) == asked.counted.sum() and np.isfinite(row.values).all()
            for row, asked in zip(rows, task.rows, strict=True)
        )


def _own(stored: Manifest | None, work: Work, job: Job, what: str) -> Manifest:
    if not stored or (stored.area, stored.name) != (work.params.weights.area, job.gradient_id):
        raise BadResultError(f"the result does not name its own {what}")
    return stored
