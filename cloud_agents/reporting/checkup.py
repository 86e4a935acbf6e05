"""Whether this machine can serve its pool, and what to change if not."""

import platform
import secrets
import shutil
import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from importlib.metadata import requires, version
from typing import Literal, NamedTuple

from packaging.requirements import Requirement

from cloud_agents.config import Settings
from cloud_agents.couchdb_client import CouchDBClient
from cloud_agents.errors import (
    CloudAgentsError,
    ConfigError,
    DiskError,
    MissingError,
    NoPoolError,
    UnavailableError,
)
from cloud_agents.jobs import PROTOCOL
from cloud_agents.pool.connection import Connection
from cloud_agents.pool.couch import CouchDocuments
from cloud_agents.pool.http import Server, is_loopback
from cloud_agents.pool.pool import Pool
from cloud_agents.pool.retry import RetryPolicy
from cloud_agents.system import machine
from cloud_agents.system.units import upper_bound
from cloud_agents.transport.chunks import GATEWAY_PATH
from cloud_agents.transport.stores import open_store

LITTLE_DISK, NO_DISK = 5e9, 0.2e9
SLOW_TRIP_SECONDS = 0.1
SLOW_LINK_MBITS = 50
PROBE_BYTES = 2 * 2**20
FIRST_CURRENT_COUCHDB = (3, 5)


class Diagnosis(NamedTuple):
    verdict: Literal["ok", "note", "FAIL"]
    text: str


class Checkup:
    def __init__(self, config: Settings, connection: Callable[[], Connection]) -> None:
        self._config, self._connection = config, connection

    def findings(self, only: str | None) -> Iterator[tuple[str, Diagnosis]]:
        checks = {"versions": _versions, "device": self._device, "disk": self._disk}
        checks |= {"memory": self._memory} if self._config.data or only == "memory" else {}
        for name, check in checks.items():
            if only in (None, name):
                try:
                    yield name, check()
                except (ConfigError, DiskError) as error:
                    yield name, Diagnosis("FAIL", " ".join(str(error).split()))
        if only not in (None, "login", "link"):
            return
        name = "login"
        try:
            connection = self._connection()
            with closing(Pool.open(connection)) as pool:
                yield name, _login(pool, connection)
                if isinstance(pool.documents, CouchDocuments) and only != "login":
                    yield (name := "round trip"), _round_trip(pool.documents.server)
                    yield (name := "bandwidth"), _bandwidth(pool.documents.server, pool.name)
        except NoPoolError:
            text = "no pool yet. A run starts its own; to join one, give --join."
            yield name, Diagnosis("note", text)
        except CloudAgentsError as error:
            if isinstance(error, UnavailableError) and connection.private:
                yield (
                    name,
                    Diagnosis("note", "the embedded database is down, as it is between runs."),
                )
            else:
                yield name, Diagnosis("FAIL", " ".join(str(error).split()))

    def _device(self) -> Diagnosis:
        from cloud_agents.engine import devices  # The other checks need not wait for torch.

        device = devices.choose_device(self._config.agent_device)
        gigabytes = devices.memory(device) / 1e9
        text = f"{devices.hardware(device)}, {machine.cores()} cores, {gigabytes:.0f} GB"
        if (device.type, self._config.agent_device) == ("cpu", "auto") and shutil.which(
            "nvidia-smi"
        ):
            advice = "torch sees no GPU: check the driver and torch's CUDA build."
            return Diagnosis("note", f"{text}. {advice}")
        return Diagnosis("ok", text)

    def _memory(self) -> Diagnosis:
        """Judge the run with rows of `max_length`, since the data may not be on this machine."""
        from cloud_agents.engine.devices import choose_device
        from cloud_agents.engine.files import require_disk
        from cloud_agents.reporting.fit import describe_disk, fit
        from cloud_agents.training.loading import describe_model

        config, device = self._config, choose_device(self._config.agent_device)
        found = fit(*describe_model(config), config.max_length, device)
        text = f"an agent needs {upper_bound(found.needed)}, so {found.text}."
        text += f" Disk for the base: {describe_disk(found)}."
        require_disk(*found.disk)
        return Diagnosis("ok" if found.fits else "FAIL", text)

    def _disk(self) -> Diagnosis:
        places = {
            "output_dir": self._config.output_dir,
            "CLOUD_AGENTS_CACHE": machine.cache_folder(),
        }
        free, setting = min((machine.free_disk(path), setting) for setting, path in places.items())
        text = f"{free / 1e9:,.1f} GB free for {places[setting]}"
        if free >= LITTLE_DISK:
            return Diagnosis("ok", text)
        verdict: Literal["note", "FAIL"] = "note" if free >= NO_DISK else "FAIL"
        return Diagnosis(verdict, f"{text}. Make room, or point {setting} at a larger disk.")


