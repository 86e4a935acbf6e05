"""What cannot be trained is refused from its config alone, and odd layers are left as they are."""

import json
import re
import shlex
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
from bitsandbytes.functional import dequantize_4bit, quantize_4bit
from safetensors.torch import load_file, save_file
from transformers import AutoConfig

from cloud_agents.config import load_settings
from cloud_agents.device_check.families import FAMILIES, TEXT, TOWER, save_random
from cloud_agents.errors import ConfigError
from cloud_agents.training.loading import describe_model, load_run
from tests.support.samples import examples, pretrained

SMALL = {"tokenizer": "bytes", "lora": True}
EXPERTS = TEXT | {"num_local_experts": 4, "num_experts_per_tok": 2}


@pytest.fixture
def from_the_hub(monkeypatch, run_settings):
    """Loads a run whose model has this config. Asking the Hub for weights fails the test."""

    def load(config, **changes):
        def download(_, *, allow_patterns, **__):
            if any("model*" in pattern for pattern in allow_patterns):
                pytest.fail("it asked for the weights")
            return Path("snapshot").resolve()

        config.save_pretrained("snapshot")
        monkeypatch.setattr("cloud_agents.engine.files.snapshot_download", download)
        monkeypatch.setattr("cloud_agents.system.hub.fetch", lambda _, __, get: get(False))
        load_run(load_settings(run_settings | pretrained("me/model") | SMALL | changes))

    return load


@pytest.mark.parametrize(
    ("kind", "sizes", "said"),
    [
        ("t5", {}, "is not a causal language model"),
        ("musicgen_decoder", {}, "is not a causal language model"),
        ("bert", TOWER, "with is_decoder: False, its tokens see those after them"),
        ("paligemma", {"text_config": TEXT, "vision_config": TOWER}, "see those after them"),
        ("idefics", TEXT | {"vision_config": TOWER}, "cannot be trained on text alone"),
        ("llama", TEXT | {"quantization_config": {"quant_method": "gptq"}}, "the original model"),
    ],
)
def test_a_model_is_refused_before_its_weights_are_downloaded(from_the_hub, kind, sizes, said):
    with pytest.raises(ConfigError, match=said):
        from_the_hub(AutoConfig.for_model(kind, **sizes))


@pytest.mark.skipif(bool(find_spec("timm")), reason="with timm, Gemma 3n can be built")
def test_gemma_3n_names_the_package_that_it_needs(from_the_hub):
    with pytest.raises(ConfigError, match="pip install timm"):
        from_the_hub(AutoConfig.for_model("gemma3n"))


def test_so_are_wrong_targets_bad_rows_and_a_config_that_would_not_export(
    from_the_hub, monkeypatch
):
    config = AutoConfig.for_model("llama", **TEXT)
    with pytest.raises(ConfigError, match="not found in the base model"):
        from_the_hub(config, lora={"target_modules": ["c_attn"]})
    with pytest.raises(ConfigError, match="down_proj is held in NF4"):
        from_the_hub(config, lora={"modules_to_save": ["down_proj"]}, quantization="nf4")
    with pytest.raises(ConfigError, match="no column"):
        from_the_hub(config, columns={"prompt": "absent"})
    monkeypatch.setattr("cloud_agents.checkpoints.export.save_config", None)
    with pytest.raises(ConfigError, match="could not be exported"):
        from_the_hub(config)


@pytest.mark.parametrize(
    ("kind", "sizes", "layer"),
    [
        ("phimoe", EXPERTS, "mlp.router"),  # It returns a tuple.
        ("rwkv", TEXT, "attention.output"),  # The model scales its weight.
        ("laguna", TEXT | {"num_experts": 4}, "shared_experts.up_proj"),  # PEFT loses it.
    ],
)
def test_a_layer_that_cannot_take_an_adapter_gets_none(kind, sizes, layer):
    AutoConfig.for_model(kind, **sizes).save_pretrained("base")
    settings = pretrained("base", max_length=8) | SMALL
    source = describe_model(load_settings(settings)).source
    assert any(path.endswith(layer) for path in source.recipe.left_out)
    assert source.layout and not any(layer in name for name in source.layout)


