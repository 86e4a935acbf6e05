"""A pool's documents as typed records: its leader, its agents, and one term's jobs."""

import logging
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import TypeVar

from pydantic import ValidationError

from cloud_agents.errors import ConflictError, MissingError, ProtocolError
from cloud_agents.jobs import (
    DIED,
    LEADER_ID,
    PROTOCOL,
    RUN_ID,
    Document,
    Heartbeat,
    Job,
    Leader,
    Params,
    Result,
    Run,
)
from cloud_agents.pool.documents import BEGINNING, Json, Rules, Where
from cloud_agents.pool.pool import Pool
from cloud_agents.pool.retry import RetryPolicy

D = TypeVar("D", bound=Document)
VERSION_PREFIX = "version-"
PRESENT: Where = {"state": ["idle", "loading", "ready", "unfit"]}
ANY_AGENT: Where = {"state": [*PRESENT["state"], "left"]}

log = logging.getLogger(__name__)


def version_id(version: int) -> str:
    return f"{VERSION_PREFIX}{version:09}"


def version_job(params: Params) -> Job:
    """Return the `model_update` job that announces a version to all agents."""
    key = version_id(params.version)
    return Job(id=key, key=key, job_type="model_update", status="completed", params=params)


def other_protocol(theirs: object) -> ProtocolError:
    return ProtocolError(
        f"the pool speaks protocol {theirs} and this installation speaks "
        f"protocol {PROTOCOL}. Install the same version of cloud-agents on both."
    )


class PoolClient:
    """A client follows whoever leads the pool, unless it is given a `term` to stay with."""

    def __init__(self, pool: Pool, retry: RetryPolicy, term: Leader | None = None) -> None:
        self.pool = pool
        self._documents, self._term = pool.documents, term
        self._clock, self._retry = retry.clock, retry.call

    def impatient(self) -> "PoolClient":
        """Return a client of the same term that does not wait out an outage."""
        return PoolClient(self.pool, RetryPolicy(self._clock, seconds=0), self._term)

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

    def mark_left(self, agent: str) -> bool:
        """Speak for an agent that is gone, so that its job need not wait for the lease to lapse."""
        heartbeat = self.read(Heartbeat, self.pool.name, agent)
        return bool(
            heartbeat and self.swap(self.pool.name, heartbeat.but(state="left", reason=DIED))
        )

    def knock(self) -> None:
        """Have the idle agents of a standing pool write their heartbeats, which are rare."""
        if self.pool.connection.is_standing:
            knock = {"_id": f"{self.pool.login}.knock", "knock": "now", "at": self._clock.date()}
            with suppress(MissingError):
                self.overwrite(self.pool.name, Document.model_validate(knock))

    def await_a_call(self, since: str, timeout: float) -> str:
        """Wait for a knock or a change of the leader, and return the place in the feed."""
        calls: list[Where] = [{"_id": [LEADER_ID]}, {"knock": ["now"]}]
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
        if run := self.read(Run, self.database, RUN_ID):
            return run
        raise MissingError(f"{self.database} does not describe its run")

    def get_version(self, version: int) -> Params:
        if job := self.get_job(version_id(version)):
            return job.params
        raise MissingError(f"{self.database} has no version {version}")

    # Jobs

    def create_job(self, *jobs: Job) -> None:
        """Write one job, or several in one round trip. Writing a job again changes nothing."""
        date = self._clock.date()
        self.add(self.database, [job.but(created_at=date) for job in jobs])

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
        finished = job.but(status=status, result=result, finished_at=self._clock.date())
        return self.swap(self.database, finished)

    def cancel_job(self, job_id: str) -> None:
        # A job moves on at most twice, so this ends.
        while (job := self.get_job(job_id)) and job.status in ("pending", "running"):
            if self.swap(
                self.database, job.but(status="cancelled", finished_at=self._clock.date())
            ):
                return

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
        return self.write_newest(database, document.rev, lambda: document)

    def write_newest(self, database: str, rev: str | None, newest: Callable[[], D]) -> D:
        """Write a document that several threads keep current, over any revision.

        It is made anew for each try, so that a slow write never undoes a later one.
        """
        while not (written := self.swap(database, document := newest().but(rev=rev))):
            stored = self.read(Document, database, document.id)
            rev = stored.rev if stored else None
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
