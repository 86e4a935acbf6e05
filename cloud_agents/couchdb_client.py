"""A pool as typed records: its leader and agents, and one term's jobs, weights and gradients."""

import logging
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, NamedTuple, TypeVar, get_args

from pydantic import ValidationError

from cloud_agents.config import Settings, load_settings
from cloud_agents.config.loader import ConfigSource
from cloud_agents.errors import ConflictError, ForbiddenError, MissingError, ProtocolError
from cloud_agents.jobs import (
    BEATS_PER_LEASE,
    DIED,
    LEADER_ID,
    PROTOCOL,
    RUN_ID,
    AgentState,
    Document,
    Heartbeat,
    Job,
    Leader,
    Manifest,
    Params,
    Result,
    Run,
    Update,
    as_name,
)
from cloud_agents.pool.discovery import find_pool
from cloud_agents.pool.documents import BEGINNING, Json, Rules, Where
from cloud_agents.pool.liveness import Liveness
from cloud_agents.pool.pool import Pool
from cloud_agents.pool.retry import RetryPolicy
from cloud_agents.transport.chunks import Chunks
from cloud_agents.transport.stores import open_store
from cloud_agents.transport.tensors import Tensors

if TYPE_CHECKING:  # Only a caller that wants tensors waits for torch.
    from torch import Tensor

    from cloud_agents.tensor_ops import Flat

D = TypeVar("D", bound=Document)
VERSION_PREFIX = "version-"
READS_OF_A_MOVING_VERSION, PAUSE_SECONDS = 10, 0.1
ANY_AGENT: Where = {"state": get_args(AgentState)}
PRESENT: Where = {"state": [state for state in ANY_AGENT["state"] if state != "left"]}

log = logging.getLogger(__name__)


def version_id(version: int) -> str:
    return f"{VERSION_PREFIX}{version:09}"


class ModelState(NamedTuple):
    version: int
    weights: dict[str, "Tensor"]


def other_protocol(theirs: object) -> ProtocolError:
    return ProtocolError(
        f"the pool speaks protocol {theirs} and this installation speaks "
        f"protocol {PROTOCOL}. Install the same version of cloud-agents on both."
    )


