"""An agent's heartbeat, and its watch on the pool's leader."""

import re
from contextlib import suppress
from typing import Any

from cloud_agents.couchdb_client import CouchDBClient
from cloud_agents.errors import MissingError
from cloud_agents.jobs import BEATS_PER_LEASE, LEADER_ID, Document, Heartbeat, Leader
from cloud_agents.store.documents import BEGINNING

IDLE_BEAT_SECONDS = 3.0


def agent_id(login: str, name: str, nonce: str) -> str:
    """New for each process, so that a restarted agent never takes an old claim for its own."""
    slugs = (re.sub(r"[^a-z0-9_-]+", "-", part.lower()).lstrip("-_")[:32] for part in (login, name))
    return ".".join([*(slug or "agent" for slug in slugs), nonce])


class Presence:
    """`beat` has a thread of its own, so a job may take far longer than the lease."""

    def __init__(self, client: CouchDBClient, heartbeat: Heartbeat) -> None:
        self.heartbeat = heartbeat
        self.leader: Leader | None = None
        self.news = client.clock.inbox()
        self._client = client
        self._rev: str | None = None
        self._beats = 0
        self._progress = 0

    def advance(self) -> None:
        self._progress += 1

    def announce(self, **changes: Any) -> None:
        self.heartbeat = self.heartbeat.but(**changes)
        self._write(self._client)

    def leave(self) -> None:
        """Say so in one try, since an agent that is told to stop cannot wait for the database."""
        self.heartbeat = self.heartbeat.but(state="left")
        self._write(self._client.impatient())

    def beat(self) -> None:
        client, since = self._client, BEGINNING
        while not client.patience.halt.reason:
            try:
                self._look()
                self._write(client)
                due = client.clock.now() + self._interval()
                while (left := due - client.clock.now()) > 0:
                    where = {"_id": [LEADER_ID]}
                    changed, since = client.changes(Document, client.pool.name, since, left, where)
                    if changed:
                        self._look()
            except MissingError:  # No coordinator has made the pool yet, or it was lost.
                self.leader, since = None, BEGINNING
                client.clock.sleep(1)

    def _interval(self) -> float:
        lease = self.leader.lease_seconds if self.leader else float("inf")
        return min(IDLE_BEAT_SECONDS, lease / BEATS_PER_LEASE)

    def _look(self) -> None:
        found, before = self._client.get_leader(), self.leader
        self.leader = found if found and found.database and not found.released else None
        if self.leader and not (before and before.database == self.leader.database):
            self.news.put(None)

    def _write(self, client: CouchDBClient) -> None:
        """Two threads write. Each try takes the newest state, so neither undoes the other."""
        with suppress(MissingError):
            while True:
                self._beats += 1
                now = {"beat": self._beats, "progress": self._progress, "rev": self._rev}
                heartbeat = self.heartbeat.but(**now, updated_at=client.clock.date())
                if written := client.swap(client.pool.name, heartbeat):
                    self._rev = written.rev
                    return
                stored = client.read(Document, client.pool.name, heartbeat.id)
                self._rev = stored.rev if stored else None
