"""What the benchmarks share: the workloads, and runs of the real command."""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from typing import Any

import psutil
import yaml

from cloud_agents.checkpoints.journal import EVENTS, METRICS, read_journal

ROOT = Path(__file__).parents[1]
sys.path.append(str(ROOT))  # The benchmarks borrow from `tests.support`.

from tests.support.processes import alive_and_named  # noqa: E402

Config = dict[str, Any]
MB = 1e6
COMMAND = [sys.executable, "-P", "-m", "cloud_agents.cli"]
AGENT, COUCHDB = "ray::AgentActor", "beam.smp"
DATA_HELP = "a folder with tinyshakespeare.txt, gsm8k-train.jsonl and gsm8k-test.jsonl"
SLEEPY = [sys.executable, str(Path(__file__).with_name("sleepy.py"))]


def run_parts(description: str, *parts: Callable[[Path, Path], None]) -> None:
    """A benchmark's main function. Each part gets the data and an empty folder."""
    named = {part.__name__: part for part in parts}
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("data", type=Path, help=DATA_HELP)
    parser.add_argument("--only", nargs="+", choices=named, default=list(named))
    arguments = parser.parse_args()
    sys.stdout.reconfigure(line_buffering=True)
    for name in arguments.only:
        print(f"# {name}")
        with tempfile.TemporaryDirectory() as folder:
            named[name](arguments.data.resolve(), Path(folder))


def recipe(name: str) -> Config:
    text = (ROOT / f"config/{name}.yaml").read_text()
    return yaml.safe_load(text.replace("config/", f"{ROOT}/config/"))


def shakespeare(data: Path, name: str = "scratch") -> Config:
    return recipe(name) | {"data": str(data / "tinyshakespeare.txt")}


def chat(data: Path) -> Config:
    return {
        "model_id": "HuggingFaceTB/SmolLM2-135M-Instruct",
        "lora": {"r": 16, "alpha": 32, "target_modules": "all-linear"},
        "data": str(data / "gsm8k-train.jsonl"),
        "eval_fraction": 0,
        "batch_size": 4,
        "precision": "fp32",
    }


def scratch(data: Path) -> Config:
    return llama(data, layers=4, width=256, mlp=688) | {"max_length": 128, "batch_size": 16}


def wide(data: Path) -> Config:
    """It has next to no compute, so it shows what a GPU would wait for."""
    return llama(data, layers=8, width=512, mlp=1376, heads=8) | {"max_length": 8, "batch_size": 1}


def llama(data: Path, layers: int, width: int, mlp: int, heads: int = 4) -> Config:
    sizes = {"num_hidden_layers": layers, "hidden_size": width, "intermediate_size": mlp}
    return {
        "architecture": {"model_type": "llama", "num_attention_heads": heads, **sizes},
        "tokenizer": "bytes",
        "data": str(data / "tinyshakespeare.txt"),
        "eval_fraction": 0,
        "precision": "fp32",
    }


