"""The standing pool: what TLS costs, the gap between a sweep's runs, idling, and growth.

If KEEP names a new folder, the sweep's runs are moved there.
"""

import os
import subprocess
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from statistics import median

import harness
import psutil
import yaml
from harness import COMMAND, MB, Config, Run, run_parts
from speed import joined, race

from cloud_agents.agent.agent import Agent
from cloud_agents.agent.options import AgentOptions
from cloud_agents.launch.servers import free_port
from cloud_agents.pool.connection import Connection
from cloud_agents.pool.discovery import standing_pool
from cloud_agents.pool.pool import Pool
from cloud_agents.transport.store_folder import tiers_of

QUIET = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}


@contextmanager
def started(*words: object) -> Iterator[subprocess.Popen]:
    with subprocess.Popen([*COMMAND, *map(str, words)], **QUIET) as process:
        try:
            yield process
        finally:
            process.terminate()


@contextmanager
def pool_in(folder: Path) -> Iterator[tuple[list[psutil.Process], str]]:
    """Yield the pool's processes and a token."""
    os.environ["CLOUD_AGENTS_HOME"] = str(folder / "home")
    with started("pool", "--port", free_port()) as process:
        while not standing_pool():
            time.sleep(0.1)
        token = subprocess.check_output([*COMMAND, "invite", "a"], stderr=subprocess.DEVNULL)
        own = psutil.Process(process.pid)
        yield [own, *own.children(recursive=True)], token.decode()


def over_tls(config: Config, folder: Path) -> list[dict]:
    with pool_in(folder) as (_, token), ExitStack() as stack:
        for _ in range(2):
            stack.enter_context(started("agent", "--threads", 1, "--join", token))
        run = Run(config | {"agents": 0, "max_steps": 10**4}, folder)
        run.wait_for(lambda: run.log.read_text().count(" joined (") == 2)
        first = len(run.steps())
        run.wait_for_step(last := first + config["max_steps"])
        run.stop()
    return run.steps()[first:last]


def tls(data: Path, folder: Path) -> None:
    for work in (harness.scratch, harness.wide):
        print(work.__name__)
        ways = {"in the clear": joined(), "over TLS": over_tls}
        race(work(data) | {"max_steps": 20}, folder / work.__name__, 4, ways)


def idle(data: Path, folder: Path) -> None:
    def seconds() -> float:
        return sum(sum(process.cpu_times()[:2]) for process in family if process.is_running())

    with pool_in(folder) as (family, token), ExitStack() as stack:
        for _ in range(10):
            agent = Agent(Pool.open(Connection.from_token(token)), AgentOptions())
            agent.start()
            stack.callback(agent.leave)
        time.sleep(10)
        before = seconds()
        time.sleep(100)
        print(f"with 10 idle agents the pool takes {seconds() - before:.2f}% of a core")


def gaps(config: Config, folder: Path, seeds: range) -> list[float]:
    """Sweep, and return the seconds from each run's summary to the next one's first step."""
    (folder / "sweep.yaml").write_text(
        yaml.safe_dump(config | {"output_dir": str(folder / "runs")})
    )
    runs, began = [folder / f"runs/seed-{seed}" for seed in seeds], {}
    with started(
        "sweep", "--config", folder / "sweep.yaml", f"seed={','.join(map(str, seeds))}"
    ) as sweep:
        while sweep.poll() is None:
            for run in runs:
                with suppress(FileNotFoundError):
                    if run not in began and (run / "jobs.jsonl").stat().st_size:
                        began[run] = time.time()
            time.sleep(0.05)
    ended = [(run / "summary.json").stat().st_mtime for run in runs]
    return [began[run] - end for run, end in zip(runs[1:], ended, strict=False)]


def sweeps(data: Path, folder: Path) -> None:
    config = harness.tiny(data) | {"max_steps": 6, "eval_fraction": 0.001, "eval_steps": 2}
    with pool_in(folder) as (family, _):
        places = [folder / "home", *tiers_of(Path(standing_pool().tensors))[:-1]]
        for seeds in (range(3), range(3, 30)):
            found = gaps(config | {"agent_threads": 1}, folder, seeds)
            time.sleep(15)
            files = {
                p.stat().st_ino: p.stat().st_size for place in places for p in place.rglob("*")
            }
            memory = sum(p.memory_info().rss for p in family if p.is_running())
            print(f"gaps of {median(found):.1f} s, and at most {max(found):.1f}")
            print(
                f"after {seeds.stop} runs: {sum(files.values()) / MB:.2f} MB of files, "
                f"{memory / MB:.0f} MB resident"
            )
    if kept := os.environ.get("KEEP"):
        (folder / "runs").rename(kept)


if __name__ == "__main__":
    run_parts(__doc__, tls, idle, sweeps)
