"""`cloud-agents gateway`"""

from argparse import Namespace
from pathlib import Path

from cloud_agents.gateway.server import serve


def run(arguments: Namespace) -> None:
    login_bytes = arguments.login_gb and round(arguments.login_gb * 1e9)
    folder = Path(arguments.folder).expanduser()
    serve(arguments.couchdb, folder, arguments.listen, arguments.port, login_bytes)
