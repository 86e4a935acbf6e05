"""`cloud-agents status`"""

import json
import time
from argparse import Namespace
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

from rich.console import Console
from rich.live import Live

from cloud_agents.checkpoints.folder import SUMMARY
from cloud_agents.checkpoints.identity import read_identity
from cloud_agents.cli.arguments import connection_of, settings_of
from cloud_agents.couchdb_client import CouchDBClient
from cloud_agents.errors import NoPoolError, UnavailableError
from cloud_agents.pool.connection import Connection
from cloud_agents.pool.pool import Pool
from cloud_agents.pool.standing import machines
from cloud_agents.reporting.causes import Cause
from cloud_agents.reporting.observer import Observer
from cloud_agents.reporting.status import Status, rendered, status_of, status_without_pool
from cloud_agents.system.clock import Clock
from cloud_agents.system.files import IDENTITY

WATCH_SECONDS = 2.0
PIPED_WIDTH = 200


def run(arguments: Namespace) -> int:
    console = Console()
    console.width = console.width if console.is_terminal else PIPED_WIDTH
    _name_the_only_run(arguments)
    statuses = _statuses(arguments)
    if arguments.watch and console.is_terminal and not arguments.json:
        with Live(console=console, auto_refresh=False) as live:
            for status in statuses:
                live.update(rendered(status), refresh=True)
    for status in statuses:
        if arguments.json:
            print(json.dumps(status, indent=None if arguments.watch else 2), flush=True)
        else:
            console.print(rendered(status))
        if not arguments.watch:
            break
    return int(status["cause"] == "unreachable")


def _name_the_only_run(arguments: Namespace) -> None:
    """Take the run beside the default folder, if nothing names a pool and there is just one."""
    try:
        connection_of(arguments)
    except NoPoolError:
        if arguments.config or arguments.overrides:
            raise
        beside = settings_of(arguments).output_dir.parent.glob(f"*/{IDENTITY}")
        runs = sorted(str(path.parent) for path in beside)
        if len(runs) > 1:
            raise NoPoolError(
                f"there are several runs: {', '.join(runs)}. Name one with output_dir="
            ) from None
        arguments.overrides = [f"output_dir={json.dumps(run, ensure_ascii=False)}" for run in runs]


def _statuses(arguments: Namespace) -> Iterator[Status]:
    connection, root = connection_of(arguments), settings_of(arguments).output_dir
    with closing(Pool.open(connection)) as pool:
        client = CouchDBClient(pool).impatient()
        observer = Observer(client, Clock())
        while True:
            identity = read_identity(root)
            try:
                status = status_of(observer.snapshot(), identity.run_id if identity else None)
                yield status | {"machines": machines(pool)}
            except UnavailableError as error:
                observer = Observer(client, Clock())
                yield status_without_pool(_cause_of_outage(error, connection, root))
            time.sleep(WATCH_SECONDS)


def _cause_of_outage(error: UnavailableError, connection: Connection, root: Path) -> Cause:
    sentence = f"The database is unreachable: {error}."
    if (embedded := Connection.read(root)) and embedded.url == connection.url:
        if (root / SUMMARY).exists():
            sentence = "Nothing: the run is finished. `cloud-agents db` opens its database."
            return Cause("finished", sentence)
        sentence += " It runs only while the run does. Run the command again to resume."
    return Cause("unreachable", sentence)
