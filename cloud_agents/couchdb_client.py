"""A run's documents: its leader, agents, jobs, model states and gradients."""

import logging
from collections.abc import Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, NamedTuple, TypeVar

from pydantic import ValidationError

from cloud_agents.config import Settings, load_settings
from cloud_agents.config.loader import Source
from cloud_agents.errors import ConflictError, MissingError, ProtocolError
from cloud_agents.jobs import (
    BEATS_PER_LEASE,
    DIED,
    LEADER_ID,
    PROTOCOL,
    RUN_ID,
    Document,
    Heartbeat,
    Job,
    Leader,
    Manifest,
    Params,
    Result,
    Run,
)
from cloud_agents.pool.connection import Connection
from cloud_agents.pool.documents import BEGINNING, Json, Where
from cloud_agents.pool.pool import Pool
from cloud_agents.pool.retry import RetryPolicy
from cloud_agents.transport.tensors import Tensors

if TYPE_CHECKING:
    from torch import Tensor

    from cloud_agents.tensor_ops import Flat

D = TypeVar("D", bound=Document)
VERSION_PREFIX = "version-"
PRESENT: Where = {"state": ["idle", "loading", "ready", "unfit"]}
ANY_AGENT: Where = {"state": [*PRESENT["state"], "left"]}
log = logging.getLogger(__name__)


class ModelState(NamedTuple):
    version: int
    weights: dict[str, "Tensor"]


