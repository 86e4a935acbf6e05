"""What a step costs beyond its compute, and how long a start and `--help` take."""

import random
import statistics
import subprocess
import time
from contextlib import closing
from pathlib import Path

import torch
from harness import COMMAND, Config, Run, chat, median_step, run_parts, scratch, tiny

from cloud_agents.config import load_settings
from cloud_agents.couchdb_client import CouchDBClient
from cloud_agents.pool.connection import Connection
from cloud_agents.pool.couch import VIEWS
from cloud_agents.pool.pool import Pool
from cloud_agents.training.loading import load_run


def median_seconds(function, times: int) -> float:
    found = []
    for _ in range(times):
        start = time.perf_counter()
        function()
        found.append(time.perf_counter() - start)
    return statistics.median(found)


def job_seconds(config: Config) -> float:
    """One job's compute. A step's two jobs run side by side."""
    plan, fingerprint, _ = load_run(load_settings(config))
    replica = fingerprint.source.replica(torch.device("cpu"), 1, plan.objective().loss)
    request = plan.split(1).request("gradient_computation", 1).merged(range(1))
    return median_seconds(lambda: replica.perform(request), 200)


def start_seconds(config: Config, folder: Path) -> float:
    """From the command to the moment when both agents are at work on the first step."""
    run = Run(config, folder)
    run.wait_for(lambda: run.log.read_text().count(" joined ") == 2, every=0.05)
    seconds = time.monotonic() - run.started
    run.stop()
    return seconds


def step(data: Path, folder: Path) -> None:
    config = tiny(data) | {"max_steps": 300}
    compute = job_seconds(config)
    for store in ("auto", "couchdb"):
        run = Run(config | {"tensor_store": store}, folder / store)
        run.finish()
        seconds = median_step(run.steps()[20:])
        print(f"tensor_store={store}: a step takes {1e3 * seconds:.0f} ms, ", end="")
        print(f"{1e3 * (seconds - compute):.0f} ms beyond its compute")


def views(data: Path, folder: Path) -> None:
    """In one run the views are taken out and put back about every second, so that drift cancels.

    The spells differ in length, lest work that comes at fixed times fall always on one side.
    """
    run = Run(tiny(data) | {"max_steps": 10**6}, folder)
    run.wait_for_step(50)
    with closing(Pool.open(Connection.read(run.output))) as pool:
        documents, design, ratios = pool.documents, VIEWS["jobs"], []
        database = CouchDBClient(pool).database

        def pace() -> float:
            first = len(run.steps()) + 2
            time.sleep(random.uniform(0.6, 1.2))
            return median_step(run.steps()[first:])

        for _ in range(250):
            with_views = pace()
            documents.put(database, documents.get(database, design["_id"]) | {"_deleted": True})
            ratios.append(with_views / pace())
            documents.add(database, [design])
    run.stop()
    error = statistics.stdev(ratios) / len(ratios) ** 0.5
    print(f"the views slow a step by {statistics.median(ratios) - 1:.1%}, give or take {error:.1%}")


def start(data: Path, folder: Path) -> None:
    for workload in (scratch, chat):
        load_run(load_settings(workload(data)))  # Fills the caches.
        seconds = start_seconds(workload(data), folder / workload.__name__)
        print(f"warm start of {workload.__name__}: {seconds:.1f} s")
    help_ = median_seconds(lambda: subprocess.run([*COMMAND, "--help"], capture_output=True), 5)
    print(f"--help: {help_:.2f} s")


if __name__ == "__main__":
    run_parts(__doc__, step, views, start)
