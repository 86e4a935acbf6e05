"""The leader's lease on a pool: waiting for it, keeping it, and giving it back."""

import logging
import math
from collections.abc import Callable
from contextlib import closing, suppress

from cloud_agents.clock import Clock, Halt
from cloud_agents.errors import DeposedError, StoreError
from cloud_agents.jobs import BEATS_PER_LEASE, Leader
from cloud_agents.pool.client import PoolClient
from cloud_agents.pool.liveness import Liveness
from cloud_agents.pool.progress import QUEUED_BEAT_SECONDS, QUEUED_PREFIX, Queued

log = logging.getLogger(__name__)


class Lease:
    """A lease is one coordinator's hold on the pool. `leader` is its claim, and then its term."""

    def __init__(self, client: PoolClient, clock: Clock, halt: Halt, claim: Leader) -> None:
        self.leader = claim
        self._client, self._clock, self._halt = client, clock, halt

    def acquire(self, last_term: Callable[[], int], *, alone: bool) -> None:
        """Wait until the pool is free. `alone` means that a lock rules out any other leader."""
        client, claim, liveness = self._client, self.leader, Liveness()
        client.create_database(client.pool.name, "pool")
        with closing(_PlaceInQueue(client, self._clock, claim)) as place:
            while True:
                self._halt.check()
                holder = client.get_leader()
                lease = (holder or claim).lease_seconds
                liveness.look([holder] if holder else [], self._clock.now(), lease)
                if holder and not (alone or holder.released or liveness.silence(holder.id) > lease):
                    place.wait_behind(holder)
                    self._clock.sleep(min(0.5, lease / BEATS_PER_LEASE))
                    continue
                term = max(holder.term if holder else 0, last_term()) + 1
                claim = claim.but(term=term, rev=holder and holder.rev)
                if won := client.swap(client.pool.name, claim):
                    self.leader = won
                    return

    def open(self, database: str) -> None:
        """Call the agents to the term's database, and keep the lease from now on."""
        self.leader = self.leader.but(database=database)
        self._renew()
        self._clock.spawn("lease", self._halt.guard(self._keep))

    def release(self) -> bool:
        """Say whether it was still ours. A database that is away will see the lease lapse."""
        client = self._client.impatient()
        with suppress(StoreError):
            while (found := client.get_leader()) and found.holder == self.leader.holder:
                if found.released or client.swap(client.pool.name, found.but(released=True)):
                    return True
        return False

    def _keep(self) -> None:
        while True:
            self._clock.sleep(self.leader.lease_seconds / BEATS_PER_LEASE)
            self._halt.check()
            self._renew()

    def _renew(self) -> None:
        renewal = self.leader.but(beat=self.leader.beat + 1, updated_at=self._clock.date())
        if not (renewed := self._client.swap(self._client.pool.name, renewal)):
            raise DeposedError("another coordinator has taken the pool")
        self.leader = renewed


class _PlaceInQueue:
    """Tells the user, and `status` on any machine, for whom this coordinator waits."""

    def __init__(self, client: PoolClient, clock: Clock, claim: Leader) -> None:
        who = claim.model_dump(include={"run_id", "run_name", "machine"})
        self._client, self._clock = client, clock
        self._entry = Queued(id=QUEUED_PREFIX + claim.run_id, **who)
        self._ahead: str | None = None
        self._written = -math.inf

    def wait_behind(self, leader: Leader) -> None:
        client, entry = self._client, self._entry
        if self._ahead != leader.holder:
            self._ahead = leader.holder
            role = "Standing by" if leader.run_id == entry.run_id else "Waiting for the pool"
            log.info("%s: %s leads it from %s.", role, leader.run_name, leader.machine)
        if self._clock.now() - self._written >= QUEUED_BEAT_SECONDS:
            self._written = self._clock.now()
            entry = entry.but(updated_at=self._clock.date())
            self._entry = client.overwrite(client.pool.name, entry)

    def close(self) -> None:
        if self._entry.rev:
            client = self._client.impatient()
            with suppress(StoreError):
                client.swap(client.pool.name, self._entry.but(queued="done"))
