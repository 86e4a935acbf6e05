"""`cloud-agents pool`"""

from argparse import Namespace
from pathlib import Path

from cloud_agents.launch.standing import run_standing_pool
from cloud_agents.pool.address import Address
from cloud_agents.pool.connection import split_login
from cloud_agents.reporting.console import display


def run(arguments: Namespace) -> None:
    with display():
        run_standing_pool(_flags(arguments))


def _flags(arguments: Namespace) -> Address | None:
    given = {key: value for key in Address.model_fields if (value := getattr(arguments, key, None))}
    for name in given.keys() & {"cert", "key", "ca_file"}:
        given[name] = Path(given[name]).expanduser().resolve()
    if "url" in given:
        given["url"] = split_login(given["url"])[0]
    return Address(**given) if given else None
