"""Tokens a second, ours and torch DDP's, on the same cores, rows and precision.

If EARLIER names a checkout of another version, that runs too, on one machine.
LEFT_OUT names contenders that do not run, with commas between them.
"""

import os
import time
from collections.abc import Callable
from pathlib import Path
from statistics import mean, median

import harness
import yaml
from harness import MB, Config, Run, ddp, run_parts, step_seconds, tokens_per_second

from cloud_agents.checkpoints.journal import LEDGER, read_journal

ROUNDS = int(os.environ.get("ROUNDS", 3))
LEFT_OUT = os.environ.get("LEFT_OUT", "").split(",")

Contender = Callable[[Config, Path], list[dict]]


def ours(*host: str, **changes: object) -> Contender:
    def steps(config: Config, folder: Path) -> list[dict]:
        run = Run(config | changes, folder, host)
        run.finish()
        return run.steps()

    return steps


def joined() -> Contender:
    """The agents have only a token, and use the gateway. Timing starts once all have joined."""

    def steps(config: Config, folder: Path) -> list[dict]:
        run = Run(config | {"agents": 0, "max_steps": 10**4}, folder)
        run.join(2)
        first = len(run.steps())
        run.wait_for_step(last := first + config["max_steps"])
        run.stop()
        return run.steps()[first:last]

    return steps


CONTENDERS: dict[str, Contender] = {
    "ddp": lambda config, _: ddp(config),
    "one machine": ours(),
    "joined": joined(),
    "ddp-tuned": lambda config, _: ddp(config, "--tuned"),
}
if earlier := os.environ.get("EARLIER"):
    CONTENDERS["earlier"] = ours("env", f"PYTHONPATH={earlier}")


def race(
    config: Config,
    folder: Path,
    warm_up: int,
    contenders: dict[str, Contender],
    rounds: int = ROUNDS,
) -> None:
    """They take turns, since the machine's speed drifts. Each is compared with the first."""
    contenders = {name: each for name, each in contenders.items() if name not in LEFT_OUT}
    rates: dict[str, list[float]] = {name: [] for name in contenders}
    for turn in range(1, rounds + 1):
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
    peers = CONTENDERS | {"trl": lambda config, _: harness.trl(config)[1:]}
    race(harness.chat(data) | {"max_steps": 7}, folder, 2, peers)


def scratch(data: Path, folder: Path) -> None:
    race(harness.scratch(data) | {"max_steps": 35}, folder, 5, CONTENDERS)


def wide(data: Path, folder: Path) -> None:
    race(harness.wide(data) | {"max_steps": 35}, folder, 5, CONTENDERS)


def recipes(data: Path, folder: Path) -> None:
    """Each version runs its own copy of each recipe. It needs EARLIER."""
    roots = {"earlier": Path(os.environ["EARLIER"]), "now": Path(__file__).parents[1]}
    own_rows = {"data": str(data / "gsm8k-train.jsonl"), "eval_fraction": 0, "max_steps": 3}

    def recipe(root: Path, name: str) -> Contender:
        def steps(changes: Config, place: Path) -> list[dict]:
            text = (root / f"config/{name}.yaml").read_text().replace("config/", f"{root}/config/")
            config = yaml.safe_load(text) | changes | {"show_answers": 0}
            run = Run(config, place, ("env", f"PYTHONPATH={root}"))
            run.finish()
            peak = max(line["memory"]["agent"] for line in read_journal(run.output / LEDGER))
            print(
                f"{time.monotonic() - run.started:.0f} s in all, an agent's peak {peak / MB:.0f} MB"
            )
            return run.steps()

        return steps

    for name in os.environ.get("RECIPES", "train,tools,dpo,grpo,full").split(","):
        print(f"## {name}")
        contenders = {version: recipe(root, name) for version, root in roots.items()}
        race(own_rows if name == "full" else {}, folder / name, 1, contenders)


def bf16(data: Path, folder: Path) -> None:
    precisions = {name: ours(precision=name) for name in ("fp32", "bf16")}
    race(harness.chat(data) | {"max_steps": 6}, folder, 1, precisions)


if __name__ == "__main__":
    run_parts(__doc__, chat, scratch, wide, recipes, bf16)
