"""This year's families train, and export as their bases are. `benchmarks/models.py` has all types.

`scripts/check-device` trains each of `FAMILIES` with plain LoRA, and a test runs that.
"""

import json
import shutil
from pathlib import Path

import pytest
import torch
import yaml
from peft import PeftModel
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig

from cloud_agents.checkpoints.portable import save_config
from cloud_agents.checkpoints.store import CheckpointStore
from cloud_agents.config import load_settings
from cloud_agents.device_check.families import (
    FAMILIES,
    TOKENS,
    export_gaps,
    save_random,
)
from cloud_agents.engine import architecture
from cloud_agents.engine.architecture import whole_class
from cloud_agents.engine.pretrained import Pretrained
from cloud_agents.engine.source import describe
from cloud_agents.errors import ConfigError, StoppedError
from cloud_agents.training.loading import describe_model, load_run
from tests.support.lab import metrics, wait_until
from tests.support.samples import pretrained, save_tokenizer

pytestmark = pytest.mark.two_jobs

SHORT = {"tokenizer": "bytes", "lora": {"r": 4}, "learning_rate": 0.01, "max_steps": 2}
USUAL = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
RECIPES = Path(__file__).parents[2] / "config"
NF4 = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}


def base_of(family, dtype=torch.float32, **changes):
    config = AutoConfig.for_model(family, **FAMILIES[family] | changes)
    return save_random(config, Path(family), dtype)


def train(lab, base, **changes):
    lab.add_agent()
    return lab.train(**pretrained(base) | SHORT | changes)


def read(path):
    return json.loads(Path(path).read_text())


def edit(path, change):
    change(values := read(path))
    Path(path).write_text(json.dumps(values))


def weights(folder):
    return load_file(Path(folder, "model.safetensors"))


def changed(base, output):
    before, after = weights(base), weights(output / "model")
    assert before.keys() == after.keys()
    return {
        key for key, each in before.items() if not torch.equal(each.float(), after[key].float())
    }


@pytest.mark.parametrize(("family", "targets"), [("gemma3", "all-linear"), ("gemma4", USUAL)])
def test_an_adapter_lies_on_the_text_model_alone_and_the_towers_are_kept(lab, family, targets):
    Path(base := base_of(family), "preprocessor_config.json").write_text('{"size": 28}')
    train(lab, base, lora={"r": 4, "target_modules": targets})
    assert export_gaps(base, lab.output).is_right
    adapted = [
        *load_file(lab.output / "adapter/adapter_model.safetensors"),
        *changed(base, lab.output),
    ]
    assert adapted and all("language_model" in key for key in adapted)
    assert read(lab.output / "model/preprocessor_config.json") == {"size": 28}
    ours, theirs = (AutoConfig.from_pretrained(each) for each in (lab.output / "model", base))
    assert ours.text_config.rope_parameters == theirs.text_config.rope_parameters


@pytest.mark.parametrize("family", ["gemma4", "qwen3_5"])
def test_full_training_with_a_new_token_keeps_the_towers_and_an_agent_has_none(lab, family):
    base, added = base_of(family), [f"<{number}>" for number in range(70)]
    train(lab, base, lora=None, weight_decay=0.5, special_tokens=added)
    before, after = weights(base), weights(lab.output / "model")
    towers = [key for key in before if "vision" in key or "visual" in key or "audio" in key]
    assert towers and all(torch.equal(before[key], after[key]) for key in towers)
    config = AutoConfig.from_pretrained(lab.output / "model")
    model = whole_class(config).from_pretrained(lab.output / "model")
    assert model(input_ids=torch.tensor([[5, 325]])).logits.shape == (1, 2, 326)
    source = load_run(load_settings(lab.settings | pretrained(base) | SHORT)).fingerprint.source
    assert source.frozen_weights < source.stored_weights == sum(map(torch.numel, before.values()))


def test_qwen3_5_in_nf4_is_exported_with_its_bases_class_type_and_further_head(lab):
    path = Path(base := base_of("qwen3_5", torch.bfloat16), "model.safetensors")
    save_file(load_file(path) | {"mtp.fc.weight": torch.ones(2, 2, dtype=torch.bfloat16)}, path)
    edit(Path(base, "config.json"), lambda config: config.pop("dtype"))
    train(lab, base, quantization="nf4")
    config = read(lab.output / "model/config.json")
    assert config["architectures"] == ["Qwen3_5ForConditionalGeneration"]
    assert {each.dtype for each in weights(lab.output / "model").values()} == {torch.bfloat16}
    assert all("language_model" in key for key in changed(base, lab.output))


