"""The queue of coordinators that wait for a pool, which serves them as they came."""

import logging
import math
from contextlib import suppress

from cloud_agents.couchdb_client import CouchDBClient
from cloud_agents.errors import StoreError
from cloud_agents.jobs import Leader
from cloud_agents.pool.documents import BEGINNING, Where
from cloud_agents.pool.liveness import Liveness
from cloud_agents.pool.progress import QUEUED_PREFIX, QueueEntry
from cloud_agents.system.clock import Clock

ANY_ENTRY: Where = {"queued": ["waiting", "done"]}
BEAT_SECONDS = 1.0
SILENT_SECONDS = 3 * BEAT_SECONDS

log = logging.getLogger(__name__)


def place_of(entry: QueueEntry) -> tuple[int, str]:
    return entry.ticket, entry.id


class PlaceInQueue:
    """Holds one coordinator's place, and tells the user and `status` for whom it waits."""

    def __init__(self, client: CouchDBClient, clock: Clock, claim: Leader) -> None:
        who = claim.model_dump(include={"run_id", "run_name", "machine"})
        self._client, self._clock = client, clock
        self._entry = QueueEntry(id=QUEUED_PREFIX + claim.run_id, **who)
        self._patience = max(claim.lease_seconds, SILENT_SECONDS)
        self._others: dict[str, QueueEntry] = {}
        self._liveness, self._since = Liveness(), BEGINNING
        self._said, self._written = "", -math.inf

    def has_turn(self, leader: Leader | None, *, is_free: bool) -> bool:
        """Say whether to take the pool now, and else keep our place. The leader's run has none."""
        others, entry = self._waiting(), self._entry
        if not entry.ticket:
            entry = entry.replace(ticket=1 + max((each.ticket for each in others), default=0))
        is_own = leader is not None and leader.run_id == entry.run_id
        first = min([entry, *others], key=place_of)
        if leader and not is_free:
            role = "Standing by" if is_own else "Waiting for the pool"
            self._wait(entry, f"{role}: {leader.run_name} leads it from {leader.machine}.")
        elif is_own or first is entry:
            return True
        else:
            self._wait(entry, f"Waiting for the pool: {first.run_name} is ahead in its queue.")
        return False

    def close(self) -> None:
        if self._entry.rev:
            client = self._client.without_retries()
            with suppress(StoreError):
                client.swap(client.pool.name, self._entry.replace(queued="done"))

    def _waiting(self) -> list[QueueEntry]:
        """Return the other runs that wait. Any that has gone silent is struck off."""
        client, pool = self._client, self._client.pool.name
        found, self._since = client.all_changes(QueueEntry, pool, self._since, ANY_ENTRY)
        found = [each for each in found if each.id.startswith(QUEUED_PREFIX)]  # No agent's does.
        self._others |= {each.id: each for each in found if each.id != self._entry.id}
        self._liveness.look(found, self._clock.now(), self._patience)
        for id, each in list(self._others.items()):
            if each.queued == "done":
                del self._others[id]
            elif self._liveness.silence(id) > self._patience:
                client.swap(pool, self._others.pop(id).replace(queued="done"))
        return list(self._others.values())

    def _wait(self, entry: QueueEntry, reason: str) -> None:
        if reason != self._said:
            self._said = reason
            log.info("%s", reason)
        if self._clock.now() - self._written >= BEAT_SECONDS:
            self._written = self._clock.now()
            entry = entry.replace(updated_at=self._clock.date())
            self._entry = self._client.overwrite(self._client.pool.name, entry)
