"""An agent's heartbeat, and its watch on the pool's leader."""

import queue
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from cloud_agents.agent.options import AgentOptions
from cloud_agents.couchdb_client import CouchDBClient, other_protocol
from cloud_agents.errors import DeposedError, ForbiddenError, MissingError, StoreError
from cloud_agents.jobs import (
    BEATS_PER_LEASE,
    MAX_TEXT,
    PROTOCOL,
    Download,
    Heartbeat,
    Leader,
    as_name,
)
from cloud_agents.pool.documents import BEGINNING
from cloud_agents.pool.liveness import Liveness
from cloud_agents.system.clock import Clock, Halt
from cloud_agents.transport.tensors import OnProgress

IDLE_BEAT_SECONDS = 3.0
REST_SECONDS = 25.0
DEAD_AFTER_LEASES = 8
MAX_REFUSALS = 15


def agent_id(login: str, name: str, nonce: str) -> str:
    """Return an id for this process alone, so that a restart takes no old claim for its own."""
    return f"{as_name(login)}.{as_name(name)[:32]}.{nonce}"


def first_heartbeat(id: str, options: AgentOptions, device: str = "") -> Heartbeat:
    return Heartbeat(
        id=id,
        name=options.name[:MAX_TEXT],
        machine=options.machine[:MAX_TEXT],
        device=device,
        is_group=options.group.is_group,
        launcher=options.launcher,
    )


class ProgressCounter:
    """Counts finished micro-batches and moved chunks, which show that the agent does not hang."""

    def __init__(self) -> None:
        self.count = 0
        self._downloads: dict[object, Download] = {}

    @property
    def download(self) -> Download | None:
        return next(iter(list(self._downloads.values())), None)

    def advance(self) -> None:
        self.count += 1

    @contextmanager
    def downloading(self, what: str, size: int = 0, chunks: int = 1) -> Iterator[OnProgress]:
        """Yield what to call after each chunk. A size of 0 is one that is not known."""
        key, done = object(), 0

        def progress() -> None:
            nonlocal done
            done += 1
            self.advance()
            self._downloads[key] = Download(
                what=what, size=size, done=min(size, size * done // chunks)
            )

        self._downloads[key] = Download(what=what, size=size)
        try:
            yield progress
        finally:
            del self._downloads[key]


class Heartbeater:
    """Writes the heartbeat from a thread of its own, so a job may take longer than the lease."""

    def __init__(
        self,
        client: CouchDBClient,
        clock: Clock,
        halt: Halt,
        heartbeat: Heartbeat,
        vitals: Callable[[], dict[str, Any]],
    ) -> None:
        self._live_fields, self._lock = vitals, threading.Lock()
        self.heartbeat = heartbeat
        self.leader: Leader | None = None
        self._new_lease = clock.inbox()
        self._client, self._clock, self._halt = client, clock, halt
        self._liveness = Liveness()
        self._rev: str | None = None
        self._dead_leader: str | None = None
        self.is_resting, self._since = False, BEGINNING
        self._beats = self._looks = self._newest_look = self._refusals = 0

    def note(self, **changes: Any) -> None:
        """Change what the next beat tells. An agent that has left stays so."""
        with self._lock:
            if self.heartbeat.state != "left":
                self.heartbeat = self.heartbeat.replace(**changes)

    def announce(self, **changes: Any) -> None:
        self.note(**changes)
        self._write(self._client)

    def last_beat(self, **changes: Any) -> None:
        """Tell it in one try, since an agent that is told to stop cannot wait for the database."""
        self.note(**changes)
        self._write(self._client.without_retries())

    def beat(self) -> None:
        while not self._halt.reason:
            self.look()
            self._write(self._client)
            if self.leader is None and self._rest():
                continue
            lease = self.leader.lease_seconds if self.leader else float("inf")
            with suppress(queue.Empty):
                self._new_lease.get(timeout=min(IDLE_BEAT_SECONDS, lease / BEATS_PER_LEASE))

    def look(self) -> Leader | None:
        """Read who leads. A changes feed would wake every agent at every other's heartbeat."""
        self._looks = number = self._looks + 1
        try:
            found, self._refusals = self._client.get_leader(), 0
        except MissingError:  # No coordinator has made the pool yet, or it was lost.
            found = None
        except ForbiddenError:  # A pool that is being made admits its agents a moment later.
            found, self._refusals = None, self._refusals + 1
            if self._refusals > MAX_REFUSALS:
                raise
        if found and found.protocol != PROTOCOL:
            self._refuse_if_alive(found)
            found = None
        if found and self._is_dead(found):
            found = None
        if number > self._newest_look:  # The other thread may have overtaken us.
            before, self._newest_look = self.leader, number
            self.leader = found if found and found.database and not found.released else None
            if (before and before.database) != (self.leader and self.leader.database):
                self._new_lease.put(None)
        return self.leader

    def require_term(self, database: str) -> None:
        self._halt.check()
        if self.leader is None or self.leader.database != database:
            raise DeposedError("the term is over")

    def _rest(self) -> bool:
        """Wait in one long request, so that an idle pool has next to nothing to answer."""
        self.is_resting = True
        try:
            self._since = self._client.wait_for_ping(self._since, REST_SECONDS)
        except StoreError:  # The pool is being made, or was made anew.
            self._since = BEGINNING
            return False
        finally:
            self.is_resting = False
        return True

    def _is_dead(self, leader: Leader) -> bool:
        """Say whether its coordinator was killed long ago, so that the agent is in truth idle."""
        self._liveness.look([leader], self._clock.now(), leader.lease_seconds)
        if self._liveness.silence(leader.id) > DEAD_AFTER_LEASES * leader.lease_seconds:
            self._dead_leader = leader.rev
        return leader.rev == self._dead_leader

    def _refuse_if_alive(self, leader: Leader) -> None:
        """Refuse an earlier release's coordinator, but not the document that a dead one left."""
        self._liveness.look([leader], self._clock.now(), leader.lease_seconds)
        if self._liveness.has_written(leader.id) and not leader.released:
            raise other_protocol(leader.protocol)

    def _write(self, client: CouchDBClient) -> None:
        with suppress(ForbiddenError, MissingError):  # `look` judges these.
            self._rev = client.write_newest(client.pool.name, self._rev, self._next_beat).rev

    def _next_beat(self) -> Heartbeat:
        self._beats += 1
        return self.heartbeat.replace(
            beat=self._beats, **self._live_fields(), updated_at=self._clock.date()
        )
