"""Tokens a second, ours and torch DDP's, on the same cores, rows and precision."""

import os
from collections.abc import Callable
from pathlib import Path
from statistics import mean, median

import harness
from harness import Config, Run, ddp, run_parts, step_seconds, tokens_per_second

ROUNDS = int(os.environ.get("ROUNDS", 3))

Contender = Callable[[Config, Path], list[dict]]


def ours(config: Config, folder: Path) -> list[dict]:
    (run := Run(config, folder)).finish()
    return run.steps()


def joined(config: Config, folder: Path) -> list[dict]:
    """The agents have only a token, and use the gateway. Timing starts once all have joined."""
    run = Run(config | {"agents": 0, "max_steps": 10**4}, folder)
    run.join(2)
    first = len(run.steps())
    run.wait_for_step(last := first + config["max_steps"])
    run.stop()
    return run.steps()[first:last]


CONTENDERS: dict[str, Contender] = {
    "ddp": lambda config, _: ddp(config),
    "one machine": ours,
    "joined": joined,
}


def race(
    config: Config,
    folder: Path,
    warm_up: int,
    contenders: dict[str, Contender],
) -> None:
    """They take turns, since the machine's speed drifts. Each is compared with the first."""
    rates: dict[str, list[float]] = {name: [] for name in contenders}
    for turn in range(1, ROUNDS + 1):
        for name, contender in contenders.items():
            lines = contender(config, folder / f"{name}-{turn}")[warm_up - 1 :]
            rates[name].append(tokens_per_second(lines))
            loss = f", last loss {lines[-1]['loss']:.4f}" if "loss" in lines[-1] else ""
            print(f"round {turn}, {name}: {mean(step_seconds(lines)):.3f} s a step{loss}")
    first, *_ = rates.values()
    for name, own in rates.items():
        ratios = [rate / peer for rate, peer in zip(own, first, strict=True)]
        spread = f"({min(ratios):.2f} to {max(ratios):.2f})"
        print(f"{name:14}{median(own):9.1f} tokens/s{median(ratios):6.2f} x {spread}")


def chat(data: Path, folder: Path) -> None:
    peers = {name: CONTENDERS[name] for name in ("ddp", "one machine")}
    peers["ddp-tuned"] = lambda config, _: ddp(config, "--tuned")
    peers["trl"] = lambda config, _: harness.trl(config)[1:]
    race(harness.chat(data) | {"max_steps": 7}, folder, 2, peers)


def scratch(data: Path, folder: Path) -> None:
    race(harness.scratch(data) | {"max_steps": 35}, folder, 5, CONTENDERS)


def wide(data: Path, folder: Path) -> None:
    race(harness.wide(data) | {"max_steps": 35}, folder, 5, CONTENDERS)


if __name__ == "__main__":
    run_parts(__doc__, chat, scratch, wide)
