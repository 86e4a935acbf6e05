"""Finding the pool that a command means: the standing one if it is up, or else the run's own."""

import time
from pathlib import Path

from cloud_agents.config import Settings
from cloud_agents.errors import ConfigError, NoPoolError, PoolDownError
from cloud_agents.pool.connection import FILE, Connection
from cloud_agents.system import machine
from cloud_agents.system.files import IDENTITY, TERMS, read_versioned
from cloud_agents.system.ownership import OwnFiles
from cloud_agents.system.processes import ProcessRecord

RUNNING = FILE.with_name("running.json")
ON_THE_POOL = Path(TERMS, "on-the-pool")
LOOK_SECONDS = 0.1
IS_DOWN = "The standing pool is down. Start it with: cloud-agents pool"


class PoolProcess(ProcessRecord):
    is_starting: bool = False


def standing_pool() -> Connection | None:
    """Return the admin's login while the pool is up. A start is awaited."""
    home = machine.home_folder()
    while running := read_versioned(PoolProcess, home / RUNNING, "is damaged. Delete it."):
        if not running.process():
            break
        if not running.is_starting:
            return Connection.read(home)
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
    root = config.output_dir
    if found := Connection.external(config) if config.couchdb_url else Connection.read(root):
        return found
    if config.pool is not False and stopped_pool() and not _was_begun_off(root):
        raise PoolDownError(IS_DOWN)
    raise NoPoolError(
        f"found no pool: COUCHDB_URL is not set, and no run has started in {root}."
        "\nGive --join TOKEN, or --config with the run's file, or start the run first."
    )


def started_at(root: Path) -> float:
    """Return when the pool in this folder was last started, or 0 if it has none."""
    return (root / FILE).stat().st_mtime if (root / FILE).exists() else 0


def admit(root: Path) -> None:
    """Note that the folder's run is on the standing pool, to which it then comes back."""
    OwnFiles(root).claim(root / TERMS)
    (root / TERMS).mkdir(exist_ok=True)
    (root / ON_THE_POOL).touch()


def _was_begun_off(root: Path) -> bool:
    is_begun = (root / IDENTITY).exists() or (root / FILE).exists()
    return is_begun and not (root / ON_THE_POOL).exists()