@pytest.mark.parametrize(
    ("family", "skipped"), [("gemma3", None), ("qwen3_5", None), ("gemma3", "layers.1.mlp")]
)
def test_a_ready_made_copy_in_nf4_exports_whatever_names_its_skipped_layers_have(
    lab, family, skipped
):
    names = skipped and ["lm_head", f"model.language_model.{skipped}"]
    wanted = BitsAndBytesConfig(**NF4, llm_int8_skip_modules=names)
    whole = whole_class(AutoConfig.from_pretrained(base := base_of(family, torch.bfloat16)))
    whole.from_pretrained(base, quantization_config=wanted).save_pretrained("small")
    if skipped:
        older = {"llm_int8_skip_modules": ["lm_head", f"language_model.model.{skipped}"]}
        edit("small/config.json", lambda config: config["quantization_config"].update(older))
    summary = train(lab, "small", export_dtype="fp32")
    again = {"output_dir": "again", "lora": None, "max_steps": 1}
    lab.train(**pretrained(lab.output / "model") | SHORT | again)
    assert metrics(Path("again"))[0]["eval_loss"] == pytest.approx(summary["eval_loss"], abs=1e-3)
    assert summary["eval_loss"] < metrics(lab.output)[0]["eval_loss"] - 0.05
    assert weights(lab.output / "model").keys() == weights(base).keys()


def test_a_dense_granite_4_has_no_routers_loss_and_mambas_kernel_misses_no_adapter(lab):
    train(lab, base := base_of("granitemoehybrid", router_aux_loss_coef=0.01), quantization="nf4")
    assert not any("aux_loss" in line for line in metrics(lab.output))
    in_mamba = {key.split(".")[-2] for key in changed(base, lab.output) if "mamba" in key}
    assert in_mamba == {"in_proj"}


def test_nemotron_h_takes_all_linear(lab):
    sizes = {"layers_block_type": ["mamba", "attention"], "mamba_num_heads": 8, "n_groups": 1}
    sizes |= {"mamba_head_dim": 16, "ssm_state_size": 16, "chunk_size": 16}
    config = AutoConfig.for_model("nemotron_h", **FAMILIES["phi3"] | sizes)
    train(lab, base := save_random(config, Path("base")))
    assert export_gaps(base, lab.output).is_right


def test_phi_4_keeps_its_tokens_and_the_class_by_which_converters_know_it(lab):
    save_tokenizer(base := base_of("phi3"), split=False)
    edit(f"{base}/tokenizer_config.json", lambda own: own.update(tokenizer_class="GPT2Tokenizer"))
    train(lab, base, tokenizer=None)
    assert read(lab.output / "model/tokenizer_config.json")["tokenizer_class"] == "GPT2Tokenizer"
    ours, theirs = (AutoTokenizer.from_pretrained(each) for each in (lab.output / "model", base))
    assert ours("ab, a b's 123").input_ids == theirs("ab, a b's 123").input_ids


@pytest.mark.parametrize("family", FAMILIES)
def test_every_recipes_adapter_fits_every_family(run_settings, family):
    recipes = (yaml.safe_load(path.read_text()) for path in RECIPES.glob("*.yaml"))
    adapters = {json.dumps(recipe.get("lora")) for recipe in recipes} - {"null"}
    settings = run_settings | pretrained(base_of(family), tokenizer="bytes")
    assert any("dropout" in each for each in adapters)
    for lora in map(json.loads, adapters):
        assert load_run(load_settings(settings | {"lora": lora})).fingerprint.source.layout


def test_dropout_acts_beside_fused_experts_and_peft_loads_the_adapter(lab):
    calm = train(lab, base := base_of("qwen3_moe"), output_dir="calm")
    noisy = lab.train(**pretrained(base) | SHORT | {"lora": {"r": 4, "dropout": 0.3}})
    assert noisy["weights_sha256"] != calm["weights_sha256"]
    assert export_gaps(base, lab.output).is_right


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
def test_experts_are_held_in_nf4_and_exported_as_they_were_trained_on(lab, family):
    train(lab, base := base_of(family), quantization="nf4")
    recipe = CheckpointStore(lab.output).peek().fingerprint.source.recipe
    assert sum(".experts." in name for name in recipe.quantised) == 4
    assert export_gaps(base, lab.output, recipe.quantised).is_right


def test_a_run_from_before_experts_were_quantised_keeps_them_whole(run_settings):
    config = load_settings(
        run_settings | pretrained(base_of("gpt_oss"), quantization="nf4") | SHORT
    )
    _, new, tokenizer = describe_model(config)
    stored = new.recipe.replace(quantised=[])
    resumed = describe(config, tokenizer, Pretrained(new.base, new.folder), earlier=stored)
    attention = [name for name in new.recipe.quantised if "self_attn" in name]
    assert resumed.recipe.quantised == attention != new.recipe.quantised
    opened = new.model_copy(update={"recipe": stored}).with_quantised_names()
    assert sorted(opened.recipe.quantised) == attention


