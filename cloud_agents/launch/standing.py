"""Running this machine's standing pool, whose logins, address and authority outlast it."""

import logging
import secrets
import threading
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from typing import NoReturn
from urllib.parse import urlsplit

from cloud_agents.config import Settings
from cloud_agents.couchdb_client import CouchDBClient
from cloud_agents.errors import ConfigError, StoreError
from cloud_agents.gateway import certificates
from cloud_agents.launch.housekeeping import Housekeeper
from cloud_agents.launch.programs import couchdb_home
from cloud_agents.launch.servers import ADMIN, free_port, standing_servers, vacant
from cloud_agents.launch.services import program
from cloud_agents.pool import accounts
from cloud_agents.pool.address import ADDRESS, LOOPBACK, Address
from cloud_agents.pool.connection import (
    FILE,
    ONLY_TLS,
    STANDING_FORMAT,
    STORE,
    Connection,
    read_certificate,
)
from cloud_agents.pool.http import is_loopback
from cloud_agents.pool.pool import Pool
from cloud_agents.pool.retry import RetryPolicy
from cloud_agents.pool.standing import RUNNING, PoolProcess
from cloud_agents.system import machine
from cloud_agents.system.files import write_secret
from cloud_agents.system.locks import take_lock
from cloud_agents.system.ownership import OwnFiles

log = logging.getLogger(__name__)


def run_standing_pool(flags: Address | None) -> NoReturn:
    """Keep the pool up until we are stopped. Without `flags` it is where it was the last time."""
    home, couchdb = machine.home_folder().resolve(), _couchdb()
    folder = (home / FILE).parent
    is_up = ConfigError(f"the pool in {home} is up already. Stop that one first.")
    OwnFiles(home).claim(folder)
    with take_lock(folder / "pool.lock", is_up), ExitStack() as stack:
        # From here on commands wait for us, so none finds the pool absent once it answers.
        write_secret(
            home / RUNNING, PoolProcess.of_this_process(is_starting=True).model_dump_json()
        )
        stack.callback((home / RUNNING).unlink, missing_ok=True)
        address = _address(flags, folder)
        vacant(folder)  # The servers of a pool that was killed may still have the port.
        _check(address)
        admin = _admin(home, address)
        (folder / ADDRESS).write_text(address.model_dump_json(indent=2), "utf-8")
        admin.write(home)
        guard = stack.enter_context(standing_servers(couchdb, folder, admin))
        pool = stack.enter_context(closing(Pool.open(admin)))
        CouchDBClient(pool, RetryPolicy(seconds=30)).create_database(pool.name, "pool")
        accounts.with_logins(pool)
        write_secret(home / RUNNING, PoolProcess.of_this_process().model_dump_json())
        stack.callback((home / RUNNING).unlink, missing_ok=True)  # Before the servers end.
        _announce(address.urls(), admin)
        threading.Thread(target=Housekeeper(pool).keep, name="housekeeping", daemon=True).start()
        guard.process.wait()
    raise StoreError("the pool's servers were ended. Start it again.")


def authority_for_tokens(admin: Connection) -> str | None:
    """Return what an invited agent is to trust. With the user's certificate, that is not ours."""
    address = Address.read((machine.home_folder() / FILE).parent)
    if address.cert:
        return read_certificate(address.ca_file) if address.ca_file else None
    return admin.ca


def _address(flags: Address | None, folder: Path) -> Address:
    if flags is None:
        return Address.read(folder)
    with suppress(ConfigError):  # The flags replace a damaged file.
        for name, value in Address.read(folder).model_dump(exclude_defaults=True).items():
            if name not in flags.model_fields_set:
                flag = name.replace("_", "-")
                log.warning("The last start had --%s %s, and this one does not.", flag, value)
    return flags


def _couchdb() -> Path:
    try:
        return couchdb_home()
    except StoreError as error:
        raise StoreError(
            f"a standing pool needs CouchDB, and {error}.\nRun the pool with `docker compose up`, "
            "or set COUCHDB_URL to a CouchDB of your own."
        ) from None


def _check(address: Address) -> None:
    if (address.key or address.ca_file) and not address.cert:
        raise ConfigError("--key and --ca-file go with --cert")
    if address.cert and not address.url:
        raise ConfigError("--cert needs --url, with the name that the certificate is for")
    if address.url and not address.url.startswith("https://"):
        raise ConfigError(ONLY_TLS)
    if address.cert:
        certificates.server_context(address.cert, address.key)
    if address.ca_file:
        read_certificate(address.ca_file)
    for listener in address.bind():
        listener.close()


def _admin(home: Path, address: Address) -> Connection:
    earlier, (url, *others) = Connection.read(home), address.urls()
    wish = urlsplit(earlier.fauxton_url or "").port if earlier else None
    while (behind := free_port(wish or 0)) == address.port:
        wish = None
    return Connection(
        format=STANDING_FORMAT,
        url=f"https://{LOOPBACK}:{address.port}",
        lan_url=url,
        other_urls=others or None,
        fauxton_url=f"http://{LOOPBACK}:{behind}/_utils/",
        pool=Settings().couchdb_database,
        user=ADMIN,
        password=(earlier and earlier.password) or secrets.token_hex(16),
        ca=certificates.authority((home / FILE).parent),
        tensors=str(home / STORE),
    )


def _announce(urls: list[str], admin: Connection) -> None:
    login = machine.home_folder() / FILE
    log.info("The pool is up at %s, until you stop it.", " and ".join(urls))
    log.info("Fauxton is at %s on this machine, and its login is in %s.", admin.fauxton_url, login)
    if is_loopback(urls[0]):
        log.info("Only this machine can reach it. For others, give --listen 0.0.0.0.")
    else:
        log.info("Add a machine with: %s invite NAME", program())
