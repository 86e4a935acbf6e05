"""TRL is the oracle. It gets our first weights and our order of the rows."""

import json
from pathlib import Path

import pytest
import torch
import trl
from datasets import Dataset
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

from cloud_agents.checkpoints.checkpoint import Checkpoint
from cloud_agents.checkpoints.store import CheckpointStore
from tests.support.lab import metrics
from tests.support.reference import batches

PLAIN = {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "report_to": []}
PLAIN |= {"save_strategy": "no", "logging_steps": 1, "disable_tqdm": True, "output_dir": "trl"}
SGD = {"optimizer": "sgd", "lr_scheduler": "constant", "eval_fraction": 0}


def train(lab, settings, **agent):
    lab.add_agent(**agent)
    run = lab.start(**settings)
    run.result(120)
    first = run.coordinator.loaded.fingerprint.source.initial_weights().named
    return first, Checkpoint.read(CheckpointStore(lab.output).find("last")).weights


def their_model(folder, first, lora):
    model = AutoModelForCausalLM.from_pretrained(folder)
    if lora:
        model = get_peft_model(model, LoraConfig(r=4, lora_alpha=32, target_modules="all-linear"))
    model.load_state_dict(first, strict=False)
    return model


def in_our_order(path, size):
    rows = [json.loads(line) for line in Path(path).read_text().splitlines()]
    return [row for batch in batches(rows, size) for row in batch]


def assert_same_move(first, ours, model):
    theirs = dict(model.named_parameters())
    moved, apart = (
        torch.cat([(one[name] - theirs[name].detach()).flatten() for name in ours]).norm()
        for one in (first, ours)
    )
    assert moved > 0.01
    assert apart < 1e-4 * moved


@pytest.mark.parametrize("lora", [None, {"r": 4}], ids=["full", "lora"])
def test_dpo_has_trls_losses_and_weights(lab, dpo, base_model, pairs, lora):
    changes = {"lora": lora, "jobs_per_step": 2, "batch_size": 2, "learning_rate": 0.05}
    first, ours = train(lab, dpo | SGD | changes)
    steps = {"max_steps": 4, "per_device_train_batch_size": 4, "learning_rate": 0.05}
    order = {"train_sampling_strategy": "sequential", "lr_scheduler_type": "constant"}
    trainer = trl.DPOTrainer(
        model := their_model(base_model, first, lora),
        args=trl.DPOConfig(**PLAIN, **steps, **order, optim="sgd"),
        train_dataset=Dataset.from_list(in_our_order(pairs, 4)),
        processing_class=AutoTokenizer.from_pretrained(base_model),
    )
    trainer.train()
    for line, theirs in zip(metrics(lab.output), trainer.state.log_history[:4], strict=True):
        assert line["loss"] == pytest.approx(theirs["loss"], abs=1e-4)
        assert line["reward_margin"] == pytest.approx(theirs["rewards/margins"], abs=1e-4)
    assert_same_move(first, ours, model)


REWARDS = """
import json

def vowels(prompts, completions, completion_ids, letter, trainer_state, **_):
    with open("answers.jsonl", "a") as file:
        print(json.dumps(list(zip(prompts, completion_ids))), file=file)
    # All answers are alike for one letter, and some have no reward at all.
    return [
        1.0 if wanted == "a" else None if ids[0] % 5 == 0 else sum(ids) % 7
        for ids, wanted in zip(completion_ids, letter)
    ]
"""


@pytest.mark.parametrize(("beta", "temperature"), [(0, 1.0), (0.5, 0.7)])
def test_given_the_same_answers_grpo_has_trls_gradient(
    lab, grpo, base_model, prompts, beta, temperature
):
    Path("rewards.py").write_text(REWARDS)
    options = {"num_generations": 4, "beta": beta, "temperature": temperature}
    changes = {"rewards": "rewards.py:vowels", "grpo": options, "batch_size": 2, "max_steps": 2}
    first, ours = train(lab, grpo | SGD | changes | {"learning_rate": 0.3})
    written = [
        pair for line in Path("answers.jsonl").read_text().splitlines() for pair in json.loads(line)
    ]

    class Replaying(trl.GRPOTrainer):
        def _generate_single_turn(self, prompt_ids, *_, **__):
            asked = [bytes(ids).decode() for ids in prompt_ids]
            places = (next(n for n, (text, _) in enumerate(written) if text == a) for a in asked)
            return [written.pop(place)[1] for place in places], None, None

    exec(REWARDS, names := {})
    steps = {"max_steps": 2, "per_device_train_batch_size": 24, "learning_rate": 0.3}
    order = {"shuffle_dataset": False, "lr_scheduler_type": "constant", "optim": "sgd"}
    trainer = Replaying(
        model := their_model(base_model, first, None),
        names["vowels"],
        trl.GRPOConfig(**PLAIN, **steps, **order, **options, max_completion_length=6),
        train_dataset=Dataset.from_list(in_our_order(prompts, 6)),
        processing_class=AutoTokenizer.from_pretrained(base_model, padding_side="left"),
    )
    trainer.train()
    for line, theirs in zip(metrics(lab.output), trainer.state.log_history[:2], strict=True):
        assert line["reward"] == pytest.approx(theirs["reward"], rel=1e-5)
        assert line["grad_norm"] == pytest.approx(theirs["grad_norm"], rel=1e-4)
    assert_same_move(first, ours, model)
