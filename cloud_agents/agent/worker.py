"""The three stages of one job: fetch what it names, compute, and send the gradient."""

import logging
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from cloud_agents.agent.heartbeat import ProgressCounter
from cloud_agents.couchdb_client import CouchDBClient
from cloud_agents.engine.batch import Task, unpack
from cloud_agents.engine.engine import Engine
from cloud_agents.errors import BadResultError, CloudAgentsError, RankLostError
from cloud_agents.jobs import Job, Manifest, Params, Result, Run, Seconds
from cloud_agents.transport.codecs import CODECS
from cloud_agents.transport.follower import Follower, first_need
from cloud_agents.transport.tensors import OnProgress
from cloud_agents.transport.vectors import Code, Parcel, download, size_of, spans

# The most memory that is spent on moving one job's tensors while another computes.
OVERLAP_BYTES = 256 * 2**20
MAX_RESTARTS = 4

log = logging.getLogger(__name__)


@dataclass
class Prefetched:
    """What was downloaded ahead of a job."""

    tokens: np.ndarray | None = None
    weights: dict[str, Code] = field(default_factory=dict)
    seconds: float = 0.0
    round_trip: float = 0.0


class Worker:
    """Each stage has a thread of its own, and takes the jobs in the same order."""

    def __init__(self, build: Callable[[], Engine], counter: ProgressCounter) -> None:
        self._build, self.counter, self._progress = build, counter, counter.advance
        self._expected: Params | None = None
        self._start_engine()

    def _start_engine(self) -> None:
        self.engine = self._build()
        self._follower = Follower(self.engine.weights, self._downloading)
        self._parcel: Parcel | None = None

    def fetch(self, job: Job, client: CouchDBClient) -> Prefetched:
        """Whatever fails here fails again in `compute`, which reports it."""
        supplies, clock, began = Prefetched(), client.clock, client.clock.now()
        needed, self._expected = first_need(self._expected, job.params), job.params

        def tokens() -> None:
            supplies.tokens = self._tokens(job, client)
            supplies.round_trip = clock.now() - began

        def weights(manifest: Manifest) -> None:
            with self._downloading(manifest) as progress:
                supplies.weights[manifest.hash] = download(client.tensors, manifest, progress)

        downloads: list[Callable[[], None]] = [tokens]
        if needed and size_of(needed) <= OVERLAP_BYTES:
            downloads.append(partial(weights, needed))
        with suppress(CloudAgentsError):
            clock.side_by_side(downloads)
        supplies.seconds = clock.now() - began
        return supplies

    def compute(
        self, job: Job, supplies: Prefetched, run: Run, client: CouchDBClient, on_pass: OnProgress
    ) -> Callable[[], Result]:
        """Returns the last stage, which may run while the next job computes."""
        for _ in range(MAX_RESTARTS):
            try:
                return self._compute(job, supplies, run, client, on_pass)
            except RankLostError as error:
                on_pass()  # The agent may have ended the group itself, as it left.
                log.warning("%s runs again: %s.", job.id, error)
                self._start_engine()
        return self._compute(job, supplies, run, client, on_pass)

    def _compute(
        self, job: Job, supplies: Prefetched, run: Run, client: CouchDBClient, on_pass: OnProgress
    ) -> Callable[[], Result]:
        params, train, now = job.params, job.job_type == "gradient_computation", client.clock.now
        began = now()
        tokens = self._tokens(job, client) if supplies.tokens is None else supplies.tokens
        moved = self._follower.reach(params, client.tensors, client.get_version, supplies.weights)
        supplies.weights.clear()
        if self._parcel:
            self._parcel.detach()
        ready = now()
        task = Task(unpack(tokens), params.batch_size, params.seed, train, params.step, run.inner)
        result = Result(
            outcome=self.engine.perform(task, on_pass),
            weights_hash=params.weights_hash,
            bytes_down=tokens.nbytes + moved,
            seconds=Seconds(
                fetch=round(supplies.seconds + ready - began, 4),
                compute=round(now() - ready, 4),
                round_trip=round(supplies.round_trip, 4),
            ),
        )
        if not train:
            return lambda: result
        self._parcel = parcel = Parcel(self.engine.gradients, CODECS[run.codec])
        if parcel.size <= OVERLAP_BYTES:
            if self.engine.profile.parallel:  # A rank that dies later then costs this job nothing.
                parcel.detach()
            return partial(self._send, job, result, parcel, client)
        sent = self._send(job, result, parcel, client)
        return lambda: sent

    def _send(self, job: Job, result: Result, parcel: Parcel, client: CouchDBClient) -> Result:
        began, area = client.clock.now(), job.params.weights.area
        gradient = parcel.send(client.tensors, area, job.gradient_id, self._progress)
        seconds = result.seconds.but(send=round(client.clock.now() - began, 4))
        return result.but(gradient_id=gradient.name, gradient=gradient, seconds=seconds)

    def _downloading(self, weights: Manifest) -> AbstractContextManager[OnProgress]:
        return self.counter.downloading("the weights", size_of(weights), len(spans(weights.length)))

    def _tokens(self, job: Job, client: CouchDBClient) -> np.ndarray:
        if job.params.batch is None:
            raise BadResultError(f"{job.id} brings no tokens")
        packed = np.empty(job.params.batch.length, np.int32)
        client.tensors.get(job.params.batch, packed, self._progress)
        return packed
