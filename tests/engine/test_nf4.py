"""LoRA over a base in NF4, against plain PEFT over bitsandbytes."""

import json
from pathlib import Path

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, BitsAndBytesConfig, PreTrainedModel

from cloud_agents.config import load_settings
from cloud_agents.errors import ConfigError
from cloud_agents.training.loading import load_run
from tests.support.families import saved
from tests.support.samples import pretrained, save_model

pytestmark = pytest.mark.two_jobs

TOKENS = torch.tensor([[5, 6, 7, 8]])
QLORA = {"lora": {"r": 4}, "quantization": "nf4", "learning_rate": 0.01, "max_steps": 4}


def in_nf4(folder):
    wanted = BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True
    )
    return AutoModelForCausalLM.from_pretrained(folder, quantization_config=wanted, dtype="float32")


def assert_exports_agree(output, base):
    adapted = PeftModel.from_pretrained(base, output / "adapter").train()(TOKENS).logits
    merged = AutoModelForCausalLM.from_pretrained(output / "model")(TOKENS).logits
    assert torch.allclose(merged, adapted, atol=1e-5)


def test_one_agent_and_two_give_the_same_bits_with_evaluations_between(lab, base_model):
    settings = pretrained(base_model, **QLORA, eval_steps=1, jobs_per_step=4)
    first = lab.add_agent()
    alone = lab.train(**settings, output_dir="alone")
    first.leave()
    lab.add_agents(2, meddle=lab.until_all_have_worked(2))
    together = lab.train(**settings)
    assert (together["weights_sha256"], together["bit_exact"]) == (alone["weights_sha256"], True)
    assert_exports_agree(lab.output, in_nf4(base_model))


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_a_base_that_is_saved_in_nf4_trains_as_the_one_that_it_was_made_from(lab, family):
    saved("plain", family)
    in_nf4("plain").save_pretrained("small")
    lab.add_agent()
    settings = pretrained("plain", **QLORA, tokenizer="bytes")
    made = lab.train(**settings, output_dir="made")
    stored = lab.train(**settings | {"model_id": "small", "quantization": "none"})
    assert stored["weights_sha256"] == made["weights_sha256"]
    for output in (Path("made"), lab.output):
        assert_exports_agree(output, in_nf4("plain"))
    assert "quantization_config" not in json.loads((lab.output / "model/config.json").read_text())


def test_nobody_loads_the_base_whole_and_the_export_has_the_bases_type(lab, command, monkeypatch):
    load, loaded = PreTrainedModel.from_pretrained.__func__, []

    def noted(*arguments, **options):
        loaded.append(load(*arguments, **options))
        return loaded[-1]

    base = save_model(Path("half"), torch.bfloat16)
    monkeypatch.setattr(PreTrainedModel, "from_pretrained", classmethod(noted))
    lab.add_agent()
    lab.train(**pretrained(base, **QLORA, audit_fraction=1))
    assert command("export", *lab.command_line(export_dtype="fp16"), "--to", "other").status == 0
    assert command("generate", "7?", f"output_dir={lab.output}").status == 0
    assert not loaded
    for folder, dtype in [(lab.output / "model", torch.bfloat16), (Path("other"), torch.float16)]:
        assert {each.dtype for each in load_file(folder / "model.safetensors").values()} == {dtype}


@pytest.mark.parametrize(
    ("change", "advice"),
    [({"lora": None}, "Set lora: true"), ({"agent_parallel": "fsdp"}, "agent_parallel: ddp")],
)
def test_what_cannot_go_with_it_is_refused_before_the_run(run_settings, base_model, change, advice):
    with pytest.raises(ConfigError, match=advice):
        load_run(load_settings(run_settings | pretrained(base_model, **QLORA | change)))


def test_another_kind_of_quantised_base_is_refused_with_what_to_do(run_settings):
    path = save_model(Path("awq")) / "config.json"
    path.write_text(
        json.dumps(json.loads(path.read_text()) | {"quantization_config": {"quant_method": "awq"}})
    )
    with pytest.raises(ConfigError, match="Name the original model"):
        load_run(load_settings(run_settings | pretrained("awq", lora=True)))


def test_without_its_library_or_its_kernels_it_says_what_to_use(
    replica_of, base_model, monkeypatch
):
    monkeypatch.setattr("bitsandbytes.functional.quantize_4bit", None)
    with pytest.raises(ConfigError, match="precision: bf16"):
        replica_of(model_id=base_model, **QLORA)
    monkeypatch.setattr("cloud_agents.engine.nf4.find_spec", lambda _: None)
    with pytest.raises(ConfigError, match=r"pip install 'cloud-agents\[nf4\]'"):
        replica_of(model_id=base_model, **QLORA)
