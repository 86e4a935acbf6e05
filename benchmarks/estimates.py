"""The estimate of --dry-run against a real agent's peak, for many families. A miss exits with 1.

Most models are random and narrow, so that activations or the cache make up much of a quick run.
"""

import argparse
import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
from harness import COMMAND, MB, Config, Run
from transformers import AutoConfig, AutoModelForCausalLM, logging

from cloud_agents.checkpoints.journal import LEDGER, read_journal
from cloud_agents.data import load_tokenizer

LOWEST, HIGHEST = 0.95, 1.15
RELEASED = "HuggingFaceTB/SmolLM2-135M-Instruct"
SHAPE = {"num_hidden_layers": 6, "hidden_size": 256, "intermediate_size": 1024, "head_dim": 64}
SHAPE |= {"num_attention_heads": 4, "num_key_value_heads": 2, "vocab_size": 4096}
SHAPE |= {"bos_token_id": None, "eos_token_id": 0, "pad_token_id": None}
WINDOW = {"sliding_window": 256}
GEMMA4 = WINDOW | {"global_head_dim": 128, "num_kv_shared_layers": 2}
GEMMA4 |= {"vocab_size_per_layer_input": 4096, "hidden_size_per_layer_input": 64}
GEMMA4 |= {"layer_types": ["sliding_attention", "full_attention"] * 3}
QWEN3_5 = {"num_hidden_layers": 4, "linear_num_key_heads": 4, "linear_num_value_heads": 4}
GRANITE = {"layer_types": ["mamba", "mamba", "attention"] * 2, "num_local_experts": 0}
GRANITE |= {"num_experts_per_tok": 0, "mamba_n_heads": 8, "position_embedding_type": "nope"}
EXPERTS = {"num_experts_per_tok": 4, "intermediate_size": 256}
REWARD = "def letters(completions, **_):\n    return [sum(map(ord, c)) for c in completions]\n"
GRPO = {"objective": "grpo", "rewards": "rewards.py:letters", "max_new_tokens": 24}

# Each has a family, how it differs from SHAPE, and its settings.
CASES: dict[str, tuple[str, Config, Config]] = {
    "Llama in full": ("llama", {"hidden_size": 512}, {"lora": False, "max_length": 512}),
    "Llama": ("llama", {}, {}),
    "Llama, NF4, checkpointed": (
        "llama",
        {"num_hidden_layers": 2, "intermediate_size": 2048},
        {"quantization": "nf4", "gradient_checkpointing": True, "batch_size": 12},
    ),
    "Gemma 2": ("gemma2", WINDOW, {}),
    "Gemma 3": ("gemma3_text", WINDOW, {}),
    "Gemma 4": ("gemma4_text", GEMMA4, {}),
    "Qwen 3.5": ("qwen3_5_text", QWEN3_5, {}),
    "Granite 4 hybrid": ("granitemoehybrid", GRANITE, {"batch_size": 2}),
    "Qwen3 MoE": ("qwen3_moe", EXPERTS | {"num_experts": 16, "moe_intermediate_size": 192}, {}),
    "gpt-oss": ("gpt_oss", EXPERTS | WINDOW | {"num_local_experts": 8}, {"batch_size": 2}),
    "Phi-4": ("phi3", {"partial_rotary_factor": 0.75}, {}),
    "Ministral 3": ("ministral3", {}, {}),
    "GPT-2 in full": ("gpt2", {}, {"lora": False, "batch_size": 2}),
    "Llama, GRPO": (
        "llama",
        {"num_key_value_heads": 4, "head_dim": 128, "intermediate_size": 256},
        GRPO | {"grpo": {"num_generations": 32}, "max_length": 512},
    ),
    "SmolLM2-135M": (RELEASED, {}, {"max_length": 256}),
    "SmolLM2-135M, GRPO": (
        RELEASED,
        {},
        GRPO | {"grpo": {"num_generations": 8}, "max_length": 256, "max_new_tokens": 64},
    ),
}


def settings_of(name: str, folder: Path) -> Config:
    """Write the case's model, in bf16 as on the Hub, and rows of nearly the full length."""
    family, shape, own = CASES[name]
    config = {"lora": True, "max_length": 1024, "batch_size": 4, "max_steps": 2} | own
    if family != RELEASED:
        torch.manual_seed(0)
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **SHAPE | shape))
        logging.disable_progress_bar()
        model.bfloat16().save_pretrained(folder / "model")
        load_tokenizer("bytes").save_pretrained(folder / "model")
    random, length = np.random.default_rng(0), config["max_length"]
    column, length = ("prompt", length - 64) if "rewards" in config else ("text", length - 1)
    sizes = random.integers(length - 16, length, 64)
    texts = ("".join(map(chr, random.integers(97, 123, size))) for size in sizes)
    (folder / "rows.jsonl").write_text("".join(json.dumps({column: t}) + "\n" for t in texts))
    (folder / "rewards.py").write_text(REWARD)
    return config | {
        "model_id": RELEASED if family == RELEASED else str(folder / "model"),
        "data": str(folder / "rows.jsonl"),
        "global_batch_size": config["batch_size"],
        "eval_fraction": 0,
        "agents": 0,
        "agent_device": "cpu",
        "embedded_database": "sqlite",
    }


def measure(name: str, folder: Path) -> tuple[float, float]:
    """Return the agent's peak and the estimate, in MB."""
    run = Run(settings_of(name, folder), folder)
    run.add_agent("--device", "cpu")
    run.finish()
    peak = max(line["memory"]["agent"] for line in read_journal(run.output / LEDGER))
    dry = [*COMMAND, "train", "--dry-run", "--config", "config.yaml"]
    said = subprocess.check_output(dry, text=True, stderr=subprocess.DEVNULL, cwd=folder)
    ((number, unit),) = re.findall(r"an agent: up to about ([\d.]+) ([MG])B", said)
    return peak / MB, float(number) * (1000 if unit == "G" else 1)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=CASES, default=list(CASES))
    names, misses = parser.parse_args().only, 0
    print("| run | the agent's peak | the estimate | error |\n|---|---|---|---|")
    for name in names:
        with tempfile.TemporaryDirectory() as folder:
            peak, estimate = measure(name, Path(folder))
        misses += (missed := not LOWEST <= estimate / peak <= HIGHEST)
        error = f"{estimate / peak - 1:+.0%}{', a miss' if missed else ''}"
        print(f"| {name} | {peak:,.0f} MB | {estimate:,.0f} MB | {error} |", flush=True)
    return 1 if misses else 0


if __name__ == "__main__":
    sys.exit(main())
