"""A streamed base: its speed, an agent's budget, and a base of 7B weights. All are random."""

import os
import re
import subprocess
import time
from functools import partial
from pathlib import Path

import torch
from harness import COMMAND, Config, Run, llama, median_step, peak, run_parts
from transformers import AutoConfig, AutoModelForCausalLM

from cloud_agents.checkpoints.tensor_file import write_tensors
from cloud_agents.data import load_tokenizer
from cloud_agents.engine.lazy import LazyTensor

ONE_ROW = {"global_batch_size": 1, "max_length": 512, "lora": {"r": 16}, "job_timeout": 120}
ONE_ROW |= {"agents": 0, "embedded_database": "sqlite", "architecture": None}


def saved(config: Config, folder: Path, dtype: torch.dtype, vocabulary: int = 256) -> Config:
    """Save the model one tensor at a time, and return the settings that train an adapter on it."""

    def drawn(shape: torch.Size) -> torch.Tensor:
        return torch.randn(shape) * 0.02 if len(shape) > 1 else torch.ones(shape)

    os.environ["CLOUD_AGENTS_CACHE"] = str(folder.with_name("cache"))
    tokens = {"vocab_size": vocabulary, "bos_token_id": None, "eos_token_id": 0}
    sizes = AutoConfig.for_model(**tokens | config["architecture"], dtype=dtype)
    with torch.device("meta"):
        own = AutoModelForCausalLM.from_config(sizes).state_dict()
    sizes.save_pretrained(folder)
    load_tokenizer("bytes").save_pretrained(folder)
    tensors = {name: LazyTensor(t.shape, dtype, partial(drawn, t.shape)) for name, t in own.items()}
    write_tensors(folder / "model.safetensors", tensors, dtype)
    print(f"{sum(map(torch.numel, own.values())):,} weights")
    return config | ONE_ROW | {"model_id": str(folder)}


def measured(name: str, config: Config, folder: Path, *flags: str) -> float:
    """Print a run's figures, and return the median seconds of its steps after the first."""
    run, agent, coordinator = Run(config, folder / name), 0.0, 0.0
    run.add_agent(*flags)
    while not (run.output / "summary.json").exists():
        agent, coordinator = run.wait_for(lambda: (peak(run.agents[0].pid), peak(run.process.pid)))
        time.sleep(0.05)
    summary, seconds = run.finish(), median_step(run.steps())
    print(
        f"{name}: {seconds:.2f} s a step, the agent's peak {agent:.0f} MB, the coordinator's "
        f"{coordinator:.0f} MB, {summary['weights_sha256'][:12]}, "
        f"{time.monotonic() - run.started:.0f} s in all"
    )
    print(*re.findall("The model does not fit.*", (folder / name / "agents.txt").read_text()))
    return seconds


def smallest_budget(config: Config) -> float:
    """Return the GB that a dry run names when it refuses a budget of next to nothing."""
    settings = [f"{key}={config[key]}" for key in ("model_id", "data", "max_length", "precision")]
    settings += ["global_batch_size=1", "lora.r=16", "eval_fraction=0", "agent_memory_gb=0.01"]
    said = subprocess.run(
        [*COMMAND, "train", "--dry-run", *settings], capture_output=True, text=True
    )
    return float(re.search(r"the run needs ([\d.]+) GB", said.stderr)[1])


def speed(data: Path, folder: Path) -> None:
    config = saved(llama(data, 24, width=1024, mlp=2816), folder / "base", torch.float32)
    config |= {"max_steps": 5}
    resident = measured("resident", config | {"gradient_checkpointing": True}, folder)
    streamed = measured("1 GB", config, folder, "--memory-gb", "1.0")
    least = measured("least", config, folder, "--memory-gb", str(smallest_budget(config)))
    print(f"of the resident speed: {resident / streamed:.1%} and {resident / least:.1%}")


def seven_billion(data: Path, folder: Path) -> None:
    """This has the shape of Llama 2 7B. With the copies for its agent, it takes 60 GB of disk."""
    shape = llama(data, layers=32, width=4096, mlp=11008, heads=32)
    config = saved(shape, folder / "base", torch.bfloat16, vocabulary=32000)
    measured("7B", config | {"quantization": "nf4", "max_steps": 2}, folder, "--memory-gb", "3.5")


if __name__ == "__main__":
    run_parts(__doc__, speed, seven_billion)
