"""What a step costs beyond its compute, and how long a start and `--help` take."""

import argparse
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

import torch
from harness import COMMAND, DATA_HELP, Config, Run, chat, median_step, scratch, tiny

from cloud_agents.config import load_settings
from cloud_agents.training.inputs import Inputs


def median_seconds(function, times: int) -> float:
    found = []
    for _ in range(times):
        start = time.perf_counter()
        function()
        found.append(time.perf_counter() - start)
    return statistics.median(found)


def job_seconds(config: Config) -> float:
    """One job's compute. A step's two jobs run side by side."""
    inputs = Inputs.load(load_settings(config))
    replica, share = inputs.replica(torch.device("cpu"), 1), inputs.plan.jobs_for(range(1, 2))[0]
    return median_seconds(lambda: replica.compute(share.rows, 2, share.seed, train=True), 200)


def start_seconds(config: Config, folder: Path) -> float:
    """From the command to the moment when both agents are at work on the first step."""
    run = Run(config, folder)
    run.wait_for(lambda: run.log.read_text().count(" joined ") == 2, every=0.05)
    seconds = time.monotonic() - run.started
    run.stop()
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help=DATA_HELP)
    data = parser.parse_args().data
    config = tiny(data) | {"max_steps": 300}
    compute = job_seconds(config)
    with tempfile.TemporaryDirectory() as folder:
        for store in ("auto", "couchdb"):
            run = Run(config | {"tensor_store": store}, Path(folder, store))
            run.finish()
            step = median_step(run.steps()[20:])
            print(f"tensor_store={store}: a step takes {1e3 * step:.0f} ms, ", end="")
            print(f"{1e3 * (step - compute):.0f} ms beyond its compute", flush=True)
        for workload in (scratch, chat):
            Inputs.load(load_settings(workload(data)))  # Fills the caches.
            seconds = start_seconds(workload(data), Path(folder, workload.__name__))
            print(f"warm start of {workload.__name__}: {seconds:.1f} s", flush=True)
    help_ = median_seconds(lambda: subprocess.run([*COMMAND, "--help"], capture_output=True), 5)
    print(f"--help: {help_:.2f} s")


if __name__ == "__main__":
    main()
