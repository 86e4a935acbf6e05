"""A pool's servers and its mapped store, in one folder, for as long as this process lives."""

import socket
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from urllib.parse import urlsplit

from cloud_agents.errors import DiskError, StoreError
from cloud_agents.launch.guard import LOCK, LOGS, LOOPBACK
from cloud_agents.pool.connection import STORE, Connection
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
def pool_servers(
    home: Path, folder: Path, password: str, *, port: int = 0, address: str = LOOPBACK
) -> Iterator[str]:
    """Run the gateway, with CouchDB behind it on loopback, and yield its address once it answers.

    `port` is only a wish.
    """
    folder = vacant(folder)
    store = folder / STORE.name
    for is_last_try in (False, True):
        port = free_port(port)
        while (behind := free_port()) == port:
            continue
        gateway = ["cloud_agents.cli", "gateway", "--couchdb", f"{LOCAL}:{behind}"]
        gateway += ["--listen", address, "--port", str(port), "--folder", str(store)]
        with guarded(folder, _couchdb(home, password, behind), gateway) as guard:
            try:
                url = _await(f"{LOCAL}:{port}", guard, folder, store_id(store))
            except StoreError:  # Another pool may have taken the port since we looked.
                if is_last_try:
                    raise
            else:
                yield url
                return


@contextmanager
def standing_servers(home: Path, folder: Path, admin: Connection) -> Iterator[Child]:
    """Run a standing pool's gateway and CouchDB, and yield their guard once they answer."""
    folder, port = vacant(folder), urlsplit(admin.fauxton_url or "").port or 0
    gateway = ["cloud_agents.gateway.standing", str(folder), f"{LOCAL}:{port}"]
    with guarded(folder, _couchdb(home, admin.password or "", port), gateway) as guard:
        _await(admin.url, guard, folder, ca=admin.ca)
        yield guard


@contextmanager
def couchdb_server(
    home: Path, folder: Path, password: str, *, port: int = 0, address: str = LOOPBACK
) -> Iterator[str]:
    """Run a CouchDB that has nothing in front of it, and yield its address once it answers."""
    folder, port = vacant(folder), free_port(port)
    with guarded(folder, _couchdb(home, password, port, address)) as guard:
        yield _await(f"{LOCAL}:{port}", guard, folder)


def vacant(folder: Path) -> Path:
    """Return the folder once the servers of a run that was killed have left it."""
    folder = folder.resolve()
    with take_lock(folder / LOCK, StoreError(f"another CouchDB is using {folder}"), START_SECONDS):
        return folder


def _couchdb(home: Path, password: str, port: int, address: str = LOOPBACK) -> Json:
    login = {"user": ADMIN, "password": password}
    return {"home": str(home), "address": address, "port": port, **login}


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


def _await(
    url: str, guard: Child, folder: Path, store: str | None = None, ca: str | None = None
) -> str:
    """Return the address once our own server answers there. A gateway names its `store`."""
    deadline = time.monotonic() + START_SECONDS
    with closing(Server(url, None, None, ca)) as server:
        while time.monotonic() < deadline and guard.process.poll() is None:
            with suppress(StoreError):
                server.json("GET", "_up")
                if store is None or server.json("GET", GATEWAY_PATH).get("store") == store:
                    guard.send({"answers": True})
                    return url
            time.sleep(0.05)
    logs = " and ".join(str(folder / log) for log in LOGS.values())
    raise StoreError(f"it did not start; see {logs}")