def _versions() -> Diagnosis:
    for need in map(Requirement, requires("cloud-agents") or []):
        if need.marker is None and not need.specifier.contains(version(need.name), True):
            return Diagnosis(
                "FAIL", f"{need.name} is {version(need.name)}. Run: pip install '{need}'"
            )
    found = (
        f"{name} {version(name)}" for name in ("cloud-agents", "torch", "transformers", "peft")
    )
    return Diagnosis(
        "ok", f"Python {platform.python_version()}, {', '.join(found)}, protocol {PROTOCOL}"
    )


def _login(pool: Pool, connection: Connection) -> Diagnosis:
    if not isinstance(pool.documents, CouchDocuments):
        return Diagnosis("ok", f"{connection.url}, which needs none")
    role = "an admin" if "_admin" in pool.roles() else "an agent"
    couchdb = str(pool.documents.server.json("GET")["version"])
    text = f"{connection.user}, {role} of {pool.name} on CouchDB {couchdb} at {connection.url}"
    with suppress(MissingError):  # No run has made the pool yet.
        leader = CouchDBClient(pool, RetryPolicy(seconds=0)).get_leader()
        if leader and not leader.released:
            store = open_store(pool, leader)
            if leader.tensor_store in ("folder", "s3") and not store.areas(pool.name):
                return Diagnosis(
                    "FAIL", f"{connection.tensors} is not the run's. Check --tensor-store."
                )
    if is_loopback(connection.url):
        return Diagnosis("ok", text)
    if connection.url.startswith("http:"):
        return Diagnosis("note", f"{text}. Outside a trusted network, put TLS in front of it.")
    is_old = tuple(int(part) for part in couchdb.split(".")[:2]) < FIRST_CURRENT_COUCHDB
    if is_old and not pool.documents.server.ask_gateway(GATEWAY_PATH, "gateway"):
        return Diagnosis("note", f"{text}. That version is old for a network: use 3.5.")
    return Diagnosis("ok", text)


def _seconds(server: Server, method: str, *path: str, **options: object) -> float:
    began = time.perf_counter()
    server.request(method, *path, **options)
    return time.perf_counter() - began


def _round_trip(server: Server) -> Diagnosis:
    seconds = statistics.median(_seconds(server, "GET", "_up") for _ in range(5))
    text = f"{1e3 * seconds:.0f} ms"
    if seconds < SLOW_TRIP_SECONDS:
        return Diagnosis("ok", text)
    return Diagnosis("note", f"{text}. Raise global_batch_size, so that steps take seconds.")


def _bandwidth(server: Server, pool: str) -> Diagnosis:
    """Time the link. CouchDB ignores an unknown field and repeats a key, and stores neither."""
    padding = secrets.token_urlsafe(PROBE_BYTES)
    try:
        up = _seconds(server, "POST", pool, "_all_docs", json={"keys": [], "padding": padding})
    except MissingError:
        return Diagnosis("note", "not measured, since no run or invitation has made the pool yet.")
    down = max(_seconds(server, "POST", pool, "_all_docs", json={"keys": [padding]}) - up, up / 20)
    rates = [8 * len(padding) / seconds / 1e6 for seconds in (up, down)]
    text = f"about {rates[0]:,.0f} Mbit/s up and {rates[1]:,.0f} down, on one stream"
    if min(rates) >= SLOW_LINK_MBITS:
        return Diagnosis("ok", text)
    return Diagnosis("note", f"{text}. Train with lora, compression=int8 or mode=local.")
