"""`cloud-agents pool`"""

import logging
import threading
from argparse import Namespace
from pathlib import Path

from cloud_agents.errors import StoreError
from cloud_agents.gateway.address import Address
from cloud_agents.launch.housekeeping import Housekeeper
from cloud_agents.launch.services import program
from cloud_agents.launch.standing import run_standing_pool
from cloud_agents.pool.connection import FILE, split_login
from cloud_agents.pool.http import is_loopback
from cloud_agents.pool.pool import Pool
from cloud_agents.reporting.console import display
from cloud_agents.system import machine

log = logging.getLogger(__name__)


def run(arguments: Namespace) -> None:
    with display(), run_standing_pool(_flags(arguments)) as (admin, address, guard):
        login = machine.home_folder() / FILE
        log.info("The pool is up at %s, until you stop it.", " and ".join(address.urls()))
        log.info(
            "Fauxton is at %s on this machine, and its login is in %s.", admin.fauxton_url, login
        )
        if is_loopback(address.urls()[0]):
            log.info("Only this machine can reach it. For others, give --listen 0.0.0.0.")
        else:
            log.info("Add a machine with: %s invite NAME", program())
        housekeeper = Housekeeper(Pool.open(admin))
        threading.Thread(target=housekeeper.keep, name="housekeeping", daemon=True).start()
        guard.process.wait()
    raise StoreError("the pool's servers were ended. Start it again.")


def _flags(arguments: Namespace) -> Address | None:
    given = {name: value for name, value in vars(arguments).items() if value}
    given = {name: given[name] for name in given.keys() & Address.model_fields}
    for name in given.keys() & {"cert", "key", "ca_file"}:
        given[name] = Path(given[name]).expanduser().resolve()
    if "url" in given:
        given["url"] = split_login(given["url"])[0]
    return Address(**given) if given else None
