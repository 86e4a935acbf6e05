"""`cloud-agents clean`"""

import time
from argparse import Namespace
from contextlib import closing

from cloud_agents.checkpoints.folder import read_identity
from cloud_agents.cli.arguments import settings_of
from cloud_agents.couchdb_client import CouchDBClient
from cloud_agents.errors import CloudAgentsError, ConfigError, MissingError
from cloud_agents.launch.embedded import administered_pool
from cloud_agents.pool.pool import Pool
from cloud_agents.transport.stores import reachable_stores


def run(arguments: Namespace) -> None:
    config = settings_of(arguments)
    if (identity := read_identity(config.output_dir)) is None:
        raise ConfigError(f"{config.output_dir} holds no run. Name it with --config or output_dir=")
    with administered_pool(config) as admin, closing(Pool.open(admin)) as pool:
        pool.require_admin()
        if _is_running(CouchDBClient(pool), identity.run_id):
            raise CloudAgentsError(f"the run {config.name} is still going. Stop it first.")
        prefix = pool.run_prefix(identity.run_id)
        removed = 0
        for chunks in reachable_stores(pool).values():
            for area in chunks.areas(prefix):
                chunks.drop_area(area)
                removed += 1
        for database in pool.documents.databases(prefix):
            pool.documents.drop_database(database)
            removed += 1
    print(f"Removed {removed} databases and tensor areas. {config.output_dir} keeps the run.")


def _is_running(client: CouchDBClient, run_id: str) -> bool:
    """Say whether its lease is still renewed, since a killed coordinator leaves one behind."""
    try:
        leader = client.get_leader()
    except MissingError:
        return False
    if leader is None or leader.released or leader.run_id != run_id:
        return False
    time.sleep(leader.lease_seconds / 2)
    return client.get_leader() != leader
