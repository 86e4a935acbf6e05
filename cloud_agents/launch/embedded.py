"""The pool that a coordinator keeps under `output_dir` when it is given no other."""

import logging
import threading
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from pathlib import Path
from urllib.parse import urlsplit

from cloud_agents.checkpoints.folder import moved_away
from cloud_agents.checkpoints.identity import claim_identity
from cloud_agents.config import Settings
from cloud_agents.errors import CloudAgentsError, ConfigError, DiskError, StoreError
from cloud_agents.launch.programs import couchdb_home
from cloud_agents.launch.servers import free_port, guarded, running_pool, wait_until_free
from cloud_agents.pool.address import LOOPBACK, Address
from cloud_agents.pool.connection import FILE, SQLITE, STORE, Connection, tensor_location
from cloud_agents.pool.discovery import own_pool, standing_pool_for
from cloud_agents.pool.http import LEAST_ROOM
from cloud_agents.pool.pool import Pool
from cloud_agents.system.clock import Halt
from cloud_agents.system.locks import take_lock
from cloud_agents.system.ownership import OwnFiles
from cloud_agents.transport.buffers import reserve_space

SQLITE_FILE = FILE.with_name("pool.sqlite")
WATCH_SECONDS = 2.0

log = logging.getLogger(__name__)


class InUseError(CloudAgentsError):
    """Another process has this folder's embedded database."""


@contextmanager
def embedded_pool(config: Settings, halt: Halt | None = None) -> Iterator[Connection]:
    """Run the pool. Its port and password stay the same between runs, so its agents come back."""
    folder = (config.output_dir / FILE).parent.resolve()
    in_use = InUseError(
        f"another coordinator is using {config.output_dir}, or `cloud-agents db` is. "
        "Wait for it, or choose another output_dir. "
        "A standby needs a database of its own: set COUCHDB_URL."
    )
    OwnFiles(config.output_dir).claim(config.output_dir / FILE.parent)
    with take_lock(folder / "coordinator.lock", in_use), ExitStack() as stack:
        connection = _start(config, stack)
        tensors = tensor_location(config.tensor_store)
        if config.tensor_store == "auto":
            tensors = str(folder / STORE.name)
        connection = connection.model_copy(update={"tensors": tensors})
        connection.write(config.output_dir)
        if halt:
            stack.callback((ended := threading.Event()).set)
            watch = halt.guard(partial(_watch_disk, folder, ended))
            threading.Thread(target=watch, name="disk", daemon=True).start()
        yield connection


@contextmanager
def administered_pool(config: Settings, *, of_run: bool = False) -> Iterator[Pool]:
    """Open the pool as its admin. An embedded pool that no run has open is opened as it was."""
    is_run = claim_identity(config.output_dir) is not None
    with ExitStack() as stack:
        if config.couchdb_url:
            admin = Connection.external(config)
        elif standing := standing_pool_for(config, of_run=of_run):
            admin = standing
        else:
            config = _as_it_was(config, is_run=is_run)
            try:
                admin = stack.enter_context(embedded_pool(config))
            except InUseError:
                admin = own_pool(config)
        yield stack.enter_context(closing(Pool.open(admin)))


def _as_it_was(config: Settings, *, is_run: bool) -> Settings:
    """Return the settings that open the folder's embedded pool again."""
    file = config.output_dir / FILE
    if is_run and file.parent.is_dir() and not file.exists():  # A copy has no connection yet.
        used_sqlite = (config.output_dir / SQLITE_FILE).exists()
        return config.model_copy(update={"embedded_database": "sqlite"}) if used_sqlite else config
    if config.open_to_lan:
        return config
    connection = own_pool(config)
    kind = "sqlite" if connection.url.startswith(SQLITE) else "couchdb"
    store = "auto" if connection.has_own_store else connection.tensors or "couchdb"
    same = {"embedded_database": kind, "tensor_store": store}
    reach = {"couchdb_database": connection.pool, "open_to_lan": bool(connection.lan_url)}
    return config.model_copy(update={**same, **reach})


def _watch_disk(folder: Path, ended: threading.Event) -> None:
    """Raise once the database cannot write. It would only die again and again, or hang."""
    while not ended.wait(WATCH_SECONDS):
        try:
            (probe := folder / ".probe").unlink(missing_ok=True)
            reserve_space(probe, LEAST_ROOM).close()
            probe.unlink()
        except FileNotFoundError:
            raise moved_away(folder.parent) from None
        except OSError as error:
            raise DiskError(
                f"the disk of the run's database, {folder}, cannot be written: {error.strerror}. "
                "Fix that, then run the same command again."
            ) from None


def _start(config: Settings, stack: ExitStack) -> Connection:
    needs_couchdb = config.tensor_store == "couchdb" or config.open_to_lan
    if config.embedded_database != "sqlite":
        try:
            couchdb_home()
            earlier = Connection.read(config.output_dir)
            # SQLite would take the place of the address and logins that its tokens name.
            needs_couchdb |= bool(earlier and earlier.user)
            return _start_couchdb(earlier, config, stack)
        except StoreError as error:
            if needs_couchdb or config.embedded_database == "couchdb":
                raise StoreError(f"cannot start CouchDB: {error}") from None
            log.warning("Using SQLite, without Fauxton, since CouchDB is not to be had: %s.", error)
    elif needs_couchdb:
        raise ConfigError("tensor_store: couchdb and open_to_lan need embedded_database: couchdb")
    stack.enter_context(
        guarded(wait_until_free((config.output_dir / FILE).parent))
    )  # Only the store.
    path = (config.output_dir / SQLITE_FILE).resolve()
    return Connection(url=f"{SQLITE}{path}", pool=config.couchdb_database)


def _start_couchdb(earlier: Connection | None, config: Settings, stack: ExitStack) -> Connection:
    wish = urlsplit(earlier.url).port if earlier else None

    def start() -> Connection:
        listen = "0.0.0.0" if config.open_to_lan else LOOPBACK
        address = Address(listen=listen, port=free_port(wish or 0))
        return stack.enter_context(running_pool(root, config.couchdb_database, address))[0]

    wait_until_free(
        ((root := config.output_dir) / FILE).parent
    )  # A killed run may still have the port.
    try:
        admin = start()
    except StoreError:  # Another pool may have taken the port since we looked.
        admin = start()
    if wish and wish != urlsplit(admin.url).port:
        log.warning("Port %d is taken, so earlier join tokens no longer reach this pool.", wish)
    if admin.lan_url:
        log.info("The pool is open to your network at %s.", admin.lan_url)
    return admin if admin.lan_url else admin.model_copy(update={"private": True, "ca": None})
