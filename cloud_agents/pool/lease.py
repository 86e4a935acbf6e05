"""The leader's lease on a pool: waiting for it, keeping it, and giving it back."""

import logging
import math
from collections.abc import Callable
from contextlib import closing, suppress
from typing import Self

from cloud_agents.couchdb_client import CouchDBClient
from cloud_agents.errors import DeposedError, StoreError
from cloud_agents.jobs import BEATS_PER_LEASE, Leader
from cloud_agents.pool.progress import QUEUED_BEAT_SECONDS, QUEUED_PREFIX, Queued

log = logging.getLogger(__name__)


class Lease:
    def __init__(self, client: CouchDBClient, leader: Leader) -> None:
        self.leader = leader
        self._client = client

    @classmethod
    def acquire(
        cls, client: CouchDBClient, claim: Leader, last_term: Callable[[], int], *, alone: bool
    ) -> Self:
        """Wait until the pool is free. `alone` means that a lock rules out any other leader."""
        client.patience.retry(client.pool.documents.create_database, client.pool.name, "pool")
        with closing(_Queue(client, claim)) as queue:
            return cls(client, cls._await_turn(client, claim, last_term, alone, queue))

    @staticmethod
    def _await_turn(
        client: CouchDBClient,
        claim: Leader,
        last_term: Callable[[], int],
        alone: bool,
        queue: "_Queue",
    ) -> Leader:
        clock, pool, seen = client.clock, client.pool, None
        changed = looked = clock.now()
        while True:
            client.patience.halt.check()
            holder, now = client.get_leader(), clock.now()
            lease = (holder or claim).lease_seconds
            # After a gap in our own watch, the holder's silence proves nothing.
            if holder != seen or now - looked > lease / 2:
                seen, changed = holder, now
            looked = now
            if alone or holder is None or holder.released or now - changed > lease:
                term = max(holder.term if holder else 0, last_term()) + 1
                if won := client.swap(pool.name, claim.but(term=term, rev=holder and holder.rev)):
                    return won
                continue
            queue.behind(holder)
            clock.sleep(min(0.5, lease / BEATS_PER_LEASE))

    def open(self, database: str) -> None:
        """Call the agents to the term's database, and keep the lease from now on."""
        self.leader = self.leader.but(database=database)
        self._renew()
        self._client.clock.spawn("lease", self._client.patience.halt.guard(self._keep))

    def release(self) -> bool:
        """Whether it was still ours. A database that is away will see the lease lapse."""
        client = self._client.impatient()
        with suppress(StoreError):
            while (found := client.get_leader()) and found.holder == self.leader.holder:
                if found.released or client.swap(client.pool.name, found.but(released=True)):
                    return True
        return False

    def _keep(self) -> None:
        while True:
            self._client.clock.sleep(self.leader.lease_seconds / BEATS_PER_LEASE)
            self._client.patience.halt.check()
            self._renew()

    def _renew(self) -> None:
        renewal = self.leader.but(beat=self.leader.beat + 1, updated_at=self._client.clock.date())
        if not (renewed := self._client.swap(self._client.pool.name, renewal)):
            raise DeposedError("another coordinator has taken the pool")
        self.leader = renewed


class _Queue:
    """Tells the user, and `status` on any machine, for whom this coordinator waits."""

    def __init__(self, client: CouchDBClient, claim: Leader) -> None:
        who = claim.model_dump(include={"run_id", "run_name", "machine"})
        self._client, self._entry = client, Queued(id=QUEUED_PREFIX + claim.run_id, **who)
        self._ahead: str | None = None
        self._written = -math.inf

    def behind(self, leader: Leader) -> None:
        client, entry = self._client, self._entry
        if self._ahead != leader.holder:
            self._ahead = leader.holder
            role = "Standing by" if leader.run_id == entry.run_id else "Waiting for the pool"
            log.info("%s: %s leads it from %s.", role, leader.run_name, leader.machine)
        if client.clock.now() - self._written >= QUEUED_BEAT_SECONDS:
            self._written = client.clock.now()
            entry = entry.but(updated_at=client.clock.date())
            self._entry = client.overwrite(client.pool.name, entry)

    def close(self) -> None:
        if self._entry.rev:
            client = self._client.impatient()
            with suppress(StoreError):
                client.swap(client.pool.name, self._entry.but(queued="done"))
