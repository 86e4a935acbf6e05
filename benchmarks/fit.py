"""What fits: long rows, a base in NF4, and the export."""

import time
from pathlib import Path

import torch
from harness import MB, Config, Run, chat, llama, peak, run_parts, saved, tiny
from peft import PeftModel
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from cloud_agents.config import load_settings
from cloud_agents.engine import nf4
from cloud_agents.training.loading import load_run

ONE_JOB = {"jobs_per_step": 1, "max_steps": 2, "agents": 0, "embedded_database": "sqlite"}


def peaks(config: Config, folder: Path) -> tuple[float, float]:
    """The MB of the agent and of the coordinator, from their start to the end of the export."""
    run, coordinator = Run(ONE_JOB | config, folder), 0.0
    run.add_agent()
    while not (run.output / "summary.json").exists():
        coordinator = run.wait_for(lambda: peak(run.process.pid))
        time.sleep(0.02)
    agent = peak(run.agents[0].pid)
    run.finish()
    return agent, coordinator


def long_row(data: Path, folder: Path) -> None:
    config = tiny(data) | {"max_length": 4096, "batch_size": 1}
    config["architecture"]["vocab_size"] = 128_000
    print(f"an agent's peak: {peaks(config, folder)[0]:.0f} MB")


def quantised(data: Path, folder: Path) -> None:
    job = {"max_length": 32, "batch_size": 4}
    empty = peaks(saved(tiny(data), folder / "tiny") | job, folder / "empty")
    large = saved(llama(data, layers=24, width=1024, mlp=2816), folder / "large") | job
    print(f"the base in fp32: {(folder / 'large/model.safetensors').stat().st_size / MB:.0f} MB")
    for kind in ("none", "nf4"):
        agent, coordinator = peaks(large | {"quantization": kind}, folder / kind)
        print(
            f"{kind}: the agent has {agent - empty[0]:.0f} MB above {empty[0]:.0f}, "
            f"the coordinator {coordinator - empty[1]:.0f} MB above {empty[1]:.0f}"
        )


def quality(data: Path, folder: Path) -> None:
    """SmolLM2 over NF4: one agent against two, and our loss against plain PEFT's."""
    config = chat(data) | {"data": str(Path(__file__).parents[1] / "config/data/reminders.jsonl")}
    config |= {"quantization": "nf4", "max_steps": 4, "eval_steps": 2, "eval_fraction": 0.05}
    runs = {n: Run(config | {"agents": n}, folder / str(n)).finish() for n in (1, 2)}
    for agents, summary in runs.items():
        print(
            f"{agents} agent(s): {summary['weights_sha256'][:16]}, loss {summary['eval_loss']:.5f}"
        )
    held_out, output = load_run(load_settings(config)).plan.corpus.held_out, folder / "2/run"
    nf4.import_library()
    small = {"bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True, "load_in_4bit": True}
    base = AutoModelForCausalLM.from_pretrained(
        config["model_id"], dtype="float32", quantization_config=BitsAndBytesConfig(**small)
    )
    models = {
        "plain PEFT": PeftModel.from_pretrained(base, output / "adapter").train(),
        "merged": AutoModelForCausalLM.from_pretrained(output / "model", dtype="float32"),
    }
    for name, model in models.items():
        total = count = 0
        for index in range(len(held_out)):
            tokens, counted = (torch.tensor(each)[None] for each in held_out[index])
            loss = model(tokens.long(), labels=tokens.long().where(counted, -100)).loss.item()
            total, count = total + loss * int(counted.sum()), count + int(counted.sum())
        print(f"{name}: loss {total / count:.5f}")


if __name__ == "__main__":
    run_parts(__doc__, long_row, quantised, quality)
