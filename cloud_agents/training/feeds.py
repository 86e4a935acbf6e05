"""Two threads that turn the database's changes into one stream of events."""

import queue
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from cloud_agents.couchdb_client import ANY_AGENT, CouchDBClient
from cloud_agents.jobs import Heartbeat, Job
from cloud_agents.pool.documents import BEGINNING, Where
from cloud_agents.scheduler.roster import LOOKS_PER_LEASE

ANSWERS: Where = {
    "status": ["running", "completed", "failed"],
    "job_type": ["gradient_computation", "evaluation"],
}
JOB_WAIT_SECONDS = 5.0


class Look(NamedTuple):
    """The heartbeats that changed. An empty look shows that we watched and heard nothing."""

    at: float
    heartbeats: list[Heartbeat]


class Answer(NamedTuple):
    at: float
    job: Job


class Feeds:
    def __init__(self, client: CouchDBClient) -> None:
        self._client = client
        self._halt = client.patience.halt
        self._inbox = client.clock.inbox()
        client.clock.spawn("agents", self._halt.guard(self._watch_agents))
        client.clock.spawn("jobs", self._halt.guard(self._watch_jobs))

    def events(self, timeout: float) -> Iterator[Look | Answer]:
        """All that has come, after waiting up to `timeout` for the first."""
        with suppress(queue.Empty):
            yield self._inbox.get(timeout=timeout)
            while True:
                yield self._inbox.get(timeout=0)

    def _watch_agents(self) -> None:
        client, since = self._client, BEGINNING
        wait = client.term.lease_seconds / LOOKS_PER_LEASE
        while not self._halt.reason:
            heartbeats, since = client.changes(Heartbeat, client.pool.name, since, wait, ANY_AGENT)
            self._inbox.put(Look(client.clock.now(), heartbeats))

    def _watch_jobs(self) -> None:
        client, since = self._client, BEGINNING
        while not self._halt.reason:
            jobs, since = client.changes(Job, client.database, since, JOB_WAIT_SECONDS, ANSWERS)
            for job in jobs:
                self._inbox.put(Answer(client.clock.now(), job))
