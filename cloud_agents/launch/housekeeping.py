"""Between runs, a standing pool gives back the disk and the memory that they took."""

import logging
import time
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from cloud_agents.couchdb_client import CouchDBClient
from cloud_agents.errors import CloudAgentsError
from cloud_agents.jobs import LEADER_ID, Leader
from cloud_agents.pool.couch import CouchDocuments
from cloud_agents.pool.documents import BEGINNING, Json
from cloud_agents.pool.pool import Pool
from cloud_agents.pool.progress import RECORD_PREFIX
from cloud_agents.pool.retry import RetryPolicy
from cloud_agents.transport.mapped import MappedStore

WAIT_SECONDS, SETTLE_SECONDS = 60, 2
IDLE_TIDY_SECONDS = 600
STALE_SECONDS = 3600  # An agent that still lives would only write its heartbeat anew.
HISTORY = 10

log = logging.getLogger(__name__)


class Housekeeper:
    def __init__(self, pool: Pool) -> None:
        assert isinstance(pool.documents, CouchDocuments)
        self._pool, self._server = pool, pool.documents.server
        self._client = CouchDBClient(pool, RetryPolicy(seconds=0))
        self._first_seen: dict[str, float] = {}

    def keep(self) -> NoReturn:
        since, tidied = BEGINNING, 0.0
        while True:
            time.sleep(SETTLE_SECONDS)
            try:
                where = {"_id": [LEADER_ID]}
                news, since = self._client.changes(
                    Leader, self._pool.name, since, WAIT_SECONDS, where
                )
                has_ended = any(leader.released for leader in news)
                if has_ended or time.monotonic() - tidied > IDLE_TIDY_SECONDS:
                    time.sleep(SETTLE_SECONDS)  # The run's own agents are still leaving.
                    self.clean_up()
                    tidied = time.monotonic()
            except CloudAgentsError as error:
                log.debug("Not tidied: %s", error)

    def clean_up(self) -> None:
        """Forget the agents that are gone, and compact. While a run is on, it does nothing."""
        leader, name = self._client.get_leader(), self._pool.name
        if leader and not leader.released:
            return
        rows = self._server.json("GET", name, "_all_docs", params={"include_docs": "true"})["rows"]
        now, documents = time.monotonic(), [row["doc"] for row in rows]
        self._first_seen = {d["_rev"]: self._first_seen.get(d["_rev"], now) for d in documents}
        for document in documents:
            if _is_over(document, now - self._first_seen[document["_rev"]]):
                self._server.json(
                    "POST", name, "_purge", json={document["_id"]: [document["_rev"]]}
                )
        for limit in ("_revs_limit", "_purged_infos_limit"):
            self._server.json("PUT", name, limit, json=HISTORY)
        for path in ([name], ["_node", "_local", "_dbs"]):
            with suppress(CloudAgentsError):  # It answers 202, which elsewhere is no success.
                self._server.json("POST", *path, "_compact", json={})
        MappedStore(Path(self._pool.connection.tensors or "")).trim()


def _is_over(document: Json, unchanged_for: float) -> bool:
    if document["_id"] == LEADER_ID or document["_id"].startswith(("_", RECORD_PREFIX)):
        return False
    has_ended = document.get("state") == "left" or document.get("queued") == "done"
    return has_ended or unchanged_for > STALE_SECONDS
