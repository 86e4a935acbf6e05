"""A model of 308M weights: the memory of each role, and the speed of each strategy."""

from pathlib import Path

import psutil
import torch
from harness import Config, Run, llama, peak, run_parts

from cloud_agents.config import load_settings
from cloud_agents.training.loading import load_run

STEPS = 2
JOB = {"max_length": 32, "batch_size": 4, "jobs_per_step": 1, "max_steps": 999, "agents": 0}
STRATEGIES = ("single", "fsdp", "pipeline")


def measure(config: Config, strategy: str, folder: Path) -> tuple[float, float, float, float]:
    """Peak MB of the largest rank, of the agent and of the coordinator, and tokens a second."""
    run = Run(config | JOB, folder)
    run.add_agent(*([] if strategy == "single" else ["--devices", "2", "--parallel", strategy]))
    run.wait_for_step(STEPS)
    agent = psutil.Process(run.agents[0].pid)
    peaks = max(peak(p.pid) for p in agent.children() or [agent]), peak(agent.pid)
    coordinator, computed = peak(run.process.pid), run.jobs()[1:]
    run.kill()
    seconds = sum(job["compute"] for job in computed)
    return *peaks, coordinator, len(computed) * run.steps()[0]["tokens"] / seconds


def compare(large: Config, small: Config, folder: Path) -> None:
    """The bare process is the same one with a model of next to no weights."""
    source = load_run(load_settings(large | JOB)).fingerprint.source
    trained = sum(torch.Size(shape).numel() for shape in source.layout.values())
    print(f"{trained:,} trained and {source.frozen_weights:,} frozen weights")
    single = None
    for strategy in STRATEGIES:
        bare = measure(small, strategy, folder / f"bare-{strategy}")
        *peaks, speed = measure(large, strategy, folder / strategy)
        rank, agent, coordinator = (a - b for a, b in zip(peaks, bare, strict=False))
        single = single or rank
        print(
            f"{strategy}: a rank has {rank:.0f} MB above {bare[0]:.0f} ({rank / single:.2f}), "
            f"the agent {agent:.0f} MB, {speed:.1f} tokens/s of compute; the coordinator has "
            f"{coordinator:.0f} MB above {bare[2]:.0f}, "
            f"{1e6 * coordinator / trained:.1f} bytes a weight"
        )


def full(data: Path, folder: Path) -> None:
    compare(llama(data, 24, width=1024, mlp=2816), llama(data, 2, width=32, mlp=64), folder)


if __name__ == "__main__":
    run_parts(__doc__, full)
