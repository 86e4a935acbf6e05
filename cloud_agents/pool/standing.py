"""This machine's standing pool as its clients see it: whether it is up, and which runs take it."""

import logging
import time
from contextlib import closing
from pathlib import Path
from typing import Any

from cloud_agents.config import Settings
from cloud_agents.errors import ConfigError, NoPoolError, PoolDownError
from cloud_agents.pool.address import Address
from cloud_agents.pool.connection import FILE, Connection
from cloud_agents.pool.couch import CouchDocuments
from cloud_agents.pool.http import Server
from cloud_agents.pool.pool import Pool
from cloud_agents.system import machine
from cloud_agents.system.files import IDENTITY, TERMS, read_versioned
from cloud_agents.system.ownership import OwnFiles
from cloud_agents.system.processes import ProcessRecord

RUNNING = FILE.with_name("running.json")
ON_THE_POOL = Path(TERMS, "on-the-pool")
LOOK_SECONDS = 0.1
IS_DOWN = "The standing pool is down. Start it with: cloud-agents pool"
SEEN_PATH = "_seen"
USERS, USER_ID = "_users", "org.couchdb.user:"

log = logging.getLogger(__name__)


class PoolProcess(ProcessRecord):
    is_starting: bool = False


def standing_pool() -> Connection | None:
    """Return the admin's login while the pool is up, with today's addresses. A start is awaited."""
    home = machine.home_folder()
    while running := read_versioned(PoolProcess, home / RUNNING, "is damaged. Delete it."):
        if not running.process():
            break
        if not running.is_starting:
            url, *others = Address.read((home / FILE).parent).urls()
            today = {"lan_url": url, "other_urls": others or None}
            return (admin := Connection.read(home)) and admin.model_copy(update=today)
        time.sleep(LOOK_SECONDS)
    return None


def stopped_pool() -> Connection | None:
    """Return the admin's login of a standing pool that this machine has, and that is down."""
    found = None if standing_pool() else Connection.read(machine.home_folder())
    return found if found and found.is_standing else None


def standing_pool_for(config: Settings, *, of_run: bool) -> Connection | None:
    """Return it if these settings take it. `of_run` says that even a default folder is meant."""
    if config.pool is False or config.own_pool_settings:
        return None
    if config.pool is True:
        if found := standing_pool():
            return found
        raise ConfigError("pool is true, and no pool is up. Start it with: cloud-agents pool")
    names_a_run = of_run or "output_dir" in config.model_fields_set
    return None if names_a_run and _was_begun_off(config.output_dir) else standing_pool()


def find_pool(config: Settings) -> Connection:
    return standing_pool_for(config, of_run=False) or own_pool(config)


def own_pool(config: Settings) -> Connection:
    """Return the pool that the settings or their folder name, or say why there is none."""
    try:
        return Connection.find(config)
    except NoPoolError:
        if config.pool is not False and stopped_pool() and not _was_begun_off(config.output_dir):
            raise PoolDownError(IS_DOWN) from None
        raise


def admit(root: Path) -> None:
    """Note that the folder's run is on the standing pool, to which it then comes back."""
    OwnFiles(root).claim(root / TERMS)
    (root / TERMS).mkdir(exist_ok=True)
    (root / ON_THE_POOL).touch()


def tell_who_sees(connection: Connection) -> None:
    with closing(Pool.open(connection)) as pool:
        names = ", ".join(each["name"] for each in machines(pool))
    if names:
        log.info(
            "On the standing pool, these invited machines will see the data and the model: %s. "
            "pool=false keeps a run off it.",
            names,
        )
    else:
        log.info("On the standing pool, to which no machine is invited yet.")


def machines(pool: Pool) -> list[dict[str, Any]]:
    """Return the invited machines, if the pool is a standing one and the login its admin's."""
    if not (pool.connection.is_standing and "_admin" in pool.roles()):
        return []
    assert isinstance(pool.documents, CouchDocuments)
    seen = pool.documents.server.json("GET", SEEN_PATH)
    return [
        {"name": name, "last_seen_seconds": seen.get(f"{pool.name}-{name}")}
        for name in invited_names(pool.documents.server, pool.name)
    ]


def invited_names(server: Server, pool: str) -> list[str]:
    prefix, rows = f"{USER_ID}{pool}-", server.json("GET", USERS, "_all_docs", has="rows")["rows"]
    return [row["id"].removeprefix(prefix) for row in rows if row["id"].startswith(prefix)]


def _was_begun_off(root: Path) -> bool:
    is_begun = (root / IDENTITY).exists() or (root / FILE).exists()
    return is_begun and not (root / ON_THE_POOL).exists()
