"""What a death or a straggler costs, on the scratch workload."""

import importlib
import statistics
import subprocess
import time
from pathlib import Path

from harness import AGENT, COMMAND, Run, median_step, run_parts, scratch, step_seconds
from sleepy import slowed

from cloud_agents.agent.agent import Agent
from cloud_agents.agent.options import AgentOptions
from cloud_agents.engine.replica import Replica
from cloud_agents.pool.connection import Connection
from cloud_agents.pool.pool import Pool

ENDLESS = {"max_steps": 10**6, "steps_per_epoch": 10**6}
LEASE = 15


def at_full_strength(run: Run) -> Run:
    run.wait_for(lambda: run.log.read_text().count(" joined ") >= 2)
    run.wait_for_step(len(run.steps()) + 5)
    return run


def watch(run: Run, seconds: float) -> list[dict]:
    first = len(run.steps()) - 1
    time.sleep(seconds)
    return run.steps()[first:]


def pace(*stretches: list[dict]) -> float:
    return statistics.mean(seconds for steps in stretches for seconds in step_seconds(steps))


def report_death(name: str, calm: list[dict], after: list[dict]) -> None:
    step, longest = median_step(calm), max(step_seconds(after))
    print(f"{name}: a calm step takes {step:.2f} s, the longest after the kill {longest:.2f} s")


def silent(data: Path, folder: Path) -> None:
    """An agent without Ray is killed, so only its silence tells."""
    run = Run(scratch(data) | ENDLESS | {"agents": 0}, folder)
    run.wait_for(lambda: "Waiting for an agent" in run.log.read_text())
    command = [*COMMAND, "agent", f"output_dir={run.output}", "--threads", "1"]
    agents = [subprocess.Popen(command, stderr=subprocess.DEVNULL) for _ in range(2)]
    try:
        calm = watch(at_full_strength(run), 8)
        agents[0].kill()
        after, alone = watch(run, LEASE + 3), watch(run, 8)
        report_death("without Ray", calm, after)
        lost = sum(step_seconds(after)) - pace(alone) * (len(after) - 1)
        print(f"without Ray: {lost:.1f} s lost in all, beyond having one agent fewer", flush=True)
    finally:
        for agent in agents:
            agent.kill()
        run.stop()


def supervised(data: Path, folder: Path) -> None:
    """One of two agents on Ray is killed every minute. Calm stretches lie on both sides."""
    run = at_full_strength(Run(scratch(data) | ENDLESS, folder))
    calm, minutes = [watch(run, 30)], []
    for _ in range(3):
        run.processes(AGENT)[0].kill()
        minutes.append(watch(run, 60))
    calm.append(watch(run, 30))
    run.stop()
    report_death("with Ray", calm[0], max(minutes, key=lambda steps: max(step_seconds(steps))))
    print(f"a kill every minute keeps {pace(*calm) / pace(*minutes):.0%} of the calm throughput")


class Sleepy(Replica):
    compute = slowed(Replica.compute, 10)


def straggler(data: Path, folder: Path) -> None:
    """A third agent, ten times slower, joins twice. As a newcomer it costs the most."""
    importlib.import_module("transformers.models.llama.modeling_llama")  # Not while we measure.
    run = at_full_strength(Run(scratch(data) | ENDLESS, folder))
    options, without, beside = AgentOptions(name="slow", threads=1), [], []
    for _ in range(2):
        without.append(watch(run, 20))
        agent = Agent(Pool.open(Connection.read(run.output)), options, build=Sleepy.build)
        agent.start()
        beside.append(watch(run, 45))
        agent.leave()
    without.append(watch(run, 20))
    run.stop()
    print(f"an agent ten times slower costs {pace(*beside) / pace(*without) - 1:.0%}")


if __name__ == "__main__":
    run_parts(__doc__, silent, supervised, straggler)
