"""What the processes hold, by the size of a step and by the length of a run."""

import signal
import statistics
import time
from collections import Counter
from pathlib import Path

import psutil
from harness import AGENT, COUCHDB, MB, Run, median_step, peak, run_parts, tiny, wide

from cloud_agents.transport.store_folder import BUFFERS, tiers_of


def jobs(data: Path, folder: Path) -> None:
    """Peaks with 25M weights, whose gradient is 100 MB, above those with next to none."""
    ways = {
        "tiny": tiny(data),
        "sync": {},
        "sync, 20 jobs": {"jobs_per_step": 20},
        "overlap": {"overlap": True},
        "int8": {"compression": "int8"},
        "local": {"mode": "local", "local_steps": 2},
        "async": {"mode": "async"},
    }
    weights, empty = 25.44, 0.0
    for name, settings in ways.items():
        run = Run(wide(data) | {"max_steps": 9999} | settings, folder / name)
        run.wait_for_step(10)
        agent = max(peak(process.pid) for process in run.processes(AGENT))
        coordinator, twin = peak(run.process.pid), tiers_of(run.output / "database/tensors")[0]
        store = sum(map(size, (twin / BUFFERS).iterdir())) / MB
        run.stop()
        empty = empty or coordinator
        print(
            f"{name}: coordinator {coordinator:.0f} MB, {(coordinator - empty) / weights:.1f} "
            f"bytes a weight, agent {agent:.0f} MB, store {store:.0f} MB"
        )


def gateway(data: Path, folder: Path) -> None:
    """With two joined agents that move 100 MB each way in a step. `scale.py` has a hundred."""
    run = Run(wide(data) | {"agents": 0, "max_steps": 9999}, folder)
    run.join(2)
    run.wait_for_step(30)
    print(f"the gateway: {peak(run.gateway().pid):.0f} MB")
    run.stop()


def length(data: Path, folder: Path) -> None:
    """A run at steps 1,900 to 2,000 beside one at steps 100 to 200, both on attachments.

    They are measured at the same moment, since a shared machine's speed drifts over minutes.
    """
    config = tiny(data) | {"tensor_store": "couchdb", "max_steps": 9999}
    old = Run(config, folder / "old")
    old.wait_for_step(1880)
    old.process.send_signal(signal.SIGSTOP)
    young = Run(config, folder / "young")
    young.wait_for_step(90)
    old.process.send_signal(signal.SIGCONT)

    runs, largest = {200: young, 2000: old}, Counter()
    while any(len(run.steps()) < end for end, run in runs.items()):
        for end, run in runs.items():
            files = (run.output / "database/data").rglob("*-tensors-*.couch")
            largest[end] = max(largest[end], sum(map(size, files)) / MB)
        time.sleep(0.5)
    for end, run in runs.items():
        family = {"coordinator": [psutil.Process(run.process.pid)]}
        family |= {"agent": run.processes(AGENT), "CouchDB": run.processes(COUCHDB)}
        held = (
            f"{name} {statistics.mean(p.memory_info().rss for p in processes) / MB:.0f} MB"
            for name, processes in family.items()
        )
        step = 1e3 * median_step(run.steps()[end - 100 : end])
        print(f"step {end}: {step:.0f} ms a step, tensors up to {largest[end]:.0f} MB,", *held)
        run.stop()


def size(path: Path) -> int:
    try:
        return path.stat().st_size
    except FileNotFoundError:
        return 0


if __name__ == "__main__":
    run_parts(__doc__, jobs, gateway, length)
