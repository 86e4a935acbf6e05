"""The peer: torch DDP on gloo, two ranks of one thread, written as its tutorials write it.

It takes each step's rows from our plan, so that both sides train on the same tokens.
With --tuned it also borrows our allocator settings and matrix kernels.
With RANK and MASTER_ADDR set, this process is one rank.
"""

import argparse
import json
import os
import tempfile
import time
from pathlib import Path

import torch
import torch.distributed as dist
from peft import LoraConfig, get_peft_model
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoConfig, AutoModelForCausalLM

from cloud_agents.config import Settings, load_settings
from cloud_agents.engine import kernels
from cloud_agents.engine.optimizer import Optimizer
from cloud_agents.system import machine
from cloud_agents.training.loading import load_run

RANKS = 2
POWERSGD_RANK = 4


def build(config: Settings, vocab_size: int) -> torch.nn.Module:
    if config.architecture:
        sizes = {**config.architecture, "vocab_size": vocab_size}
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


def add_hook(model: DistributedDataParallel, name: str | None) -> None:
    if name == "fp16":
        model.register_comm_hook(None, default_hooks.fp16_compress_hook)
    elif name == "powersgd":
        state = powerSGD_hook.PowerSGDState(None, POWERSGD_RANK, start_powerSGD_iter=2)
        model.register_comm_hook(state, powerSGD_hook.powerSGD_hook)


@torch.no_grad()
def evaluate(model: torch.nn.Module, rows: list) -> float:
    return model.eval()(**collate(rows), use_cache=False).loss.item()


def train(rank: int, options: argparse.Namespace, meeting: str) -> None:
    torch.set_num_threads(1)
    dist.init_process_group("gloo", meeting, rank=rank, world_size=RANKS)
    plan, fingerprint, _ = load_run(config := load_settings(options.settings))
    held_out = plan.corpus.held_out
    torch.manual_seed(config.seed)
    model = build(config, fingerprint.source.vocab_size).train()
    if options.tuned:
        machine.keep_freed_memory()
        kernels.fuse_activations(model)
        if kernels.favours_onednn():
            kernels.use_onednn(model)
    # On gloo, PowerSGD's callbacks deadlock unless all gradients are in one bucket.
    bucket = {"bucket_cap_mb": 100} if options.hook == "powersgd" else {}
    model = DistributedDataParallel(model, gradient_as_bucket_view=True, **bucket)
    add_hook(model, options.hook)
    trained = {name: each for name, each in model.named_parameters() if each.requires_grad}
    betas = (config.adam_beta1, config.adam_beta2)
    optimizer = Optimizer(trained, decay=config.weight_decay, betas=betas, epsilon=1e-8)
    for step in range(1, plan.steps + 1):
        rows = [plan.corpus.train[index] for index in plan.batch(step)]
        model(**collate(rows[rank::RANKS] or rows), use_cache=False).loss.backward()
        torch.nn.utils.clip_grad_norm_(trained.values(), 1.0)
        gradients = {name: each.grad for name, each in trained.items()}
        optimizer.step(gradients, fingerprint.schedule.rate_at(step))
        if rank == 0:
            tokens = sum(int(row.counted.sum()) for row in rows)
            print(json.dumps({"tokens": tokens, "elapsed": time.monotonic()}), flush=True)
    if rank == 0 and len(held_out):
        loss = evaluate(model.module, [held_out[index] for index in range(len(held_out))])
        print(json.dumps({"eval_loss": loss}))
    dist.destroy_process_group()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("settings", type=json.loads)
    parser.add_argument("--tuned", action="store_true")
    parser.add_argument("--hook", choices=["fp16", "powersgd"])
    if "RANK" in os.environ:
        train(int(os.environ["RANK"]), parser.parse_args(), "env://")
    else:
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        with tempfile.TemporaryDirectory() as folder:
            meeting = f"file://{Path(folder, 'meet')}"
            torch.multiprocessing.spawn(train, (parser.parse_args(), meeting), RANKS)
