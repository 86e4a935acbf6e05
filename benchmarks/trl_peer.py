"""The peer on one machine: TRL on both cores, in fp32 and without gradient checkpointing.

It takes its rows from our plan, in our order, so that both sides train on the same tokens.
"""

import json
import sys
import tempfile
import time
from pathlib import Path

import torch
import trl
from datasets import Dataset
from peft import LoraConfig
from transformers import TrainerCallback

from cloud_agents.config import Settings, load_settings
from cloud_agents.engine import nf4
from cloud_agents.training.loading import load_run


class Lines(TrainerCallback):
    """Prints the time at the start and after each step, with the step's `tokens`."""

    def __init__(self, tokens: list[int]) -> None:
        self._tokens = tokens

    def on_train_begin(self, *_, **__) -> None:
        say(tokens=0)

    def on_step_end(self, args, state, control, **_) -> None:
        say(tokens=self._tokens[state.global_step - 1])


def say(**facts: float) -> None:
    print(json.dumps(facts | {"elapsed": time.monotonic()}), flush=True)


def rows_in(path: str) -> list[dict]:
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def in_our_order(plan) -> Dataset:
    rows = rows_in(plan.config.data)
    return Dataset.from_list([rows[i] for step in range(plan.steps) for i in plan.batch(step + 1)])


def common(config: Settings, folder: str) -> dict:
    return {
        "output_dir": folder,
        "use_cpu": True,
        "bf16": False,
        "gradient_checkpointing": False,
        "model_init_kwargs": {"dtype": torch.float32},
        "per_device_train_batch_size": config.BATCH_SIZE,
        "gradient_accumulation_steps": config.global_batch // config.BATCH_SIZE,
        "max_steps": config.max_steps,
        "learning_rate": config.peak_learning_rate,
        "lr_scheduler_type": config.lr_scheduler,
        "adam_beta2": config.adam_beta2,
        "save_strategy": "no",
        "report_to": [],
        "disable_tqdm": True,
    }


def lora(config: Settings) -> LoraConfig:
    return LoraConfig(r=config.lora.r, lora_alpha=config.lora.alpha, target_modules="all-linear")


def sft(config: Settings, folder: str) -> None:
    plan = load_run(config).plan
    steps = [[plan.corpus.train[i] for i in plan.batch(step + 1)] for step in range(plan.steps)]
    rows = [
        {"input_ids": row.tokens.tolist(), "completion_mask": row.counted.astype(int).tolist()}
        for step in steps
        for row in step
    ]
    options = trl.SFTConfig(
        **common(config, folder), completion_only_loss=True, train_sampling_strategy="sequential"
    )
    lines = Lines([sum(int(row.counted.sum()) for row in step) for step in steps])
    data = Dataset.from_list(rows)
    trl.SFTTrainer(
        config.model_id, options, train_dataset=data, peft_config=lora(config), callbacks=[lines]
    ).train()


def dpo(config: Settings, folder: str) -> None:
    plan = load_run(config).plan
    options = common(config, folder) | {"max_steps": plan.steps}
    trainer = trl.DPOTrainer(
        config.model_id,
        args=trl.DPOConfig(**options, train_sampling_strategy="sequential"),
        train_dataset=in_our_order(plan),
        peft_config=lora(config),
        callbacks=[Lines([0] * plan.steps)],
    )
    trainer.train()


def grpo(config: Settings, folder: str) -> None:
    plan, tokens = load_run(config).plan, []

    def count(completion_ids, **_) -> list[float]:
        tokens.append(sum(map(len, completion_ids)))
        return [0.0] * len(completion_ids)

    each = config.grpo.num_generations
    options = common(config, folder) | {"per_device_train_batch_size": config.BATCH_SIZE * each}
    options |= {"num_generations": each, "max_completion_length": config.max_new_tokens}
    options |= {"temperature": config.grpo.temperature}
    trainer = trl.GRPOTrainer(
        config.model_id,
        [count, *(reward.function for reward in plan.scoring.rewards)],
        trl.GRPOConfig(**options, shuffle_dataset=False),
        train_dataset=in_our_order(plan),
        peft_config=lora(config),
        callbacks=[Lines(tokens)],
    )
    trainer.train()


if __name__ == "__main__":
    nf4.import_library()
    settings = load_settings(json.loads(sys.argv[1]))
    with tempfile.TemporaryDirectory() as scratch:
        peers = {"sft": sft, "dpo": dpo, "grpo": grpo}
        peers[settings.objective](settings, scratch)
