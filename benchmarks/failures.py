"""What a death or a straggler costs, on the scratch workload."""

import importlib
import statistics
import subprocess
import time
from pathlib import Path

from harness import AGENT, COMMAND, Run, median_step, run_parts, scratch, step_seconds, tiny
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
    """One of two agents on Ray is killed again and again. Calm stretches lie between."""
    run = at_full_strength(Run(scratch(data) | ENDLESS, folder))
    before = watch(run, 20)
    for every, kills in ((60, 2), (15, 4)):
        stretches, returns = [], []
        for _ in range(kills):
            joined, first = run.log.read_text().count(" joined "), len(run.steps()) - 1
            run.processes(AGENT)[0].kill()
            killed = time.monotonic()
            run.wait_for(lambda n=joined: run.log.read_text().count(" joined ") > n, every=0.05)
            returns.append(time.monotonic() - killed)
            time.sleep(max(0, every - returns[-1]))
            stretches.append(run.steps()[first:])
        after = watch(run, 20)
        report_death("with Ray", before, max(stretches, key=lambda steps: max(step_seconds(steps))))
        kept, before = pace(before, after) / pace(*stretches), after
        print(f"a kill every {every} s keeps {kept:.0%}; back at work within {max(returns):.1f} s")
    run.stop()


def restarts(data: Path, folder: Path) -> None:
    """The disk that 2,000 steps leave, outside checkpoints and journals, by their starts."""
    for starts in (2, 20):
        config = tiny(data) | {"max_steps": 2000, "agents": 1}
        for number in range(1, starts):
            run = Run(config, folder / str(starts))
            run.wait_for_step(number * 2000 // starts)
            run.stop()
        (run := Run(config, folder / str(starts))).finish()
        files = [path for path in run.output.rglob("*") if path.suffix not in (".pt", ".jsonl")]
        print(f"{starts} starts: {sum(path.lstat().st_size for path in files) / 1e6:.1f} MB")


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
    run_parts(__doc__, silent, supervised, restarts, straggler)