class CouchDBClient:
    """`CouchDBClient()` finds its pool as the commands do, and follows whoever leads it.

    A client that is given a `term` stays with that term's databases.
    """

    def __init__(
        self,
        pool: Pool | Source = None,
        *,
        term: Leader | None = None,
        patience: RetryPolicy | None = None,
    ) -> None:
        if not isinstance(pool, Pool):
            pool = Pool.open(Connection.find(load_settings(pool)))
        self.pool = pool
        self.patience = patience or RetryPolicy(seconds=5)
        self.clock = self.patience.clock
        self._term = term
        self._documents = pool.documents
        self._retry = self.patience.retry
        self._held: list[Job] = []

    def impatient(self) -> "CouchDBClient":
        """The same client, but one that does not wait out an outage."""
        return CouchDBClient(
            self.pool, term=self._term, patience=RetryPolicy(self.clock, seconds=0)
        )

    # The pool

    def get_leader(self) -> Leader | None:
        found = self._retry(self._documents.get, self.pool.name, LEADER_ID)
        if found and found.get("protocol") != PROTOCOL:
            raise ProtocolError(
                f"the pool speaks protocol {found.get('protocol')} and this installation speaks "
                f"protocol {PROTOCOL}. Install the same version of cloud-agents on both."
            )
        return Leader.model_validate(found) if found else None

    def get_agents(self) -> tuple[list[Heartbeat], str]:
        """All that have not said that they left, and the place in the feed where they end."""
        return self.all_changes(Heartbeat, self.pool.name, BEGINNING, PRESENT)

    def mark_left(self, agent: str) -> bool:
        """Speak for an agent that is gone, so that its job need not wait for the lease to lapse."""
        heartbeat = self.read(Heartbeat, self.pool.name, agent)
        return bool(
            heartbeat and self.swap(self.pool.name, heartbeat.but(state="left", reason=DIED))
        )

    def get_active_agents(self) -> list[Heartbeat]:
        """The agents that beat while we watch. Clocks differ, so a date would prove nothing."""
        agents, since = self.get_agents()
        known = {agent.id for agent in agents}
        leader = self.get_leader()
        lease = leader.lease_seconds if leader else Settings().lease_seconds
        deadline = self.clock.now() + 2 * lease / BEATS_PER_LEASE
        active: dict[str, Heartbeat] = {}
        while known - active.keys() and (left := deadline - self.clock.now()) > 0:
            beats, since = self.changes(Heartbeat, self.pool.name, since, left, PRESENT)
            active |= {beat.id: beat for beat in beats}
        return list(active.values())

    # The term

    @property
    def term(self) -> Leader:
        if term := self._term or self.get_leader():
            return term
        raise MissingError(f"no run has started in the pool {self.pool.name}")

    @property
    def database(self) -> str:
        term = self.term
        return self.pool.jobs_database(term.run_id, term.term)

    @property
    def tensors(self) -> Tensors:
        return Tensors(self.pool.chunks(self.term.tensor_store), self.patience)

    def get_run(self) -> Run:
        if run := self.read(Run, self.database, RUN_ID):
            return run
        raise MissingError(f"{self.database} does not describe its run")

    # Jobs

    def create_job(self, *jobs: Job) -> None:
        """Write one job, or several in one round trip. Writing a job again changes nothing."""
        date = self.clock.date()
        self.add(self.database, [job.but(created_at=date) for job in (*self._held, *jobs)])
        self._held.clear()

    def get_job(self, job_id: str) -> Job | None:
        return self.read(Job, self.database, job_id)

    def offer_job(self, job_id: str, agent: str | None) -> None:
        if (job := self.get_job(job_id)) and job.status == "pending":
            self.swap(self.database, job.but(offered_to=agent))

    def claim_job(self, job: Job) -> Job | None:
        """Write a job that `Job.taken_by` gave. None if it was cancelled, or another was first."""
        return self.swap(self.database, job)

    def finish_job(self, job: Job, result: Result) -> Job | None:
        status = "completed" if result.error is None else "failed"
        finished = job.but(status=status, result=result, finished_at=self.clock.date())
        return self.swap(self.database, finished)

    def cancel_job(self, job_id: str) -> None:
        # A job moves on at most twice, so this ends.
        while (job := self.get_job(job_id)) and job.status in ("pending", "running"):
            if self.swap(self.database, job.but(status="cancelled", finished_at=self.clock.date())):
                return

    # Tensors

    def store_model_state(
        self, version: int, weights: "Flat", area: str, *, with_next_jobs: bool = False
    ) -> Params:
        """Publish a version of the trained weights, as one `model_update` job for all agents."""
        params = Params(version=version, weights=self.store_weights(version, weights, area))
        self.announce_version(params)
        if not with_next_jobs:
            self.create_job()
        return params

    def store_weights(self, version: int, weights: "Flat", area: str) -> Manifest:
        return self.tensors.put(area, _version_id(version), weights.values.numpy())

    def announce_version(self, params: Params) -> None:
        """The document goes with the next `create_job`, which saves a round trip."""
        if self._held:
            self.create_job()
        key = _version_id(params.version)
        job = Job(id=key, key=key, job_type="model_update", status="completed", params=params)
        self._held.append(job)

    def get_version(self, version: int) -> Params:
        if job := self.get_job(_version_id(version)):
            return job.params
        raise MissingError(f"{self.database} has no version {version}")

    def get_latest_model_state(self) -> ModelState | None:
        """The newest published weights. They leave the store when their term ends."""
        from cloud_agents.transport.follower import Follower

        found = self._retry(self._documents.last, self.database, VERSION_PREFIX)
        if found is None:
            return None
        params, weights = Job.model_validate(found).params, self._buffer()
        Follower(weights).reach(params, self.tensors, self.get_version)
        return ModelState(params.version, weights.named)

    def get_gradients(self, source: Job | str, into: "Flat | None" = None) -> dict[str, "Tensor"]:
        """The summed gradients of a completed job, given the job or its `gradient_id`."""
        from cloud_agents.transport.vectors import receive

        job = self.get_job(source.rpartition(".")[2]) if isinstance(source, str) else source
        if job is None or job.result is None or job.result.gradient is None:
            raise MissingError(f"{job.id if job else source} has no gradients")
        into = self._buffer() if into is None else into
        receive(self.tensors, job.result.gradient, into)
        return into.named

    def _buffer(self) -> "Flat":
        # Only a caller that wants tensors waits for torch.
        from cloud_agents.tensor_ops import Flat

        return Flat(self.get_run().layout)

    # Documents of any kind

    def read(self, kind: type[D], database: str, id: str) -> D | None:
        found = self._retry(self._documents.get, database, id)
        return _parse(kind, found) if found else None

    def add(self, database: str, documents: Sequence[Document]) -> None:
        self._retry(self._documents.add, database, [each.as_json() for each in documents])

    def swap(self, database: str, document: D) -> D | None:
        """Write over the revision that the document carries. None if another wrote first."""
        body = document.as_json()
        with suppress(ConflictError):
            return document.but(rev=self._retry(self._documents.put, database, body))
        # The one who wrote first may be ourselves, in a try whose reply was lost.
        stored = self._retry(self._documents.get, database, document.id)
        if stored and stored == {**body, "_rev": stored["_rev"]}:
            return document.but(rev=stored["_rev"])
        return None

    def overwrite(self, database: str, document: D) -> D:
        """For a document that has one writer, who may have lost track of its revision."""
        while not (written := self.swap(database, document)):
            stored = self.read(Document, database, document.id)
            document = document.but(rev=stored and stored.rev)
        return written

    def all_changes(
        self, kind: type[D], database: str, since: str, where: Where
    ) -> tuple[list[D], str]:
        """Page after page, without waiting."""
        found: list[D] = []
        while (page := self.changes(kind, database, since, 0, where))[0]:
            found, since = found + page[0], page[1]
        return found, page[1]

    def changes(
        self, kind: type[D], database: str, since: str, timeout: float, *where: Where
    ) -> tuple[list[D], str]:
        found = self._retry(self._documents.changes, database, since, timeout, *where)
        parsed = (_parse(kind, document) for document in found.documents)
        return [document for document in parsed if document], found.since


def _version_id(version: int) -> str:
    return f"{VERSION_PREFIX}{version:09}"


def _parse(kind: type[D], document: Json) -> D | None:
    """A document that an agent spoiled is passed over. A job keeps what the coordinator wrote."""
    try:
        return kind.model_validate(document)
    except ValidationError as error:
        fault = f"a malformed document: {error.errors()[0]['loc']!s:.200}"
    if kind is Job:
        with suppress(ValidationError):
            blank = {"started_at": None, "finished_at": None, "result": {"error": fault}}
            return kind.model_validate({**document, **blank, "status": "failed"})
    log.debug("%r is %s", document.get("_id"), fault)
    return None
