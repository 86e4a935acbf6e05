"""Tokens a second, ours and torch DDP's, on the same cores, rows and precision."""

import argparse
import statistics
import tempfile
from pathlib import Path

from harness import DATA_HELP, Config, Run, chat, ddp, scratch, step_seconds, tokens_per_second

# The workload, its steps, and how many of them are left out as warm-up.
WORKLOADS = {"chat": (chat, 6, 1), "scratch": (scratch, 35, 5)}


def ours(config: Config) -> list[dict]:
    with tempfile.TemporaryDirectory() as folder:
        run = Run(config, Path(folder))
        run.finish()
        return run.steps()


CONTENDERS = {
    "ddp": ddp,
    "folder": ours,
    "attachments": lambda config: ours(config | {"tensor_store": "couchdb"}),
    "ddp-tuned": lambda config: ddp(config, "--tuned"),
    "bf16": lambda config: ours(config | {"precision": "bf16"}),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help=DATA_HELP)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--only", nargs="+", choices=CONTENDERS, default=list(CONTENDERS))
    arguments = parser.parse_args()
    for name in arguments.workloads:
        workload, steps, warm_up = WORKLOADS[name]
        config = workload(arguments.data) | {"max_steps": steps}
        first = None
        for contender in arguments.only:
            lines = CONTENDERS[contender](config)[warm_up - 1 :]
            rate = tokens_per_second(lines)
            first = first or rate
            loss = f"  last loss {lines[-1]['loss']:.4f}" if "loss" in lines[-1] else ""
            print(
                f"{name:8}{contender:14}{statistics.mean(step_seconds(lines)):7.2f} s a step"
                f"{rate:9.1f} tokens/s{rate / first:6.2f} x {arguments.only[0]}{loss}",
                flush=True,
            )


if __name__ == "__main__":
    main()
