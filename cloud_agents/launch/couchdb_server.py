"""A private CouchDB that lives in one folder, for as long as this process does."""

import socket
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from cloud_agents.errors import StoreError
from cloud_agents.launch.child import Child
from cloud_agents.launch.guard import LOCK, LOG
from cloud_agents.pool.http import Server

ADMIN = "admin"
START_SECONDS = 60


def free_port(wanted: int = 0) -> int:
    """The wanted port if it is free, and otherwise any other."""
    with socket.socket() as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            probe.bind(("127.0.0.1", wanted))
        except OSError:
            probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


@contextmanager
def couchdb_server(
    home: Path, folder: Path, password: str, *, port: int = 0, address: str = "127.0.0.1"
) -> Iterator[str]:
    """Yields its address on loopback, once it answers. `port` is only a wish."""
    folder = folder.resolve()
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    try:
        # The server of a run that was killed may still be leaving.
        with FileLock(folder / LOCK, timeout=START_SECONDS):
            port = free_port(port)
    except Timeout:
        raise StoreError(f"another CouchDB is using {folder}") from None
    order = {"home": str(home), "folder": str(folder), "address": address, "port": port}
    guard = Child("cloud_agents.launch.guard")
    try:
        guard.send({**order, "user": ADMIN, "password": password})
        _await(url := f"http://127.0.0.1:{port}", guard, folder)
        guard.send({"answers": True})
        yield url
    finally:
        guard.stop()


def _await(url: str, guard: Child, folder: Path) -> None:
    deadline = time.monotonic() + START_SECONDS
    with closing(Server(url, None, None, None)) as server:
        while time.monotonic() < deadline and guard.process.poll() is None:
            with suppress(StoreError):
                server.json("GET", "_up")
                return
            time.sleep(0.05)
    raise StoreError(f"it did not start; see {folder / LOG}")
