"""What a run leaves loads with plain transformers and PEFT, and is what was trained."""

import json
from pathlib import Path

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.support.families import saved
from tests.support.lab import metrics
from tests.support.samples import LLAMA, pretrained, save_model

pytestmark = pytest.mark.two_jobs

TOKENS = torch.tensor([[5, 6, 7, 8]])


def test_the_merged_model_is_still_tied_and_equals_the_adapter(lab, base_model):
    lab.add_agent()
    lab.train(**pretrained(base_model, lora={"r": 4}, learning_rate=0.01))
    merged = AutoModelForCausalLM.from_pretrained(lab.output / "model")
    base = AutoModelForCausalLM.from_pretrained(base_model)
    untrained = base(TOKENS).logits
    adapted = PeftModel.from_pretrained(base, lab.output / "adapter")
    assert merged.lm_head.weight is merged.model.embed_tokens.weight
    assert torch.allclose(merged(TOKENS).logits, adapted(TOKENS).logits, atol=1e-5)
    assert not torch.allclose(merged(TOKENS).logits, untrained, atol=1e-2)


@pytest.mark.parametrize("family", ["gpt2", "gpt_neox", "mixtral", "deepseek_v3"])
def test_the_merge_finds_tensors_that_the_files_name_or_split_otherwise(lab, family, caplog):
    caplog.set_level("INFO")
    base = saved("base", family).eval()
    lab.add_agent()
    lab.train(
        **pretrained("base", tokenizer="bytes", lora={"r": 4}, learning_rate=0.01, max_steps=2)
    )
    merged, report = AutoModelForCausalLM.from_pretrained(
        lab.output / "model", output_loading_info=True
    )
    adapted = PeftModel.from_pretrained(base, lab.output / "adapter")
    assert torch.allclose(merged(TOKENS).logits, adapted(TOKENS).logits, atol=1e-5)
    assert not any(report.values())
    assert "all of it is loaded" not in caplog.text


def test_the_end_token_is_learned_though_it_is_the_pad_token(lab, base_model):
    rows = [{"prompt": f"{n}:", "completion": "ok!!!!!" if n % 2 else "ok"} for n in range(8)]
    Path("ok.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    settings = {"data": "ok.jsonl", "eval_fraction": 0, "jobs_per_step": 1, "batch_size": 4}
    lab.add_agent()
    lab.train(
        **pretrained(base_model, **settings, max_steps=60, steps_per_epoch=60, learning_rate=0.005)
    )
    tokenizer = AutoTokenizer.from_pretrained(lab.output / "model")
    model = AutoModelForCausalLM.from_pretrained(lab.output / "model")
    assert tokenizer.pad_token_id == tokenizer.eos_token_id
    output = model.generate(**tokenizer("2:", return_tensors="pt"), max_new_tokens=30)
    assert output[0].tolist() == list(b"2:ok\0")


def test_a_half_precision_model_moves_at_a_small_learning_rate(lab, tmp_path):
    folder = save_model(tmp_path / "half", torch.bfloat16)
    lab.add_agent()
    lab.train(**pretrained(folder, learning_rate=1e-6, max_steps=2))
    name = "model.norm.weight"  # All ones, where bf16 moves in steps of 0.004.
    after = load_file(lab.output / "model/model.safetensors")[name]
    assert after.dtype == torch.float32
    assert 0 < (after - 1).abs().max() < 1e-5


def test_extra_losses_are_logged_and_extra_heads_are_not_exported(lab):
    experts = LLAMA | {"model_type": "mixtral", "num_key_value_heads": 2, "num_local_experts": 4}
    lab.add_agent()
    lab.train(architecture=experts, multi_token_prediction={"heads": 1}, max_steps=2)
    first = next(line for line in metrics(lab.output) if "loss" in line)
    assert first["mtp_loss"] == pytest.approx(first["loss"], rel=0.1)
    assert first["aux_loss"] == pytest.approx(2, rel=0.2)
    _, report = AutoModelForCausalLM.from_pretrained(lab.output / "model", output_loading_info=True)
    assert not any(report.values())