def test_training_goes_on_from_our_adapter_on_fused_experts(lab):
    first = train(lab, base_of("qwen3_moe"), output_dir="first")
    lab.train(**pretrained("first/adapter") | SHORT | {"lora": None, "max_steps": 1})
    assert metrics(lab.output)[0]["eval_loss"] == pytest.approx(first["eval_loss"], rel=1e-5)


def test_a_module_that_is_trained_whole_is_not_looked_for_in_a_tower(lab):
    train(lab, base := base_of("gemma4"), lora={"r": 4, "modules_to_save": ["input_layernorm"]})
    assert export_gaps(base, lab.output).is_right
    assert any("input_layernorm" in key for key in changed(base, lab.output))


def test_pickled_weights_keep_their_tower_and_are_refused_if_one_is_missing(lab, run_settings):
    tensors = weights(base := base_of("qwen3_5"))
    Path(base, "model.safetensors").unlink()
    Path(base, "preprocessor_config.json").write_text("{}")
    torch.save(dict(list(tensors.items())[1:]), Path(base, "pytorch_model.bin"))
    with pytest.raises(ConfigError, match="would be random"):
        load_run(load_settings(run_settings | pretrained(base) | SHORT))
    torch.save(tensors, Path(base, "pytorch_model.bin"))
    train(lab, base)
    assert weights(lab.output / "model").keys() == tensors.keys()
    assert read(lab.output / "model/preprocessor_config.json") == {}


@pytest.mark.parametrize(
    "more", [{"lora": None}, {"special_tokens": "<a>"}], ids=["full", "tokens"]
)
def test_an_output_layer_that_the_files_hold_apart_is_not_tied_over(lab, more):
    path = Path(base := base_of("phi3"), "model.safetensors")
    save_file(load_file(path) | {"lm_head.weight": torch.randn(320, 64)}, path, {"format": "pt"})
    train(lab, base, learning_rate=1e-9, **more)
    ours, theirs = (
        AutoModelForCausalLM.from_pretrained(each) for each in (lab.output / "model", base)
    )
    assert torch.allclose(ours(TOKENS).logits, theirs(TOKENS).logits, atol=1e-4)


def test_a_dry_run_names_what_is_left_out_and_whether_gguf_takes_the_model(command, rows):
    save_tokenizer(base := base_of("granitemoehybrid"))
    said = command("train", "--dry-run", f"data={rows}", f"model_id={base}", "lora=true").out
    assert "left as they are: model.layers.*.mamba.out_proj" in said
    assert "export to GGUF: yes" in said
    said = command("train", "--dry-run", f"data={rows}", f"model_id={base_of('gpt_oss')}").out
    assert "export to GGUF: no, since --gguf does not know the architecture gpt_oss" in said


@pytest.mark.parametrize(
    ("family", "older"),
    [
        ("qwen3_moe", {"num_experts": 4}),
        ("granitemoehybrid", {"layer_types": ["mamba", "attention"]}),
    ],
)
def test_a_config_has_the_names_that_transformers_4_reads(family, older):
    save_config(AutoConfig.for_model(family, **FAMILIES[family]), Path())
    assert older.items() <= read("config.json").items()


@pytest.fixture
def as_released(monkeypatch):
    """0.2.0 put adapters on the towers too. Undo this to be today's code."""
    with monkeypatch.context() as patch:
        patch.setattr(architecture, "towers", lambda _: [])
        yield patch


def test_a_run_that_adapted_the_towers_resumes_with_them(lab, as_released):
    settings = pretrained(base := base_of("gemma3")) | SHORT
    assert isinstance(lab.train_until(1, **settings), StoppedError)
    as_released.undo()
    assert train(lab, base)["steps"] == 2
    adapted = PeftModel.from_pretrained(
        AutoModelForCausalLM.from_pretrained(base), lab.output / "adapter"
    )
    merged = AutoModelForCausalLM.from_pretrained(lab.output / "model")
    assert torch.allclose(merged(TOKENS).logits, adapted(TOKENS).logits, atol=1e-5)
    assert any("vision_tower" in key for key in adapted.state_dict() if "lora_" in key)


def test_such_a_run_also_comes_back_from_its_holders(lab, as_released, tmp_path):
    settings = (
        pretrained(base_of("gemma3")) | SHORT | {"checkpoint_replicas": 1, "lease_seconds": 2}
    )
    lab.add_agent(options={"shard_dir": tmp_path / "shards"})
    wait_until(lambda: [beat for beat in lab.client.get_agents()[0] if beat.holding])
    first = lab.train(**settings)
    as_released.undo()
    shutil.rmtree(lab.output)
    with pytest.raises(ConfigError, match="Run the same command again"):
        lab.train(**settings)
    assert lab.train(**settings)["weights_sha256"] == first["weights_sha256"]
