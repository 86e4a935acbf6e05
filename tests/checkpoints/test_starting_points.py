"""The models that people start from: adapters, bases without a template, and faulty files."""

import json
from pathlib import Path

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from cloud_agents.checkpoints.checkpoint import Checkpoint
from cloud_agents.checkpoints.store import CheckpointStore
from cloud_agents.config import load_settings
from cloud_agents.errors import ConfigError
from cloud_agents.training.loading import load_run
from tests.support.lab import metrics
from tests.support.samples import pretrained, save_model

pytestmark = pytest.mark.two_jobs

TOKENS = torch.tensor([[5, 6, 7, 8]])
SHORT = {"learning_rate": 0.01, "max_steps": 2}


def edit(path, **values):
    Path(path).write_text(json.dumps(json.loads(Path(path).read_text()) | values))


def first_eval_loss(output):
    return metrics(Path(output))[0]["eval_loss"]


def test_files_that_lack_weights_are_refused_by_name(run_settings):
    path = save_model(Path("renamed")) / "model.safetensors"
    save_file({f"_orig_mod.{name}": each for name, each in load_file(path).items()}, path)
    with pytest.raises(ConfigError, match=r"lack the weights .*embed_tokens.*_orig_mod"):
        load_run(load_settings(run_settings | pretrained("renamed", lora=True)))


def test_a_model_with_an_unused_temperature_exports(lab):
    edit(save_model(Path("warm")) / "generation_config.json", temperature=0.7, top_p=0.8)
    lab.add_agent()
    lab.train(**pretrained("warm", **SHORT))
    assert AutoModelForCausalLM.from_pretrained(lab.output / "model").generation_config.top_p == 0.8


@pytest.mark.parametrize("tied", [True, False], ids=["tied", "untied"])
@pytest.mark.parametrize(
    "more",
    [
        {"lora": {"r": 4, "use_rslora": True, "modules_to_save": ["embed_tokens", "lm_head"]}},
        {"lora": {"r": 4}, "special_tokens": ["abc", "z"], "chat_template": "chatml"},
    ],
    ids=["modules", "tokens"],
)
def test_what_is_trained_beside_an_adapter_is_exported_and_goes_on(lab, tied, more):
    base = save_model(Path("base"), tie_word_embeddings=tied)
    lab.add_agent()
    first = lab.train(**pretrained(base, **SHORT, **more, max_length=200))
    model = AutoModelForCausalLM.from_pretrained(base)
    before = model.get_input_embeddings().weight.detach().clone()
    model.resize_token_embeddings(len(AutoTokenizer.from_pretrained(lab.output / "adapter")))
    adapted = PeftModel.from_pretrained(model, lab.output / "adapter")
    merged = AutoModelForCausalLM.from_pretrained(lab.output / "model")
    tokens = torch.tensor([[5, 122, merged.config.vocab_size - 1, 8]])
    assert torch.allclose(merged(tokens).logits, adapted(tokens).logits, atol=1e-5)
    assert not torch.equal(merged.get_input_embeddings().weight[122], before[122])

    again = more | {"output_dir": "again", "max_length": 200, "lora": None}
    lab.train(**pretrained(lab.output / "adapter", **SHORT, **again))
    assert first_eval_loss("again") == pytest.approx(first["eval_loss"], rel=1e-5)


@pytest.mark.parametrize("lora", [None, True], ids=["full", "lora"])
def test_a_base_that_is_given_a_template_answers_and_stops_with_only_transformers(lab, lora):
    rows = [{"prompt": str(n), "completion": "ok"} for n in range(4)]
    Path("ok.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    settings = {"data": "ok.jsonl", "eval_fraction": 0, "jobs_per_step": 1, "steps_per_epoch": 50}
    settings |= {"chat_template": "chatml", "system_prompt": "Hi", "learning_rate": 0.01}
    lab.add_agent()
    lab.train(**pretrained(save_model(Path("base")), lora=lora, special_tokens="ok", **settings))
    tokenizer = AutoTokenizer.from_pretrained(lab.output / "model")
    asked = tokenizer.apply_chat_template(
        [{"role": "user", "content": "2"}], add_generation_prompt=True, return_tensors="pt"
    )
    output = AutoModelForCausalLM.from_pretrained(lab.output / "model").generate(
        **asked, max_new_tokens=9
    )
    assert tokenizer.decode(output[0]) == (
        "<|im_start|>system\nHi<|im_end|>\n<|im_start|>user\n2<|im_end|>\n"
        "<|im_start|>assistant\nok<|im_end|>"
    )


def test_a_template_from_a_file_is_exported_after_the_file_is_gone(lab, base_model, command):
    source = "{% for m in messages %}{{ m.content }}<end>{% endfor %}"
    Path("own.jinja").write_text(source, "utf-16")
    lab.add_agent()
    lab.train(**pretrained(base_model, **SHORT, chat_template="own.jinja", special_tokens="<end>"))
    Path("own.jinja").unlink()
    assert command("export", *lab.command_line(), "--to", "out").status == 0
    assert AutoTokenizer.from_pretrained("out").chat_template == source
    assert 256 in json.loads(Path("out/generation_config.json").read_text())["eos_token_id"]


def test_training_goes_on_from_an_adapter_of_pefts(run_settings, base_model):
    config = LoraConfig(r=2, init_lora_weights=False, rank_pattern={"v_proj": 3})
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(base_model), config)
    model.save_pretrained("theirs")
    plan, fingerprint, _ = load_run(load_settings(run_settings | pretrained("theirs")))
    found, theirs = fingerprint.source.initial_weights().named, dict(model.named_parameters())
    assert (len(found), plan.config.peak_learning_rate) == (8, 2e-4)
    assert all(torch.equal(tensor, theirs[name]) for name, tensor in found.items())
    with pytest.raises(ConfigError, match=r"lora\.r is 8, and the adapter theirs has 2"):
        load_run(load_settings(run_settings | pretrained("theirs", lora={"r": 8})))
    with pytest.raises(ConfigError, match=r"adds <ans>, which the adapter .* does not train"):
        load_run(load_settings(run_settings | pretrained("theirs", special_tokens="<ans>")))
    edit("theirs/adapter_config.json", use_dora=True)
    with pytest.raises(ConfigError, match="use_dora"):
        load_run(load_settings(run_settings | pretrained("theirs")))


def test_a_run_that_the_first_release_misread_is_offered_two_ways(lab, command):
    """That release passed over a history, so it read these rows as if they had none."""

    def write(**more):
        rows = [{"prompt": f"{n}?", "completion": "yes", **more} for n in range(30)]
        Path("rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))

    write()
    lab.train_until(2, data="rows.jsonl")
    write(history=[["Hello", "Hi"]])
    assert "other data or settings" in command("train", *lab.command_line(data="rows.jsonl")).err
    stopped = Checkpoint.read(path := CheckpointStore(lab.output).find("last"))
    stopped.fingerprint.reading = 1
    stopped.write(Path("first.pt"))
    Path("first.pt").replace(path)

    refusal = command("train", *lab.command_line(data="rows.jsonl")).err
    assert all(part in refusal for part in ("misread", "a history", "anew", "reread_data=true"))
    assert command("export", *lab.command_line()).status == 0
    lab.add_agent()
    summary = lab.train(data="rows.jsonl", reread_data=True)
    assert summary["bit_exact_reason"] == "the data was read in another way after step 2"
