"""The leader's lease on a pool: waiting for it, keeping it, and giving it back."""

from collections.abc import Callable
from contextlib import closing, suppress

from cloud_agents.couchdb_client import CouchDBClient
from cloud_agents.errors import DeposedError, StoreError
from cloud_agents.jobs import BEATS_PER_LEASE, Leader
from cloud_agents.leadership.queue import PlaceInQueue
from cloud_agents.pool.liveness import Liveness
from cloud_agents.system.clock import Clock, Halt


class Lease:
    """A lease is one coordinator's hold on the pool. `leader` is its claim, and then its term."""

    def __init__(self, client: CouchDBClient, clock: Clock, halt: Halt, claim: Leader) -> None:
        self.leader = claim
        self._client, self._clock, self._halt = client, clock, halt

    def acquire(self, last_term: Callable[[], int], *, alone: bool) -> None:
        """Wait for the pool, and for our turn. `alone` means that a lock rules out any other."""
        client, claim, liveness = self._client, self.leader, Liveness()
        client.create_database(client.pool.name, "pool")
        with closing(PlaceInQueue(client, self._clock, claim)) as place:
            while True:
                self._halt.check()
                holder = client.get_leader()
                lease = (holder or claim).lease_seconds
                liveness.look([holder] if holder else [], self._clock.now(), lease)
                is_free = not holder or holder.released or liveness.silence(holder.id) > lease
                if not (alone or place.has_turn(holder, is_free=is_free)):
                    self._clock.sleep(min(0.5, lease / BEATS_PER_LEASE))
                    continue
                term = max(holder.term if holder else 0, last_term()) + 1
                claim = claim.replace(term=term, rev=holder and holder.rev)
                if won := client.swap(client.pool.name, claim):
                    self.leader = won
                    return

    def open(self, database: str) -> None:
        """Call the agents to the term's database, and keep the lease from now on."""
        self.leader = self.leader.replace(database=database)
        self._renew()
        self._clock.spawn("lease", self._halt.guard(self._keep))

    def release(self) -> bool:
        """Say whether it was still ours. A database that is away will see the lease lapse."""
        client = self._client.impatient()
        with suppress(StoreError):
            while (found := client.get_leader()) and found.holder == self.leader.holder:
                if found.released or client.swap(client.pool.name, found.replace(released=True)):
                    return True
        return False

    def _keep(self) -> None:
        while True:
            self._clock.sleep(self.leader.lease_seconds / BEATS_PER_LEASE)
            self._halt.check()
            self._renew()

    def _renew(self) -> None:
        renewal = self.leader.replace(beat=self.leader.beat + 1, updated_at=self._clock.date())
        if not (renewed := self._client.swap(self._client.pool.name, renewal)):
            raise DeposedError("another coordinator has taken the pool")
        self.leader = renewed
