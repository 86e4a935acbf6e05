"""Checking all that an agent says of a job, and fetching what it has stored."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np

from cloud_agents.errors import BadResultError
from cloud_agents.jobs import Job, Manifest, Outcome, Run
from cloud_agents.scheduler.future import Future
from cloud_agents.transport.tensors import Tensors
from cloud_agents.transport.vectors import CodedVector
from cloud_agents.work.kinds import KINDS
from cloud_agents.work.request import Request
from cloud_agents.work.rows import Leaf, TokenRow, pack, unpack

HEADER_BYTES, BYTES_PER_VALUE = 4096, 16  # No honest output is larger than these allow.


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
        return np.array_equal(pack([Leaf(self.rows)]), pack([Leaf(other.rows)]))

    def _values(self) -> np.ndarray:
        arrays = (each for row in self.rows for each in row.arrays.values())
        return np.concatenate([[], *(each.ravel() for each in arrays if each.dtype.kind == "f")])


class CheckedResult(NamedTuple):
    """This is a result that has passed its checks. A gradient may still lie in the store."""

    agent: str
    outcome: Outcome
    values: CodedVector | OutputRows
    job: Job | None = None


def check(future: Future, job: Job, tensors: Tensors, run: Run, vocabulary: int) -> CheckedResult:
    """Return what a completed job found, if it is an answer to this very node."""
    params, result, request = future.params, job.result, future.request.merged(job.params.node)
    if result is None or (outcome := result.outcome) is None:
        raise BadResultError("the result is empty")
    if result.weights_hash != params.weights_hash:
        raise BadResultError(f"the result is not of version {params.version} of the weights")
    if outcome.tokens != (tokens := future.tokens(job.params.node)):
        raise BadResultError(f"the result counts {outcome.tokens} tokens in place of {tokens}")
    if not len(outcome.step_losses) == len(outcome.step_norms) == len(request.rows_by_step()):
        raise BadResultError("the result does not tell of its local steps")
    values: CodedVector | OutputRows = OutputRows(())
    if future.has_gradient:
        values = _gradient(_own(result.gradient, job, "gradient"), job, tensors, run)
    elif KINDS[job.job_type].lengths:
        values = _rows(_own(result.output, job, "output"), request, tensors, vocabulary)
    return CheckedResult(str(job.agent), outcome, values, job)


def _own(stored: Manifest | None, job: Job, what: str) -> Manifest:
    if not stored or (stored.area, stored.name) != (job.params.weights.area, job.gradient_id):
        raise BadResultError(f"the result does not name its own {what}")
    return stored


def _gradient(stored: Manifest, job: Job, tensors: Tensors, run: Run) -> CodedVector:
    if stored.codec != run.codec:
        raise BadResultError(f"the result's codec is not {run.codec}")
    if stored.hash is None and not tensors.is_mapped:
        raise BadResultError("the result has crossed a network without a hash")
    return CodedVector.fetch(tensors, stored, job.params.weights.length, must_be_finite=True)


def _rows(stored: Manifest, request: Request, tensors: Tensors, vocabulary: int) -> OutputRows:
    kind = KINDS[request.job_type]
    assert kind.lengths
    lengths = kind.lengths(request)
    if not 0 < stored.length <= HEADER_BYTES + BYTES_PER_VALUE * (len(lengths) + sum(lengths)):
        raise BadResultError(f"the output has {stored.length} bytes")
    tensors.get(stored, packed := np.empty(stored.length, np.uint8))
    rows = [row for leaf in unpack(packed) for row in leaf.rows]
    if len(rows) != len(lengths) or not all(
        kind.is_sound(request, row, length, vocabulary)
        for row, length in zip(rows, lengths, strict=True)
    ):
        raise BadResultError(f"the output is not that of this {request.job_type} job")
    return OutputRows(rows)
