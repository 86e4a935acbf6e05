"""`cloud-agents gateway`"""

from argparse import Namespace
from pathlib import Path

from cloud_agents.cli.arguments import address_of
from cloud_agents.gateway.certificates import checked
from cloud_agents.gateway.server import Gateway
from cloud_agents.pool.address import Address
from cloud_agents.reporting.console import display


def run(arguments: Namespace) -> None:
    address = checked(address_of(arguments) or Address())
    store = Path(arguments.folder).expanduser()
    state = Path(arguments.state or store / ".gateway").expanduser()
    login_bytes = arguments.login_gb and round(arguments.login_gb * 1e9)
    with display():
        Gateway(arguments.couchdb, store, state, address, arguments.local_port, login_bytes).serve()
