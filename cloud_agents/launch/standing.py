"""Running this machine's standing pool, whose logins, address and authority outlast it."""

import logging
import threading
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from typing import NoReturn

from cloud_agents.config import Settings
from cloud_agents.couchdb_client import CouchDBClient
from cloud_agents.errors import ConfigError, StoreError
from cloud_agents.gateway import certificates
from cloud_agents.launch.housekeeping import Housekeeper
from cloud_agents.launch.programs import couchdb_home
from cloud_agents.launch.servers import running_pool, wait_until_free
from cloud_agents.launch.services import program
from cloud_agents.pool import accounts
from cloud_agents.pool.address import ADDRESS, Address
from cloud_agents.pool.connection import (
    FILE,
    STANDING_FORMAT,
    Connection,
)
from cloud_agents.pool.discovery import RUNNING, PoolProcess
from cloud_agents.pool.http import is_loopback
from cloud_agents.pool.pool import Pool
from cloud_agents.pool.retry import RetryPolicy
from cloud_agents.system import machine
from cloud_agents.system.files import write_secret
from cloud_agents.system.locks import take_lock
from cloud_agents.system.ownership import OwnFiles

log = logging.getLogger(__name__)


def run_standing_pool(flags: Address | None) -> NoReturn:
    """Keep the pool up until we are stopped. Without `flags` it is where it was the last time."""
    _require_couchdb()
    home = machine.home_folder().resolve()
    folder = (home / FILE).parent
    is_up = ConfigError(f"the pool in {home} is up already. Stop that one first.")
    OwnFiles(home).claim(folder)
    with take_lock(folder / "pool.lock", is_up), ExitStack() as stack:
        # From here on commands wait for us, so none finds the pool absent once it answers.
        write_secret(
            home / RUNNING, PoolProcess.of_this_process(is_starting=True).model_dump_json()
        )
        stack.callback((home / RUNNING).unlink, missing_ok=True)
        address = certificates.checked(_address(flags, folder))
        wait_until_free(folder)  # The servers of a pool that was killed may still have the port.
        for place in (Address(port=address.port), address):  # Loopback must be free too.
            for listener in place.bind():
                listener.close()
        certificates.authority(folder)  # Here a damaged one is named, and not only in a log.
        (folder / ADDRESS).write_text(address.model_dump_json(indent=2), "utf-8")
        admin, guard = stack.enter_context(running_pool(home, Settings().couchdb_database, address))
        (admin := _over_tls(admin)).write(home)
        pool = stack.enter_context(closing(Pool.open(admin)))
        CouchDBClient(pool, RetryPolicy(seconds=30)).create_database(pool.name, "pool")
        accounts.with_logins(pool)
        write_secret(home / RUNNING, PoolProcess.of_this_process().model_dump_json())
        stack.callback((home / RUNNING).unlink, missing_ok=True)  # Before the servers end.
        log.info("The pool is up at %s.", " and ".join(address.urls() or [admin.url]))
        if is_loopback(admin.lan_url or ""):
            log.info("Only this machine can reach it. For others, give --listen 0.0.0.0.")
        else:
            log.info("Add a machine with: %s invite NAME", program())
        threading.Thread(target=Housekeeper(pool).keep, name="housekeeping", daemon=True).start()
        guard.process.wait()
    raise StoreError("the pool's servers were ended. Start it again.")


def _address(flags: Address | None, folder: Path) -> Address:
    if flags is None:
        return Address.read(folder)
    with suppress(ConfigError):  # The flags replace a damaged file.
        for name, value in Address.read(folder).model_dump(exclude_defaults=True).items():
            if name not in flags.model_fields_set:
                flag = name.replace("_", "-")
                log.warning("The last start had --%s %s, and this one does not.", flag, value)
    return flags


def _require_couchdb() -> None:
    try:
        couchdb_home()
    except StoreError as error:
        raise StoreError(
            f"a standing pool needs CouchDB, and {error}.\nRun the pool with `docker compose up`, "
            "or set COUCHDB_URL to a CouchDB of your own."
        ) from None


def _over_tls(admin: Connection) -> Connection:
    """While the pool is down, another user could take its known port and be sent the password."""
    url, fauxton = admin.url.replace("http:", "https:"), f"{admin.url}/_utils/"
    places = {"url": url, "lan_url": admin.lan_url or url, "fauxton_url": fauxton}
    return admin.model_copy(update={"format": STANDING_FORMAT, **places})
