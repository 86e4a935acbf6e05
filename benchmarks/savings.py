"""What each way of saving bytes costs in loss. Neither depends on the link, so there is none."""

import math
import os
import statistics
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from harness import SLEEPY, Config, Run, recipe, run_parts, shakespeare

from cloud_agents.checkpoints.store import CheckpointStore
from cloud_agents.system import machine

PLAIN = {"agents": 0, "embedded_database": "sqlite", "precision": "fp32", "eval_steps": None}
PYTHIA = os.environ.get("PYTHIA", "EleutherAI/pythia-14m")


def measure(config: Config, folder: Path, slowness: tuple[int, ...]) -> tuple[float, int]:
    """The evaluation loss, and the bytes without each agent's first download."""
    run = Run(config | PLAIN, folder)
    for factor in slowness:
        run.add_agent(command=[*SLEEPY, str(factor)])
    summary = run.finish()
    weights = sum(
        map(math.prod, CheckpointStore(run.output).peek().fingerprint.source.layout.values())
    )
    moved = summary["bytes_up"] + summary["bytes_down"] - 4 * weights * len(slowness)
    print(f"  {folder.name}: loss {summary['eval_loss']:.4f}, {moved / 1e6:,.1f} MB")
    return summary["eval_loss"], moved


def compare(
    folder: Path, configs: dict[str, Config], seeds: int = 1, slowness: tuple[int, ...] = (1, 1)
) -> None:
    """The first is the baseline."""
    with ThreadPoolExecutor(max(1, machine.cores() // 2)) as lanes:
        runs = {
            name: [
                lanes.submit(measure, config | {"seed": seed}, folder / f"{name}-{seed}", slowness)
                for seed in range(seeds)
            ]
            for name, config in configs.items()
        }
    first = None
    for name, each in runs.items():
        loss, moved = map(statistics.mean, zip(*(run.result() for run in each), strict=True))
        first = first or (loss, moved)
        gap, fewer = loss / first[0] - 1, first[1] / moved
        print(f"{name}: loss {loss:.4f} ({gap:+.2%}), {fewer:.2f} times fewer bytes")


def local(data: Path, folder: Path) -> None:
    configs = {"sync": shakespeare(data), "local": recipe("slow-link", data)}
    four = {"global_batch_size": 24, "batch_size": 6, "jobs_per_step": 4}
    compare(folder, {name: each | four for name, each in configs.items()}, seeds=3)


def int8(data: Path, folder: Path) -> None:
    config = shakespeare(data)
    compare(folder, {"fp32": config, "int8": config | {"compression": "int8"}})


def overlap(data: Path, folder: Path) -> None:
    ways = {"300 steps": (shakespeare(data) | {"max_steps": 300}, 2), "LoRA": (lora(data), 1)}
    for name, (config, seeds) in (ways | {"2,000 steps": (shakespeare(data), 1)}).items():
        compare(folder, {name: config, f"{name}, overlap": config | {"overlap": True}}, seeds)


def lora(data: Path) -> Config:
    config = {"model_id": PYTHIA, "lora": True, "data": str(data / "tinyshakespeare.txt")}
    config |= {"max_length": 64, "batch_size": 6, "max_steps": 200, "warmup_steps": 10}
    return config | {"learning_rate": 2e-3}


def fine_tune(data: Path, folder: Path) -> None:
    config = lora(data)
    local = config | {"mode": "local", "compression": "int4"}
    compare(
        folder, {"lora": config, "lora-int8": config | {"compression": "int8"}, "lora-local": local}
    )


def unequal(data: Path, folder: Path) -> None:
    """One agent is four times slower than the other."""
    configs = {"sync": shakespeare(data), "async": shakespeare(data) | {"mode": "async"}}
    compare(folder, configs, slowness=(1, 4))


if __name__ == "__main__":
    run_parts(__doc__, local, int8, overlap, fine_tune, unequal)
