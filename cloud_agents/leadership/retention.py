"""How many job databases a pool keeps. They are only a record: no run resumes from one."""

import re

from cloud_agents.couchdb_client import CouchDBClient
from cloud_agents.errors import MissingError
from cloud_agents.jobs import RUN_ID, Run

KEPT_OF_A_RUN, KEPT_OF_A_POOL, KEPT_OF_A_STANDING_POOL = 2, 10, 2


def job_databases(client: CouchDBClient) -> list[tuple[int, str, str]]:
    """Return the term, the run's id and the name of each, newest first."""
    pattern = re.compile(rf"{client.pool.name}-([0-9a-f]+)-term(\d+)-jobs")
    matches = map(pattern.fullmatch, client.databases(f"{client.pool.name}-"))
    return sorted(((int(each[2]), each[1], each[0]) for each in matches if each), reverse=True)


def drop_old_databases(client: CouchDBClient) -> None:
    """Keep the newest. Those of protocol 1 were made to last, so only `clean` removes them."""
    kept: list[str] = []
    most = KEPT_OF_A_STANDING_POOL if client.pool.connection.is_standing else KEPT_OF_A_POOL
    for term, run_id, name in job_databases(client):
        if term > client.term.term:
            continue
        if kept.count(run_id) < KEPT_OF_A_RUN and len(kept) < most:
            kept.append(run_id)
        elif not _is_of_protocol_1(client, name):
            client.drop_database(name)


def _is_of_protocol_1(client: CouchDBClient, database: str) -> bool:
    try:
        run = client.read(Run, database, RUN_ID)
    except MissingError:
        return False
    return run is not None and run.protocol == 1