class Run:
    """`cloud-agents train` in a process of its own, with its output in `log.txt`."""

    def __init__(self, config: Config, folder: Path, host: Sequence[str] = ()) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self.output, self.log = folder / "run", folder / "log.txt"
        settings = {"agents": 2, "agent_threads": 1, **config, "output_dir": str(self.output)}
        (folder / "config.yaml").write_text(yaml.safe_dump(settings))
        self.agents: list[subprocess.Popen] = []
        self.started = time.monotonic()
        with self.log.open("a") as log:
            command = [*host, *COMMAND, "train", "--config", str(folder / "config.yaml")]
            self.process = subprocess.Popen(command, stdout=log, stderr=log, cwd=folder)

    def add_agent(self, *flags: str, command: Sequence[str] = (*COMMAND, "agent")) -> None:
        """One without Ray, which ends with the run."""
        self.wait_for((self.output / "database/connection.json").exists)
        with self.log.with_name("agents.txt").open("a") as log:
            words = [*command, "--threads", "1", *flags, f"output_dir={self.output}"]
            self.agents.append(subprocess.Popen(words, stdout=log, stderr=log))

    def join(self, count: int) -> None:
        """Add agents that have only a token, and wait until all are at work."""
        self.wait_for((self.output / "database/connection.json").exists)
        invite = [*COMMAND, "invite", "joined", f"output_dir={self.output}"]
        token = subprocess.check_output(invite, text=True, stderr=subprocess.DEVNULL).strip()
        for _ in range(count):
            self.add_agent("--join", token)
        self.wait_for(lambda: self.log.read_text().count(" joined (") >= count)

    def gateway(self) -> psutil.Process:
        def find() -> psutil.Process | None:
            with suppress(psutil.Error):
                return next((p for p in self.processes("") if "gateway" in p.cmdline()), None)

        return self.wait_for(find)

    def lines(self) -> list[dict[str, Any]]:
        return list(read_journal(self.output / METRICS))

    def jobs(self) -> list[dict[str, Any]]:
        return [line for line in read_journal(self.output / EVENTS) if line["event"] == "job"]

    def steps(self) -> list[dict[str, Any]]:
        return [line for line in self.lines() if "loss" in line]

    def wait_for(self, condition: Callable[[], Any], every: float = 0.5) -> Any:
        while not (value := condition()):
            if self.process.poll() is not None and not condition():
                raise SystemExit(f"the run ended early:\n{self.log.read_text()}")
            time.sleep(every)
        return value

    def wait_for_step(self, step: int) -> None:
        self.wait_for(lambda: len(self.steps()) >= step)

    def wait_for_new_step(self) -> None:
        """A resumed run first goes back to its checkpoint, so this waits for more than that."""
        self.wait_for_step(len(self.steps()) + 2)

    def stop(self) -> None:
        self.process.terminate()
        self._end()

    def kill(self) -> None:
        self.process.kill()
        self._end()

    def finish(self) -> dict[str, Any]:
        if self._end():
            raise SystemExit(f"the run failed:\n{self.log.read_text()}")
        return json.loads((self.output / "summary.json").read_text())

    def _end(self) -> int:
        status = self.process.wait()
        for agent in self.agents:
            agent.kill()
            agent.wait()
        return status

    def processes(self, name: str) -> list[psutil.Process]:
        """Those that this run started, and whose name begins so."""
        return alive_and_named(psutil.Process(self.process.pid).children(recursive=True), name)


def ddp(config: Config, *flags: str, hosts: Sequence[Sequence[str]] = ((),)) -> list[dict]:
    """The peer's lines. With several `hosts`, each is the start of one rank's command."""
    command = [sys.executable, str(Path(__file__).with_name("ddp.py")), json.dumps(config), *flags]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    ranks = [subprocess.Popen([*host, *command], **pipes) for host in hosts]
    (out, errors), *_ = [rank.communicate() for rank in ranks]
    if ranks[0].returncode:
        raise SystemExit(errors)
    return [json.loads(line) for line in out.splitlines()]


def trl(config: Config) -> list[dict]:
    command = [sys.executable, str(Path(__file__).with_name("trl_peer.py")), json.dumps(config)]
    ended = subprocess.run(command, capture_output=True, text=True)
    if ended.returncode:
        raise SystemExit(ended.stderr)
    return [json.loads(line) for line in ended.stdout.splitlines() if line.startswith('{"')]


def peak(pid: int) -> float:
    """The most memory that the process has had, in MB."""
    status = Path(f"/proc/{pid}/status").read_text()
    return 1024 * int(status.partition("VmHWM:")[2].split()[0]) / MB


def step_seconds(steps: list[dict[str, Any]]) -> list[float]:
    return [later["elapsed"] - earlier["elapsed"] for earlier, later in pairwise(steps)]


def median_step(steps: list[dict[str, Any]]) -> float:
    return statistics.median(step_seconds(steps))


def tokens_per_second(steps: list[dict[str, Any]]) -> float:
    """Over all the steps but the first, whose end starts the clock."""
    return sum(line["tokens"] for line in steps[1:]) / sum(step_seconds(steps))
