"""The leader's lease on a pool: waiting for it, keeping it, and giving it back."""

from collections.abc import Callable
from contextlib import closing, suppress
from functools import partial

from cloud_agents.couchdb_client import CouchDBClient
from cloud_agents.errors import DeposedError, StoreError
from cloud_agents.jobs import BEATS_PER_LEASE, Leader
from cloud_agents.leadership.queue import PlaceInQueue
from cloud_agents.pool.liveness import Liveness
from cloud_agents.pool.pool import Pool
from cloud_agents.pool.retry import RetryPolicy
from cloud_agents.system.clock import Clock, Halt


class Lease:
    """A lease is one process's hold on the pool, over term after term until it is released.

    So a run that starts a new term, or a sweep that starts its next run, keeps its turn.
    """

    def __init__(self, pool: Pool, clock: Clock) -> None:
        self.pool, self.clock, self._holder = pool, clock, clock.nonce()
        self._renewing = Halt()

    def acquire(
        self, claim: Leader, halt: Halt, last_term: Callable[[], int], *, alone: bool
    ) -> Leader:
        """Wait for our turn, and begin a term. `alone` means that a lock rules out any other.

        `last_term` is asked just before that, and may raise to give up the turn.
        """
        self._renewing.request(DeposedError("the term is over"))
        client, liveness = CouchDBClient(self.pool, RetryPolicy(self.clock, halt)), Liveness()
        client.create_database(client.pool.name, "pool")
        with closing(PlaceInQueue(client, self.clock, claim)) as place:
            while True:
                halt.check()
                holder = client.get_leader()
                lease = (holder or claim).lease_seconds
                liveness.look([holder] if holder else [], self.clock.now(), lease)
                is_free = not holder or holder.released or liveness.silence(holder.id) > lease
                is_ours = holder and holder.holder == self._holder and not holder.released
                if not (alone or is_ours or place.has_turn(holder, is_free=is_free)):
                    self.clock.sleep(min(0.5, lease / BEATS_PER_LEASE))
                    continue
                term = max(holder.term if holder else 0, last_term()) + 1
                claim = claim.replace(holder=self._holder, term=term, rev=holder and holder.rev)
                if won := client.swap(client.pool.name, claim):
                    return won

    def open(self, leader: Leader, database: str, halt: Halt) -> None:
        """Call the agents to the term's database, and renew the lease from now on.

        Its loss goes to `halt`. A halt does not end it, since the run has yet to save.
        """
        self._renewing = renewing = Halt()

        def renewed(leader: Leader, until: Halt) -> Leader:
            client = CouchDBClient(self.pool, RetryPolicy(self.clock, until))
            renewal = leader.replace(beat=leader.beat + 1, updated_at=self.clock.date())
            if written := client.swap(client.pool.name, renewal):
                return written
            raise DeposedError("another coordinator has taken the pool")

        def keep(leader: Leader) -> None:
            while True:
                self.clock.sleep(leader.lease_seconds / BEATS_PER_LEASE)
                renewing.check()
                leader = renewed(leader, renewing)

        leader = renewed(leader.replace(database=database), halt)
        self.clock.spawn("lease", halt.guard(partial(keep, leader)))

    def release(self) -> bool:
        """Say whether it was still ours. A database that is away will see the lease lapse."""
        self._renewing.request(DeposedError("the term is over"))
        client = CouchDBClient(self.pool, RetryPolicy(self.clock, seconds=0))
        with suppress(StoreError):
            while (found := client.get_leader()) and found.holder == self._holder:
                if found.released or client.swap(client.pool.name, found.replace(released=True)):
                    return True
        return False
