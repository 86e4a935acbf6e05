"""The three stages of one job: fetch what it names, compute, and send the gradient."""

import logging
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import numpy as np

from cloud_agents.agent.heartbeat import ProgressCounter
from cloud_agents.engine import devices
from cloud_agents.engine.replica import Engine
from cloud_agents.engine.tree_sum import RoundedGradient, TreeSum
from cloud_agents.errors import BadResultError, CloudAgentsError, DeviceLostError, RankLostError
from cloud_agents.jobs import Job, Manifest, Result, Run, Seconds
from cloud_agents.system.clock import Clock
from cloud_agents.transport.codecs import CODECS
from cloud_agents.transport.follower import Downloads, Follower, Lookup, first_need
from cloud_agents.transport.tensors import OnProgress, Tensors
from cloud_agents.transport.vectors import CodedVector, spans
from cloud_agents.work.kinds import KINDS
from cloud_agents.work.request import Request
from cloud_agents.work.rows import Leaf, pack, unpack

MAX_RESTARTS = 4

log = logging.getLogger(__name__)


class LoadedModel:
    """An agent's engine, and the version that it holds. Both last from one term to the next."""

    def __init__(self, build: Callable[[], Engine], counter: ProgressCounter) -> None:
        self._build, self.counter = build, counter
        self.restart()

    def restart(self) -> None:
        self.engine = self._build()
        self.follower = Follower(self.engine.weights, self._downloading)

    def close(self) -> None:
        """Free the device now. A thread of the last term may name this object for a while yet."""
        del self.engine, self.follower
        devices.release_memory()

    def _downloading(self, weights: Manifest) -> AbstractContextManager[OnProgress]:
        return self.counter.downloading("the weights", weights.size, len(spans(weights.length)))


@dataclass
class JobInputs:
    """This is what was downloaded into the host's memory while the job before still computed."""

    leaves: list[Leaf] | None = None
    weights: Downloads = field(default_factory=dict)
    bytes: int = 0
    seconds: float = 0.0


class UnsentResult(NamedTuple):
    """A result whose gradient or output, if it has one, is on the host and still to be sent."""

    result: Result
    gradient: CodedVector | None = None
    send_output: Callable[[], Manifest] | None = None


class Worker:
    """Does one term's jobs. Each stage has its own thread, and only `compute` uses the device.

    The `models` are the run's, and then any teacher beside it.
    """

    def __init__(
        self,
        models: Sequence[LoadedModel],
        run: Run,
        tensors: Tensors,
        version_of: Lookup,
        clock: Clock,
    ) -> None:
        self._models, self.run, self.tensors = models, run, tensors
        self.model = model = models[0]
        self._version_of, self._clock, self._progress = version_of, clock, model.counter.advance
        self._expected = {each: each.follower.holds for each in models}
        self._last_batch: tuple[Manifest, list[Leaf]] | None = None
        weights = model.engine.weights
        self._tree = TreeSum(weights.layout, CODECS[run.codec], weights.device)

    def fetch(self, job: Job) -> JobInputs:
        """Download ahead. Whatever fails here fails again in `compute`, which reports it."""
        fetched, began, model = JobInputs(), self._clock.now(), self._model_for(job)
        needed, self._expected[model] = first_need(self._expected[model], job.params), job.params

        def rows() -> None:
            fetched.leaves = self._leaves(job, fetched)

        def weights(manifest: Manifest) -> None:
            fetched.weights[manifest.hash] = model.follower.download(self.tensors, manifest)

        with suppress(CloudAgentsError):
            self._clock.side_by_side([rows, partial(weights, needed)] if needed else [rows])
        fetched.seconds = self._clock.now() - began
        return fetched

    def compute(self, job: Job, fetched: JobInputs, on_pass: OnProgress) -> UnsentResult:
        """Compute the job, and start a group of devices again if it loses one on the way."""
        for _ in range(MAX_RESTARTS):
            try:
                return self._compute(job, fetched, on_pass)
            except RankLostError as error:
                on_pass()  # The agent may have ended the group itself, as it left.
                log.warning("%s runs again: %s.", job.id, error)
                self.model.restart()
            except RuntimeError as error:
                if devices.fault_of(self.model.engine.weights.device):
                    raise DeviceLostError(str(error).partition("\n")[0]) from None
                raise
        return self._compute(job, fetched, on_pass)

    def send(self, computed: UnsentResult) -> Result:
        """Store the gradient or the output, and return the result that names it."""
        (result, gradient, send_output), began = computed, self._clock.now()
        if send_output:
            return result.replace(output=send_output())
        if gradient is None:
            return result
        stored = gradient.send(self.tensors, self._progress)
        seconds = result.seconds.replace(send=round(self._clock.now() - began, 4))
        return result.replace(gradient_id=stored.name, gradient=stored, seconds=seconds)

    def _compute(self, job: Job, fetched: JobInputs, on_pass: OnProgress) -> UnsentResult:
        params, now, model = job.params, self._clock.now, self._model_for(job)
        began = now()
        leaves = fetched.leaves or self._leaves(job, fetched)
        moved = model.follower.reach(params, self.tensors, self._version_of, fetched.weights)
        fetched.weights.clear()
        ready = now()
        request = Request(job.job_type, leaves, params.batch_size, params.step)
        request = request._replace(inner=self.run.inner, sampling=params.sampling, top=params.top)
        outcome, rows, total = self._tree.compute(model.engine, request, params.node, on_pass)
        place = params.weights.area, job.gradient_id
        gradient = self._on_host(total, *place) if isinstance(total, RoundedGradient) else None
        fetch, compute = fetched.seconds + ready - began, now() - ready
        result = Result(
            outcome=outcome,
            weights_hash=params.weights_hash,
            bytes_down=fetched.bytes + moved,
            seconds=Seconds(fetch=round(fetch, 4), compute=round(compute, 4)),
        )
        send_output = partial(self.tensors.put, *place, pack([Leaf(rows)])) if rows else None
        return UnsentResult(result, gradient, send_output)

    def _model_for(self, job: Job) -> LoadedModel:
        return self._models[-1 if KINDS[job.job_type].weights == "teacher" else 0]

    def _on_host(self, total: RoundedGradient, area: str, name: str) -> CodedVector:
        """Make the gradient's only copy. In the mapped store the coordinator adds it from there."""
        coded = CodedVector.reserve(self.tensors, area, name, len(total.vector), total.codec)
        try:
            return coded.encode(total.vector)
        except Exception:
            coded.buffer.release()
            raise

    def _leaves(self, job: Job, fetched: JobInputs) -> list[Leaf]:
        """Return the leaves of the job's request. Its other jobs need no second download."""
        if (batch := job.params.batch) is None:
            raise BadResultError(f"{job.id} brings no rows")
        if (last := self._last_batch) is None or last[0] != batch:
            self.tensors.get(batch, packed := np.empty(batch.length, np.uint8), self._progress)
            last = self._last_batch = batch, unpack(packed)
            fetched.bytes += batch.length
        return last[1]