class CouchDBClient:
    """`CouchDBClient()` finds its pool as the commands do, and follows whoever leads it.

    A client that is given a `term` stays with that term's databases, and with its `store`.
    """

    def __init__(
        self,
        pool: Pool | ConfigSource = None,
        retry: RetryPolicy | None = None,
        term: Leader | None = None,
        store: Chunks | None = None,
    ) -> None:
        self.pool = pool if isinstance(pool, Pool) else Pool.open(find_pool(load_settings(pool)))
        self._policy = retry or RetryPolicy(seconds=5)
        self._documents, self._term, self._store = self.pool.documents, term, store
        self._clock, self._retry = self._policy.clock, self._policy.call
        self._tensors = Tensors(store, self._policy) if store else None
        self._unwritten: dict[str, Job] = {}

    def without_retries(self) -> "CouchDBClient":
        """Return a client of the same term that does not wait out an outage."""
        return CouchDBClient(
            self.pool, RetryPolicy(self._clock, seconds=0), self._term, self._store
        )

    def create_database(self, name: str, rules: Rules) -> None:
        self._retry(self._documents.create_database, name, rules)

    def drop_database(self, name: str) -> None:
        self._retry(self._documents.drop_database, name)

    def databases(self, prefix: str) -> list[str]:
        return self._retry(self._documents.databases, prefix)

    # The pool

    def get_leader(self) -> Leader | None:
        """Return the leader. One of an earlier protocol may be only what an upgrade left behind."""
        found = self._retry(self._documents.get, self.pool.name, LEADER_ID)
        if found and found.get("protocol") not in range(1, PROTOCOL + 1):
            raise other_protocol(found.get("protocol"))
        return Leader.model_validate(found) if found else None

    def get_agents(self) -> tuple[list[Heartbeat], str]:
        """Return all that have not said that they left, and the place in the feed after them."""
        return self.all_changes(Heartbeat, self.pool.name, BEGINNING, PRESENT)

    def get_active_agents(self) -> list[Heartbeat]:
        """Return the agents that beat while we watch. Clocks differ, so a date proves nothing."""
        (beats, since), leader = self.get_agents(), self.get_leader()
        lease = leader.lease_seconds if leader else Settings().lease_seconds
        self.ping_agents()
        liveness, agents = Liveness(), dict[str, Heartbeat]()
        deadline = self._clock.now() + 2 * lease / BEATS_PER_LEASE
        while True:
            agents |= {beat.id: beat for beat in liveness.look(beats, self._clock.now(), lease)}
            active = [beat for beat in agents.values() if liveness.has_written(beat.id)]
            if len(active) == len(agents) or (left := deadline - self._clock.now()) <= 0:
                return [beat for beat in active if beat.state != "paused"]
            beats, since = self.changes(Heartbeat, self.pool.name, since, left, PRESENT)

    def mark_left(self, agent: str) -> bool:
        """Speak for an agent that is gone, so that its job need not wait for the lease to lapse."""
        heartbeat = self.read(Heartbeat, self.pool.name, agent)
        if heartbeat is None or heartbeat.state == "left":
            return False
        return bool(self.swap(self.pool.name, heartbeat.replace(state="left", reason=DIED)))

    def ping_agents(self) -> None:
        """Have the idle agents write their heartbeats, which are rare between runs."""
        ping = {"_id": f"{as_name(self.pool.login)}.ping", "ping": "now", "at": self._clock.date()}
        with suppress(MissingError, ForbiddenError):
            self.overwrite(self.pool.name, Document.model_validate(ping))

    def wait_for_ping(self, since: str, timeout: float) -> str:
        """Wait for a ping or a change of the leader, and return the place in the feed."""
        calls: list[Where] = [{"_id": [LEADER_ID]}, {"ping": ["now"]}]
        return self.changes(Document, self.pool.name, since, timeout, *calls)[1]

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

    def get_run(self) -> Run:
        if not (found := self._retry(self._documents.get, self.database, RUN_ID)):
            raise MissingError(f"{self.database} does not describe its run")
        try:
            return Run.model_validate(found)
        except ValidationError as error:
            first = error.errors()[0]
            what = f"{'.'.join(map(str, first['loc']))} {first['input']!r:.100}"
            raise ProtocolError(
                f"it does not know the run's {what}. Upgrade cloud-agents."
            ) from None

    def get_version(self, version: int) -> Params:
        if job := self.get_job(version_id(version)):
            return job.params
        raise MissingError(f"{self.database} has no version {version}")

    # Jobs

    def create_job(self, *jobs: Job) -> None:
        """Write jobs, and any versions that wait for them, in one round trip.

        Writing a job again changes nothing.
        """
        versions, date = list(self._unwritten.values()), self._clock.date()
        if documents := [job.replace(created_at=date) for job in (*versions, *jobs)]:
            self.add(self.database, documents)
        for version in versions:
            self._unwritten.pop(version.id, None)

    def get_job(self, job_id: str) -> Job | None:
        return self.read(Job, self.database, job_id)

    def claim_job(self, job: Job) -> Job | None:
        """Write a job that `Job.taken_by` gave. None if it was cancelled, or another was first."""
        return self.swap(self.database, job)

    def finish_job(self, job: Job, result: Result) -> Job | None:
        status = "completed" if result.error is None else "failed"
        finished = job.replace(status=status, result=result, finished_at=self._clock.date())
        return self.swap(self.database, finished)

    def cancel_job(self, job_id: str) -> None:
        # A job moves on at most twice, so this ends.
        while (job := self.get_job(job_id)) and job.status in ("pending", "running"):
            cancelled = job.replace(status="cancelled", finished_at=self._clock.date())
            if self.swap(self.database, cancelled):
                return

    # Weights and gradients

    @property
    def tensors(self) -> Tensors:
        return self._tensors or Tensors(self._retry(open_store, self.pool, self.term), self._policy)

    def store_model_state(
        self,
        version: int,
        weights: "Flat | Manifest",
        area: str,
        update: Update | None = None,
        *,
        with_next_jobs: bool = False,
    ) -> Params:
        """Publish a version of the trained weights, as one `model_update` job for all agents.

        With an `update`, the weights may be a state that is already stored, from which it leads.
        """
        from cloud_agents.transport.vectors import publish_weights

        key = version_id(version)
        if not isinstance(weights, Manifest):
            weights = publish_weights(self.tensors, area, key, weights)
        params = Params(version=version, weights=weights, update=update)
        self._unwritten[key] = Job(
            id=key, key=key, job_type="model_update", status="completed", params=params
        )
        if not with_next_jobs:
            self.create_job()
        return params

    def get_latest_model_state(self) -> ModelState | None:
        """Return the newest published weights. They leave the store when their term ends."""
        for _ in range(READS_OF_A_MOVING_VERSION - 1):
            with suppress(MissingError):  # A step may have replaced them while we read.
                return self._latest_model_state()
            self._clock.sleep(PAUSE_SECONDS)
        return self._latest_model_state()

    def get_gradients(self, source: Job | str, into: "Flat | None" = None) -> dict[str, "Tensor"]:
        """Return the summed gradients of a completed job, given the job or its `gradient_id`."""
        from cloud_agents.transport.vectors import CodedVector

        job = self.get_job(source.rpartition(".")[2]) if isinstance(source, str) else source
        if job is None or job.result is None or job.result.gradient is None:
            raise MissingError(f"{job.id if job else source} has no gradients")
        into = self._buffer() if into is None else into
        CodedVector.fetch(self.tensors, job.result.gradient, len(into)).decode_into(into)
        return into.named

    def _latest_model_state(self) -> ModelState | None:
        from cloud_agents.transport.follower import Follower

        found = self._retry(self._documents.last, self.database, VERSION_PREFIX)
        if found is None:
            return None
        params, weights = Job.model_validate(found).params, self._buffer()
        Follower(weights).reach(params, self.tensors, self.get_version)
        return ModelState(params.version, weights.named)

    def _buffer(self) -> "Flat":
        from cloud_agents.tensor_ops import Flat

        return Flat(self.get_run().layout)

    # Documents of any kind

    def read(self, kind: type[D], database: str, id: str) -> D | None:
        found = self._retry(self._documents.get, database, id)
        return parse(kind, found) if found else None

    def add(self, database: str, documents: Sequence[Document]) -> None:
        self._retry(self._documents.add, database, [each.as_json() for each in documents])

    def swap(self, database: str, document: D) -> D | None:
        """Write over the revision that the document carries. None if another wrote first."""
        body = document.as_json()
        with suppress(ConflictError):
            return document.replace(rev=self._retry(self._documents.put, database, body))
        # The one who wrote first may be ourselves, in a try whose reply was lost.
        stored = self._retry(self._documents.get, database, document.id)
        if stored and stored == {**body, "_rev": stored["_rev"]}:
            return document.replace(rev=stored["_rev"])
        return None

    def overwrite(self, database: str, document: D) -> D:
        """For a document that has one writer, who may have lost track of its revision."""
        return self.write_newest(database, document.rev, lambda: document)

    def write_newest(self, database: str, rev: str | None, newest: Callable[[], D]) -> D:
        """Write a document that several threads keep current, over any revision.

        It is made anew for each try, so that a slow write never undoes a later one.
        """
        while not (written := self.swap(database, document := newest().replace(rev=rev))):
            stored = self.read(Document, database, document.id)
            rev = stored.rev if stored else None
        return written

    def all_changes(
        self, kind: type[D], database: str, since: str, *where: Where
    ) -> tuple[list[D], str]:
        """Page after page, without waiting."""
        found: list[D] = []
        while (page := self.changes(kind, database, since, 0, *where))[0]:
            found, since = found + page[0], page[1]
        return found, page[1]

    def changes(
        self, kind: type[D], database: str, since: str, timeout: float, *where: Where
    ) -> tuple[list[D], str]:
        found = self._retry(self._documents.changes, database, since, timeout, *where)
        parsed = (parse(kind, document) for document in found.documents)
        return [document for document in parsed if document], found.since


def parse(kind: type[D], document: Json) -> D | None:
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
