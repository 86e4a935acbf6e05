"""What the processes hold, by the size of a step and by the length of a run."""

import signal
import statistics
import time
from collections import Counter
from pathlib import Path

import psutil
from harness import AGENT, COUCHDB, Run, llama, median_step, run_parts, tiny

MB = 1e6


def peak(pid: int) -> float:
    status = Path(f"/proc/{pid}/status").read_text()
    return 1024 * int(status.partition("VmHWM:")[2].split()[0]) / MB


def jobs(data: Path, folder: Path) -> None:
    """Peaks with 25M weights, whose gradient is 100 MB, and with a model of next to none."""
    large = llama(data, layers=8, width=512, mlp=1376)
    for name, model, count in [
        ("tiny", tiny(data), 2),
        ("25M", large, 2),
        ("25M", large, 20),
    ]:
        batch = {"max_length": 64, "batch_size": 2, "jobs_per_step": count, "max_steps": 9999}
        run = Run(model | batch, folder / f"{name}-{count}")
        run.wait_for_step(6)
        agent = max(peak(process.pid) for process in run.processes(AGENT))
        coordinator = peak(run.process.pid)
        run.stop()
        print(f"{name}, {count} jobs: coordinator {coordinator:.0f} MB, agent {agent:.0f} MB")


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
    run_parts(__doc__, jobs, length)