def test_experts_that_are_in_nf4_one_by_one_train_as_the_values_that_they_hold(replica_of):
    base = Path(
        save_random(AutoConfig.for_model("qwen3_moe", **FAMILIES["qwen3_moe"]), Path("moe"))
    )
    tensors = load_file(base / "model.safetensors")
    plain = dict(tensors)
    for key in [key for key in tensors if "_proj." in key]:
        tensors[key], state = quantize_4bit(tensors[key], quant_type="nf4")
        plain[key] = dequantize_4bit(tensors[key], state)
        tensors |= {
            f"{key}.{part}": each.clone() for part, each in state.as_dict(packed=True).items()
        }
    save_file(plain, base / "model.safetensors")
    expected = first_gradient(replica_of, base)
    save_file(tensors, base / "model.safetensors")
    mark_quantised(base, {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"})
    assert 0 < (first_gradient(replica_of, base) - expected).norm() < 0.01 * expected.norm()


def first_gradient(replica_of, base):
    replica = replica_of(model_id=str(base), lora={"r": 4})
    replica.compute(examples([30]), 1, 0, train=True)
    return replica.gradients.values


def mark_quantised(base, how):
    config = json.loads((base / "config.json").read_text())
    (base / "config.json").write_text(json.dumps(config | {"quantization_config": how}))


def in_mxfp4(tensors):
    for key in [key for key in tensors if key.endswith("_proj")]:
        experts, inputs, outputs = tensors.pop(key).shape
        shape = experts, outputs, inputs // 32
        tensors[f"{key}_blocks"] = torch.randint(256, (*shape, 16), dtype=torch.uint8)
        tensors[f"{key}_scales"] = torch.randint(120, 124, shape, dtype=torch.uint8)
    return {"quant_method": "mxfp4"}


def in_fp8(tensors):
    for key in [key for key in tensors if key.endswith("_proj.weight") and "language" in key]:
        tensors[key] = torch.ones_like(tensors[key]).to(torch.float8_e4m3fn)
        tensors[f"{key}_scale_inv"] = torch.tensor(0.125)
        tensors[key.replace("weight", "activation_scale")] = torch.tensor(1.0)
    return {
        "quant_method": "fp8",
        "activation_scheme": "static",
        "weight_block_size": None,
        "modules_to_not_convert": ["model.vision_tower", "model.multi_modal_projector", "lm_head"],
    }


@pytest.mark.parametrize(("family", "quantise"), [("gpt_oss", in_mxfp4), ("mistral3", in_fp8)])
def test_the_advised_command_makes_a_copy_that_trains(replica_of, monkeypatch, family, quantise):
    base = Path(save_random(AutoConfig.for_model(family, **FAMILIES[family]), Path("it's")))
    stored = quantise(tensors := load_file(base / "model.safetensors"))
    save_file(tensors, base / "model.safetensors")
    mark_quantised(base, stored)

    with pytest.raises(ConfigError, match=f"quantised with {stored['quant_method']}") as refusal:
        replica_of(model_id=str(base))
    _, flag, program, *arguments = shlex.split(str(refusal.value).splitlines()[-1])
    monkeypatch.setattr(sys, "argv", [flag, *arguments])
    exec(program, {})
    assert (of_the_copy := first_gradient(replica_of, arguments[-1])).any()
    if family == "gpt_oss":  # An adapter needs no copy.
        assert torch.equal(first_gradient(replica_of, base), of_the_copy)
        return
    copy = load_file(Path(arguments[-1], "model.safetensors"))
    down = [each for key, each in copy.items() if re.search(r"down_proj(.weight)?$", key)]
    assert sum(bool((each == 0.125).all()) for each in down) == TEXT["num_hidden_layers"]
