"""Times on a home connection: 20 Mbit/s each way, with a round trip of 50 ms."""

import subprocess
import time
from pathlib import Path
from urllib.parse import urlsplit

from harness import COMMAND, Config, Run, ddp, run_parts, shakespeare, step_seconds
from link import Host, slow_hosts

from cloud_agents.pool.connection import Connection

STEPS = 2000
HOOKS = {"DDP": [], "DDP, fp16": ["--hook", "fp16"], "DDP, PowerSGD": ["--hook", "powersgd"]}
TIMED_STEPS = {"DDP": 40, "DDP, fp16": 60, "DDP, PowerSGD": 150}
NO_EVALUATION = {"eval_fraction": 0, "eval_steps": None}


def ddp_step(config: Config, flags: list[str], steps: int) -> float:
    with slow_hosts(1) as (middle, [end]):
        meeting = [f"MASTER_ADDR={middle.address}", "MASTER_PORT=29500", "GLOO_SOCKET_IFNAME=eth0"]
        hosts = [
            [*host.prefix, "env", f"RANK={n}", *meeting] for n, host in enumerate((middle, end))
        ]
        lines = ddp(config | NO_EVALUATION | {"max_steps": steps}, *flags, hosts=hosts)
    return sum(step_seconds(lines[4:])) / (steps - 5)


def invite(run: Run, middle: Host) -> str:
    port = urlsplit(run.wait_for(lambda: Connection.read(run.output)).url).port
    words = [
        "invite",
        "far",
        "--url",
        f"https://{middle.address}:{port}",
        f"output_dir={run.output}",
    ]
    return subprocess.check_output([*middle.prefix, *COMMAND, *words], text=True).strip()


def on_the_link(config: Config, folder: Path, seconds: float) -> tuple[float, float]:
    """Return a step's seconds with two agents, and the share of the time in which they compute."""
    settings = config | NO_EVALUATION | {"agents": 0, "open_to_lan": True, "max_steps": 10**6}
    with slow_hosts(2) as (middle, ends):
        run = Run(settings, folder, middle.prefix)
        token = invite(run, middle)
        for end in ends:
            run.add_agent("--join", token, command=[*end.prefix, *COMMAND, "agent"])
        run.wait_for(lambda: run.log.read_text().count(" joined ") == len(ends))
        span = config.get("local_steps", 1)
        run.wait_for_step(len(run.steps()) + 3 * span)
        first = run.steps()[-1]
        time.sleep(seconds)
        last = run.steps()[-1]
        run.stop()
    jobs = [job for job in run.jobs() if first["elapsed"] < job["at"] <= last["elapsed"]]
    elapsed, computing = last["elapsed"] - first["elapsed"], sum(job["compute"] for job in jobs)
    return elapsed / (last["step"] - first["step"]), computing / elapsed / len(ends)


def race(data: Path, folder: Path) -> None:
    """To the loss that DDP has after 2,000 steps. Losses are found on the fast local path."""
    config, goal = shakespeare(data), None
    for name, flags in HOOKS.items():
        loss = ddp(config, *flags)[-1]["eval_loss"]
        goal = goal or loss
        step = ddp_step(config, flags, TIMED_STEPS[name])
        print(f"{name}: {step:.3f} s a step, {STEPS * step:.0f} s to a loss of {loss:.4f}")
    config = shakespeare(data, "slow-link")
    for steps in (1600, 2000, 3000):
        summary = Run(config | {"max_steps": steps}, folder / str(steps)).finish()
        print(f"local: a loss of {summary['eval_loss']:.4f} in {steps} steps")
        if summary["eval_loss"] <= goal:
            break
    step, share = on_the_link(config, folder / "link", 60)
    print(f"local: {step:.3f} s a step, {steps * step:.0f} s in all, agents compute {share:.0%}")


def in_step(data: Path, folder: Path) -> None:
    ways = {"sync": {}, "int8, overlap": {"compression": "int8", "overlap": True}}
    for name, settings in ways.items():
        step, share = on_the_link(shakespeare(data) | settings, folder / name, 40)
        loss = Run(shakespeare(data) | settings, folder / f"{name}-whole").finish()["eval_loss"]
        print(f"{name}: {step:.3f} s a step, agents compute {share:.0%}, a loss of {loss:.4f}")


if __name__ == "__main__":
    run_parts(__doc__, race, in_step)
