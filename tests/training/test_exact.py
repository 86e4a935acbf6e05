"""The result is that of one process training on the global batch."""

import pytest
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

from cloud_agents.config import load_settings
from cloud_agents.training.loading import load_run
from tests.support import reference
from tests.support.lab import metrics
from tests.support.reference import flat
from tests.support.samples import ROWS, pretrained


@pytest.mark.parametrize("lora", [None, {"r": 4, "alpha": 8}], ids=["full", "lora"])
@pytest.mark.parametrize(("optimizer", "rate"), [("sgd", 0.3), ("adamw", 1e-3)])
def test_losses_and_weights_match_a_plain_loop(lab, rows, base_model, lora, optimizer, rate):
    settings = pretrained(base_model, lora=lora, optimizer=optimizer, learning_rate=rate)
    settings |= {"warmup_steps": 2, "weight_decay": 0.1, "eval_fraction": 0, "eval_data": rows}
    settings |= {"batch_size": 2, "gradient_accumulation_steps": 2, "jobs_per_step": 3}
    lab.add_agents(2)
    summary = lab.train(**settings)

    model = AutoModelForCausalLM.from_pretrained(base_model)
    before = flat(model)
    if lora:
        model = get_peft_model(model, LoraConfig(r=4, lora_alpha=8, target_modules="all-linear"))
        source = load_run(load_settings(lab.settings | settings)).fingerprint.source
        start = source.initial_weights().named
        model.load_state_dict(start, strict=False)
    data = reference.byte_rows(rows)
    expected = reference.plain_loop(
        model, data, optimizer=optimizer, rate=rate, batch=12, epochs=2, warmup=2, decay=0.1
    )
    model = model.merge_and_unload() if lora else model

    assert [loss for _, loss in lab.losses()] == pytest.approx(expected, rel=1e-4)
    ours = flat(AutoModelForCausalLM.from_pretrained(lab.output / "model"))
    # Measured against how far training moved them, since most of a weight never changes.
    assert (ours - flat(model)).norm() < 1e-4 * (flat(model) - before).norm()
    held_out = model(**reference.padded(data)).loss.item()
    assert summary["eval_loss"] == pytest.approx(held_out, rel=1e-4)
    assert summary["examples"] == 2 * ROWS
    assert summary["tokens"] == 2 * sum(label != -100 for _, labels in data for label in labels)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"lr_scheduler": "constant", "warmup_steps": 2}, [4, 8, 8, 8]),
        ({"lr_scheduler": "linear"}, [8, 6, 4, 2]),
        ({"lr_scheduler": "linear", "warmup_ratio": 0.5}, [4, 8, 8, 4]),
        ({"lr_scheduler": "cosine", "lr_decay_steps": 2, "min_lr": 2e-3}, [8, 5, 2, 2]),
    ],
)
def test_the_learning_rate_follows_its_schedule(lab, settings, expected):
    lab.add_agent()
    lab.train(max_steps=4, learning_rate=8e-3, **settings)
    rates = [1e3 * line["learning_rate"] for line in metrics(lab.output) if "loss" in line]
    assert rates == pytest.approx(expected)
