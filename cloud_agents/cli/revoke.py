"""`cloud-agents revoke`"""

from argparse import Namespace

from cloud_agents.cli.arguments import settings_of
from cloud_agents.couchdb_client import CouchDBClient
from cloud_agents.launch.embedded import administered_pool
from cloud_agents.pool import accounts


def run(arguments: Namespace) -> None:
    with administered_pool(settings_of(arguments)) as pool:
        accounts.revoke(pool, arguments.name)
        login, client = accounts.login_of(pool.name, arguments.name), CouchDBClient(pool)
        for agent in client.get_agents()[0]:
            if agent.id.startswith(f"{login}."):
                client.mark_left(agent.id)
        client.ping_agents()
    print(f"Revoked {arguments.name}. Its token no longer works.")
