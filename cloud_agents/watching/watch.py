"""A pool's status as it changes, with what this machine knows of its own runs."""

import math
import time
from pathlib import Path

from cloud_agents.checkpoints.folder import SUMMARY
from cloud_agents.checkpoints.identity import read_identity
from cloud_agents.couchdb_client import CouchDBClient
from cloud_agents.errors import UnavailableError
from cloud_agents.launch.running import CommandRecord, running_here
from cloud_agents.pool.accounts import last_seen
from cloud_agents.pool.connection import Connection
from cloud_agents.pool.discovery import IS_DOWN, stopped_pool
from cloud_agents.pool.pool import Pool
from cloud_agents.reporting.causes import Cause
from cloud_agents.reporting.observer import Observer, Snapshot
from cloud_agents.reporting.status import Status, status_of, status_without_pool
from cloud_agents.system.clock import Clock

INVITED_SECONDS = 10  # So often it asks who is invited.
GAP_SECONDS = 30  # After a longer gap, a new heartbeat may be an old one.


class Watch:
    """A watch gives a pool's status again and again, and through its outages."""

    def __init__(self, connection: Connection, root: Path) -> None:
        self.connection, self.root = connection, root
        self.client = CouchDBClient(Pool.open(connection)).without_retries()
        self.seen: Snapshot | None = None
        self._observer = Observer(self.client, Clock())
        self._machines: list[Status] = []
        self._looked_at = self._asked_at = -math.inf

    @property
    def is_embedded(self) -> bool:
        return (own := Connection.read(self.root)) is not None and own.url == self.connection.url

    def status(self) -> Status:
        if self.seen is None or time.monotonic() - self._looked_at > GAP_SECONDS:
            self._observer = Observer(self.client, Clock())
        try:
            self.seen = seen = self._observer.snapshot()
            self._looked_at = time.monotonic()
            if self._looked_at - self._asked_at > INVITED_SECONDS:
                found, self._asked_at = last_seen(self.client.pool).items(), self._looked_at
                self._machines = [{"name": n, "last_seen_seconds": ago} for n, ago in found]
        except UnavailableError as error:
            self.seen = None
            return status_without_pool(self._cause_of_outage(error))
        elsewhere = [each.folder for each in running_here() if _is_elsewhere(each, seen)]
        more = {"machines": self._machines, "elsewhere": elsewhere}
        return status_of(seen, _id_of(self.root)) | more

    def close(self) -> None:
        self.client.pool.close()

    def _cause_of_outage(self, error: UnavailableError) -> Cause:
        sentence = f"The database is unreachable: {error}."
        if (down := stopped_pool()) and down.url == self.connection.url:
            sentence = IS_DOWN
        elif self.is_embedded:
            if (self.root / SUMMARY).exists():
                sentence = "The run is finished. `cloud-agents db` opens its database."
                return Cause("finished", sentence)
            sentence += " It runs only while the run does. Run the command again to resume."
        return Cause("unreachable", sentence)


def _id_of(root: Path) -> str | None:
    return identity.run_id if (identity := read_identity(root)) else None


def _is_elsewhere(going: CommandRecord, seen: Snapshot) -> bool:
    """Say whether a run of this machine is on another pool. A bare `stop` would mean it too."""
    here = [each.run_id for each in (seen.leader, *seen.queued) if each]
    return going.run is not None and _id_of(Path(going.run)) not in here
