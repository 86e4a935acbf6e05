"""The peer: torch DDP on gloo, two ranks of one thread, written as its tutorials write it.

It takes each step's rows from our plan, so that both sides train on the same tokens.
With --tuned it also borrows our allocator settings and matrix kernels.
"""

import json
import os
import sys
import tempfile
import time
from pathlib import Path

import torch
import torch.distributed as dist
from peft import LoraConfig, get_peft_model
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoConfig, AutoModelForCausalLM

from cloud_agents import machine
from cloud_agents.config import load_settings
from cloud_agents.model import kernels
from cloud_agents.training.inputs import Inputs

RANKS = 2


def build(inputs: Inputs) -> torch.nn.Module:
    config = inputs.config
    if config.architecture:
        sizes = {**config.architecture, "vocab_size": inputs.origin.vocab_size}
        return AutoModelForCausalLM.from_config(AutoConfig.for_model(**sizes))
    model = AutoModelForCausalLM.from_pretrained(config.model_id, dtype=torch.float32)
    lora = LoraConfig(r=config.lora.r, lora_alpha=config.lora.alpha, target_modules="all-linear")
    return get_peft_model(model, lora)


def collate(rows: list) -> dict[str, torch.Tensor]:
    tokens = [torch.tensor(row.tokens, dtype=torch.long) for row in rows]
    labels = [t.where(torch.tensor(r.counted), -100) for t, r in zip(tokens, rows, strict=True)]
    return {
        "input_ids": pad_sequence(tokens, batch_first=True),
        "attention_mask": pad_sequence([torch.ones_like(t) for t in tokens], batch_first=True),
        "labels": pad_sequence(labels, batch_first=True, padding_value=-100),
    }


def train(rank: int, settings: dict, tuned: bool, meeting: str) -> None:
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{meeting}", rank=rank, world_size=RANKS)
    inputs = Inputs.load(load_settings(settings))
    model = build(inputs).train()
    if tuned:
        machine.keep_freed_memory()
        if kernels.favours_onednn():
            kernels.use_onednn(model)
    model = DistributedDataParallel(model, gradient_as_bucket_view=True)
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, inputs.config.peak_learning_rate, fused=True)
    for step in range(1, inputs.plan.steps + 1):
        rows = [inputs.corpus.train[index] for index in inputs.plan.batch(step)]
        model(**collate(rows[rank::RANKS]), use_cache=False).loss.backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        if rank == 0:
            tokens = sum(int(row.counted.sum()) for row in rows)
            print(json.dumps({"tokens": tokens, "elapsed": time.monotonic()}), flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    with tempfile.TemporaryDirectory() as folder:
        settings, tuned = json.loads(sys.argv[1]), "--tuned" in sys.argv
        torch.multiprocessing.spawn(train, (settings, tuned, Path(folder, "meet")), RANKS)
