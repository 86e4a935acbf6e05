"""`cloud-agents status`"""

import copy
import json
import time
from argparse import Namespace
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

from rich.console import Console
from rich.live import Live

from cloud_agents.cli.arguments import connection_of, settings_of, token_of
from cloud_agents.errors import NoPoolError, PoolDownError
from cloud_agents.launch.running import running_here
from cloud_agents.pool.connection import Connection
from cloud_agents.pool.discovery import standing_pool, started_at, stopped_pool
from cloud_agents.reporting.status import Status
from cloud_agents.reporting.status_text import rendered
from cloud_agents.system.files import IDENTITY
from cloud_agents.watching.watch import Watch

WATCH_SECONDS = 2.0
PIPED_WIDTH = 200


def run(arguments: Namespace) -> int:
    console = Console()
    console.width = console.width if console.is_terminal else PIPED_WIDTH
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


def find(arguments: Namespace, *, newest: bool = False) -> tuple[Connection, Path]:
    """Return the pool and the run's folder. If nothing names them, take the only run there is.

    Of several, it may take the `newest`.
    """
    config, going = settings_of(arguments), sorted({each.folder for each in running_here()})
    is_bare = not (arguments.config or arguments.overrides or token_of(arguments))
    beside = sorted(str(path.parent) for path in config.output_dir.parent.glob(f"*/{IDENTITY}"))
    runs = going or beside
    if is_bare and not (config.couchdb_url or standing_pool()):
        own = [each for each in runs if started_at(Path(each))]
        if own and (newest or len(going) == 1):
            return find(
                _with_output_dir(max(own, key=lambda each: started_at(Path(each))), arguments)
            )
    try:
        return connection_of(arguments), config.output_dir
    except NoPoolError as error:
        if is_bare and len(runs) == 1:
            return find(_with_output_dir(runs[0], arguments))
        if isinstance(error, PoolDownError) and (down := stopped_pool()):
            return down, config.output_dir
        if is_bare and runs:
            raise NoPoolError(
                f"there are several runs: {', '.join(runs)}. Name one with output_dir="
            ) from None
        raise


def _with_output_dir(folder: str, arguments: Namespace) -> Namespace:
    named = copy.copy(arguments)
    named.overrides = [f"output_dir={json.dumps(folder, ensure_ascii=False)}"]
    return named


def _statuses(arguments: Namespace) -> Iterator[Status]:
    with closing(Watch(*find(arguments))) as watch:
        while True:
            yield watch.status()
            time.sleep(WATCH_SECONDS)
