"""Runs of the real coordinator on SQLite, with models and rows that are made on the spot."""

import json
import random
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig

from cloud_agents.agent.agent import Agent, Build
from cloud_agents.agent.options import AgentOptions
from cloud_agents.checkpoints.checkpoint import Checkpoint
from cloud_agents.checkpoints.journal import METRICS, read_journal
from cloud_agents.checkpoints.store import CheckpointStore
from cloud_agents.config import Settings
from cloud_agents.coordinator import Coordinator
from cloud_agents.device_check.families import save_random
from cloud_agents.engine import devices
from cloud_agents.engine.replica import Replica
from cloud_agents.pool.discovery import own_pool
from cloud_agents.pool.pool import Pool

SECONDS = 200  # No run here takes nearly as long, unless it hangs.
SMALL = {"num_hidden_layers": 2, "hidden_size": 64, "intermediate_size": 128, "vocab_size": 256}
PREFIX = "Every row begins with these words. "


@dataclass
class Trial:
    """A trial is one run, under way or over."""

    config: Settings
    coordinator: Coordinator
    ending: Future[dict[str, Any]]

    @property
    def summary(self) -> dict[str, Any]:
        return self.ending.result(SECONDS)

    @property
    def weights(self) -> dict[str, torch.Tensor]:
        return Checkpoint.read(CheckpointStore(self.config.output_dir).find("last")).weights

    def steps(self) -> list[dict[str, Any]]:
        return [line for line in read_journal(self.config.output_dir / METRICS) if "loss" in line]

    def wait_until(self, condition: Callable[[], object]) -> None:
        deadline = time.monotonic() + SECONDS
        while not condition():
            if self.ending.done():
                raise RuntimeError(f"the run ended early, after {self.summary['steps']} steps")
            if time.monotonic() > deadline:
                raise TimeoutError("the run stands still")
            time.sleep(0.01)


class Trials:
    def __init__(self, folder: Path, device: torch.device) -> None:
        self.folder, self.device = folder, device

    @cached_property
    def small(self) -> dict[str, Any]:
        """Return the settings of a short run. With SGD, a gradient's error shows at its size."""
        chance = random.Random(0)
        rows = [
            {
                "prompt": f"{PREFIX}{n}?",
                "completion": "".join(chance.choices("abc ", k=size)) + ".",
            }
            for n, size in enumerate(chance.choices(range(1, 60), k=64))
        ]
        return {
            "model_id": self.model("small", SMALL, torch.float32),
            "data": self.rows("rows", rows),
            "max_length": 128,
            "max_steps": 6,
            "optimizer": "sgd",
            "learning_rate": 0.05,
            "lr_scheduler": "constant",
            "max_grad_norm": 0,
            "precision": "fp32",
        }

    @cached_property
    def calm(self) -> Trial:
        return self.run("calm")

    def rows(self, name: str, rows: list[dict[str, str]]) -> str:
        path = self.folder / f"{name}.jsonl"
        path.write_text("".join(json.dumps(row) + "\n" for row in rows), "utf-8")
        return str(path)

    def model(self, name: str, sizes: dict[str, Any], dtype: torch.dtype) -> str:
        heads = sizes["hidden_size"] // 64 * 2
        shared = {"num_attention_heads": heads, "num_key_value_heads": heads // 2}
        ends = {"bos_token_id": None, "eos_token_id": 0, "tie_word_embeddings": True}
        config = AutoConfig.for_model("llama", **shared | ends | sizes)
        with self.device:
            folder = save_random(config, self.folder / name, dtype)
        devices.release_memory()
        return folder

    def run(
        self, name: str, agents: int = 1, build: Build = Replica.build, **changes: Any
    ) -> Trial:
        """Train to the end, with agents in this process."""
        with self.started(name, **changes) as trial, ExitStack() as stack:
            for _ in range(agents):
                options = AgentOptions(device=str(self.device), threads=1)
                agent = Agent(Pool.open(own_pool(trial.config)), options, build=build)
                agent.start()
                stack.callback(agent.leave)
            trial.ending.result(SECONDS)
        return trial

    @contextmanager
    def started(self, name: str, **changes: Any) -> Iterator[Trial]:
        """Start or resume a run that has no agent yet. It is stopped when the block ends."""
        pool = {"agents": 0, "embedded_database": "sqlite", "couchdb_url": None, "lease_seconds": 5}
        place = {"output_dir": self.folder / "runs" / name, "eval_fraction": 0}
        config = Settings.model_validate(self.small | pool | place | changes)
        coordinator = Coordinator(config)
        with ThreadPoolExecutor(1) as thread:
            trial = Trial(config, coordinator, thread.submit(coordinator.train))
            try:
                trial.wait_until(lambda: coordinator.loaded)
                yield trial
            finally:
                if not trial.ending.done():
                    coordinator.stop()

    @contextmanager
    def agent_process(self, trial: Trial) -> Iterator[None]:
        """Give the run an agent in a process of its own, which is killed when the block ends."""
        command = [sys.executable, "-m", "cloud_agents.cli", "agent", "--threads", "1"]
        place = ["--device", str(self.device), f"output_dir={trial.config.output_dir}"]
        own = ["couchdb_url=null", f"agent_memory_gb={trial.config.agent_memory_gb}"]
        with subprocess.Popen([*command, *place, *own]) as process:
            try:
                yield
            finally:
                process.kill()
