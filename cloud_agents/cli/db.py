"""`cloud-agents db`"""

import time
from argparse import Namespace

from cloud_agents.cli.arguments import settings_of
from cloud_agents.couchdb_client import CouchDBClient
from cloud_agents.errors import ConfigError
from cloud_agents.launch.embedded import administered_pool
from cloud_agents.pool.connection import FILE, SQLITE
from cloud_agents.system import machine


def run(arguments: Namespace) -> None:
    config = settings_of(arguments)
    with administered_pool(config) as pool:
        connection = pool.connection
        if connection.url.startswith(SQLITE):
            path = connection.url.removeprefix(SQLITE)
            raise ConfigError(f"this run used SQLite, which has no Fauxton. Its file is {path}")
        leader = CouchDBClient(pool).get_leader()
        terms = pool.documents.databases(pool.run_prefix(leader.run_id)) if leader else []
        print(f"Fauxton is at {pool.fauxton}")
        for database in sorted((each for each in terms if each.endswith("-jobs")), key=len):
            print(f"Jobs: {pool.link_to_jobs(database)}")
        if connection.is_standing:
            print(f"The login is in {machine.home_folder() / FILE}.")
        if config.couchdb_url or connection.is_standing:
            return
        print(f"The login is in {config.output_dir / FILE}. Ctrl-C closes it.", flush=True)
        while True:
            time.sleep(60)
