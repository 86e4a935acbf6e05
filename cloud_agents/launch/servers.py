"""A pool's servers and its mapped store, in one folder, for as long as this process lives."""

import logging
import secrets
import socket
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from cloud_agents.errors import DiskError, StoreError
from cloud_agents.launch.guard import LOCK, LOGS
from cloud_agents.launch.programs import couchdb_home
from cloud_agents.pool.address import AUTHORITY, LOOPBACK, Address
from cloud_agents.pool.connection import FILE, STORE, Connection
from cloud_agents.pool.documents import Json
from cloud_agents.pool.http import Server
from cloud_agents.system import machine
from cloud_agents.system.child import Child
from cloud_agents.system.locks import take_lock
from cloud_agents.transport.chunks import GATEWAY_PATH
from cloud_agents.transport.store_folder import store_id

ADMIN = "admin"
LOCAL = f"http://{LOOPBACK}"
START_SECONDS = 60

log = logging.getLogger(__name__)


def free_port(wanted: int = 0) -> int:
    """Return the wanted port if it is free, and otherwise any other."""
    with socket.socket() as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            probe.bind((LOOPBACK, wanted))
        except OSError:
            probe.bind((LOOPBACK, 0))
        return int(probe.getsockname()[1])


@contextmanager
def running_pool(root: Path, name: str, address: Address) -> Iterator[tuple[Connection, Child]]:
    """Run the gateway of the pool under `root`, with CouchDB behind it on loopback.

    Once they answer, yield the admin's login, whose password outlasts them, and their guard.
    """
    folder, earlier = wait_until_free((root / FILE).parent), Connection.read(root)
    password, store = (earlier and earlier.password) or secrets.token_hex(16), folder / STORE.name
    while (behind := free_port()) == address.port:
        continue
    gateway = ["cloud_agents.cli", "gateway", f"--couchdb={LOCAL}:{behind}", *address.flags()]
    gateway += [f"--folder={store}", f"--state={folder}"]
    couchdb = {"home": str(couchdb_home()), "port": behind, "user": ADMIN, "password": password}
    with guarded(folder, couchdb, gateway) as guard:
        admin = Connection(
            url=_await(f"{LOCAL}:{address.port}", guard, folder, store_id(store)),
            lan_url=next(iter(address.urls()), None),
            pool=name,
            user=ADMIN,
            password=password,
            ca=(folder / AUTHORITY).read_text("ascii"),
            tensors=str(store),
        )
        log.info("Fauxton is at %s/_utils/ and its login is in %s.", admin.url, root / FILE)
        yield admin, guard


def wait_until_free(folder: Path) -> Path:
    """Return the folder once the servers of a run that was killed have left it."""
    folder = folder.resolve()
    with take_lock(folder / LOCK, StoreError(f"another CouchDB is using {folder}"), START_SECONDS):
        return folder


@contextmanager
def guarded(
    folder: Path, couchdb: Json | None = None, gateway: Sequence[str] = ()
) -> Iterator[Child]:
    """Keep these up. The store's memory is given back even if this process is killed."""
    machine.require_address_space()
    guard, store = Child("cloud_agents.launch.guard"), str(folder / STORE.name)
    try:
        guard.send({"folder": str(folder), "store": store, "couchdb": couchdb, "gateway": gateway})
        with closing(guard.messages()) as messages:
            if not next(messages, None):
                raise DiskError(f"cannot prepare {folder}. Check that it can be written.")
        yield guard
    finally:
        guard.stop()


def _await(url: str, guard: Child, folder: Path, store: str) -> str:
    """Return the address once our own gateway answers there. It names its `store`."""
    deadline = time.monotonic() + START_SECONDS
    with closing(Server(url, None, None, None)) as server:
        while time.monotonic() < deadline and guard.process.poll() is None:
            with suppress(StoreError):
                server.json("GET", "_up")
                if server.json("GET", GATEWAY_PATH).get("store") == store:
                    guard.send({"answers": True})
                    return url
            time.sleep(0.05)
    logs = " and ".join(str(folder / name) for name in LOGS.values())
    raise StoreError(f"it did not start; see {logs}")
