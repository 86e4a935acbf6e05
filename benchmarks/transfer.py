"""How fast tensors go through the gateway, and as attachments."""

import subprocess
import time
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from statistics import median

import numpy as np
from harness import run_parts

from cloud_agents.launch.servers import ADMIN, free_port, running_pool
from cloud_agents.pool.address import Address
from cloud_agents.pool.connection import Connection
from cloud_agents.pool.pool import Pool
from cloud_agents.pool.retry import RetryPolicy
from cloud_agents.system import machine
from cloud_agents.tensor_ops import Flat
from cloud_agents.transport.chunks import CHUNK_BYTES
from cloud_agents.transport.codecs import CODECS
from cloud_agents.transport.stores import reachable_stores
from cloud_agents.transport.tensors import STREAMS, Tensors
from cloud_agents.transport.vectors import CodedVector
from tests.support.couchdb import couchdb_server

CHUNKS, REPEATS, PASSWORD = 32, 7, "benchmark"


def rate(function: Callable[..., object], *arguments: object) -> float:
    began = time.perf_counter()
    function(*arguments)
    return CHUNKS * CHUNK_BYTES / 1e6 / (time.perf_counter() - began)


def attachments(data: Path, folder: Path) -> None:
    """The two take turns, with the same chunk size and number of streams."""
    machine.keep_freed_memory()
    values = np.random.default_rng(0).random(CHUNKS * CHUNK_BYTES // 4, np.float32)
    (chunk := folder / "chunk").write_bytes(values[: CHUNK_BYTES // 4].tobytes())
    with couchdb_server(folder, PASSWORD) as url:
        login = Connection(url=url, pool="pool", user=ADMIN, password=PASSWORD)
        with closing(Pool.open(login)) as pool:
            tensors, rates = Tensors(reachable_stores(pool)["couchdb"], RetryPolicy()), []

            def curl(area: str, *flags: str) -> None:
                quiet = ["--no-progress-meter", "--fail", "--noproxy", "*"]
                quiet += ["--user", f"{ADMIN}:{PASSWORD}"]
                parallel = ["--parallel", "--parallel-immediate", "--parallel-max", str(STREAMS)]
                place = [f"{url}/{area}/curl-[1-{CHUNKS}]/chunk"]
                command = ["curl", *quiet, *parallel, *flags, *place]
                subprocess.run(command, check=True, stdout=subprocess.DEVNULL)

            upload = ["-H", "Content-Type: application/octet-stream", "-H", "Expect:", "-T", chunk]
            for area in (f"area-{number}" for number in range(REPEATS)):
                tensors.create_area(area)
                manifest = tensors.put(area, "warm", values)
                up, curl_up = rate(tensors.put, area, "ours", values), rate(curl, area, *upload)
                rates.append((up, rate(tensors.get, manifest, values), curl_up, rate(curl, area)))
                tensors.drop_area(area)
    up, down, curl_up, curl_down = map(median, zip(*rates, strict=True))
    shares = [median(each[n] / each[n + 2] for each in rates) for n in (0, 1)]
    print(f"up: {up:.0f} MB/s and curl {curl_up:.0f}; turn by turn, {shares[0]:.0%} of it")
    print(f"down: {down:.0f} MB/s and curl {curl_down:.0f}; turn by turn, {shares[1]:.0%} of it")


def gateway(data: Path, folder: Path) -> None:
    """With the hashes, as an agent moves weights and gradients."""
    machine.keep_freed_memory()
    flat, rates = Flat({"values": (CHUNKS * CHUNK_BYTES // 4,)}), []
    started = running_pool(folder, "pool", Address(port=free_port()))
    with started as (login, _), closing(Pool.open(login)) as pool:
        tensors = Tensors(reachable_stores(pool)["gateway"], RetryPolicy())
        for area in (f"area-{number}" for number in range(REPEATS)):
            tensors.create_area(area)
            coded = CodedVector.reserve(tensors, area, "a", len(flat), CODECS["none"])
            up = rate(coded.encode(flat).send, tensors)
            manifest = coded.send(tensors)
            coded.buffer.release()
            rates.append((up, rate(CodedVector.fetch, tensors, manifest, len(flat))))
            tensors.drop_area(area)
    print("up: {:.0f} MB/s, down: {:.0f} MB/s".format(*map(median, zip(*rates, strict=True))))


if __name__ == "__main__":
    run_parts(__doc__, gateway, attachments)
