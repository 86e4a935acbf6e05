"""Tokens a second, ours and torch DDP's, on the same cores, rows and precision."""

import statistics
from collections.abc import Callable
from pathlib import Path

import harness
from harness import Config, Run, ddp, run_parts, step_seconds, tokens_per_second

Contender = Callable[[Config, Path], list[dict]]


def ours(**changes: str) -> Contender:
    def steps(config: Config, folder: Path) -> list[dict]:
        run = Run(config | changes, folder)
        run.finish()
        return run.steps()

    return steps


CONTENDERS: dict[str, Contender] = {
    "ddp": lambda config, _: ddp(config),
    "folder": ours(),
    "attachments": ours(tensor_store="couchdb"),
    "ddp-tuned": lambda config, _: ddp(config, "--tuned"),
}


def race(config: Config, folder: Path, warm_up: int, contenders: dict[str, Contender]) -> None:
    """Each is compared with the first."""
    first = None
    for name, contender in contenders.items():
        lines = contender(config, folder / name)[warm_up - 1 :]
        seconds, rate = statistics.mean(step_seconds(lines)), tokens_per_second(lines)
        first = first or rate
        loss = f"  last loss {lines[-1]['loss']:.4f}" if "loss" in lines[-1] else ""
        print(f"{name:14}{seconds:7.2f} s a step{rate:9.1f} tokens/s{rate / first:6.2f} x{loss}")


def chat(data: Path, folder: Path) -> None:
    race(harness.chat(data) | {"max_steps": 6}, folder, 1, CONTENDERS)


def scratch(data: Path, folder: Path) -> None:
    race(harness.scratch(data) | {"max_steps": 35}, folder, 5, CONTENDERS)


def bf16(data: Path, folder: Path) -> None:
    precisions = {name: ours(precision=name) for name in ("fp32", "bf16")}
    race(harness.chat(data) | {"max_steps": 6}, folder, 1, precisions)


if __name__ == "__main__":
    run_parts(__doc__, chat, scratch, bf16)
