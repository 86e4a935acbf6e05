"""GGUF files, read by transformers and the gguf package. `benchmarks/exports.py` has llama.cpp."""

import errno
import json
import shlex
import subprocess
import sys
from pathlib import Path

import gguf
import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.support.families import saved
from tests.support.samples import pretrained, save_tokenizer

pytestmark = pytest.mark.two_jobs

TOKENS = torch.tensor([[5, 6, 7, 8, 9, 10]])
KILLED = """
import os, sys
from pathlib import Path
from cloud_agents.system.files import atomic_large_file
with atomic_large_file(Path(sys.argv[1])) as path:
    path.write_text("half")
    os.kill(os.getpid(), 9)
"""


@pytest.fixture
def tune(lab):
    def tune(family="llama", *, split=True, config=None, **settings):
        own = {"vocab_size": 258, "eos_token_id": 257, "initializer_range": 0.1}
        saved("base", family, **own | (config or {}))
        save_tokenizer("base", split=split)
        lab.add_agent()
        lab.train(**pretrained("base", lora={"r": 4}, learning_rate=0.01, max_steps=1) | settings)
        return f"output_dir={lab.output}"

    return tune


def field(reader, key):
    return reader.fields[key].contents()


@pytest.mark.parametrize("family", ["llama", "qwen3"])
def test_the_file_gives_the_logits_of_the_trained_model(family, tune, lab, command):
    config = {"rope_parameters": {"rope_type": "default", "rope_theta": 77.0}, "head_dim": 128}
    run = tune(family, config=config, system_prompt="Be so.")
    ended = command("export", run, "--gguf", "--to", "my model")
    assert ended.status == 0, ended.err
    assert r'{{ "Be so.\x0a\x0a" }}{{ .Prompt }}' in Path("my model/Modelfile").read_text()
    create = shlex.split(ended.out.partition("For Ollama:")[2])
    assert create == ["ollama", "create", "my-model", "-f", "my model/Modelfile"]
    read = AutoModelForCausalLM.from_pretrained("my model", gguf_file="model.gguf")
    trained = AutoModelForCausalLM.from_pretrained(lab.output / "model")
    assert torch.allclose(read(TOKENS).logits.float(), trained(TOKENS).logits, atol=0.01)


def test_a_qlora_run_brings_its_added_tokens_its_template_and_its_end(tune, lab, command):
    added = {"chat_template": "chatml", "special_tokens": "<sum>", "system_prompt": 'Say """}}.'}
    run = tune(quantization="nf4", max_length=200, **added)
    tokenizer = AutoTokenizer.from_pretrained(lab.output / "model")
    trained = load_file(lab.output / "model/model.safetensors")
    for kind, error in {"q8_0": 0.01, "q4_0": 0.15}.items():
        assert command("export", run, "--gguf", kind, "--to", "out").status == 0
        reader = gguf.GGUFReader("out/model.gguf")
        tensors = {each.name: each for each in reader.tensors}
        assert tensors["blk.1.ffn_up.weight"].tensor_type.name == kind.upper()
        names = {"token_embd": "embed_tokens", "blk.1.ffn_up": "layers.1.mlp.up_proj"}
        for theirs, ours in names.items():
            tensor, expected = tensors[f"{theirs}.weight"], trained[f"model.{ours}.weight"]
            values = torch.tensor(gguf.dequantize(tensor.data, tensor.tensor_type))
            assert (values - expected).norm() < error * expected.norm()
    tokens = field(reader, "tokenizer.ggml.tokens")
    assert tokens[: len(tokenizer)] == tokenizer.convert_ids_to_tokens(range(len(tokenizer)))
    kinds = field(reader, "tokenizer.ggml.token_type")
    assert kinds[tokens.index("<sum>")] == gguf.TokenType.USER_DEFINED  # It shows in an answer.
    assert kinds[tokens.index("<|im_end|>")] == gguf.TokenType.CONTROL
    assert tokens[field(reader, "tokenizer.ggml.eos_token_id")] == "<|im_end|>"
    assert field(reader, "tokenizer.chat_template") == tokenizer.chat_template
    modelfile = Path("out/Modelfile").read_text()
    assert modelfile.count('"""') == 2 and r"Say \x22\x22\x22}}." in modelfile


@pytest.mark.parametrize(
    ("family", "changes", "named"),
    [
        ("gpt2", {}, "the architecture gpt2"),
        ("llama", {"config": {"hidden_act": "relu"}}, "llama with the activation relu"),
        ("llama", {"split": False}, "this tokenizer"),
    ],
)
def test_what_is_not_known_is_refused_by_name(family, changes, named, tune, command):
    ended = command("export", tune(family, **changes), "--gguf", "--to", "out")
    assert ended.status == 2
    assert named in ended.err and "convert_hf_to_gguf.py" in ended.err
    assert not Path("out").exists()


def test_a_full_disk_or_a_kill_keeps_the_last_file_and_leaves_no_other(tune, command, monkeypatch):
    def files():
        return {path.name: path.read_bytes() for path in Path("out").iterdir()}

    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    run = tune()
    assert command("export", run, "--gguf", "--to", "out").status == 0
    before = files()
    monkeypatch.setattr(gguf.GGUFWriter, "write_tensor_data", full)
    ended = command("export", run, "--gguf", "q8_0", "--to", "out")
    assert (ended.status, "No space left" in ended.err, files()) == (1, True, before)
    assert subprocess.run([sys.executable, "-c", KILLED, "out/model.gguf"]).returncode == -9
    assert files() == before if sys.platform == "linux" else before.items() <= files().items()


def test_a_folder_has_the_type_asked_for_and_the_names_that_transformers_4_reads(tune, command):
    rope = {"rope_type": "linear", "factor": 2.0}
    run = tune(config={"rope_parameters": rope | {"rope_theta": 77.0}}, chat_template="chatml")
    assert command("export", run, "--dtype", "bf16", "--to", "out").status == 0
    assert {each.dtype for each in load_file("out/model.safetensors").values()} == {torch.bfloat16}
    config = json.loads(Path("out/config.json").read_text())
    assert (config["rope_theta"], config["rope_scaling"]) == (77, rope)
    read = AutoModelForCausalLM.from_pretrained("out").config
    assert read.rope_parameters == rope | {"rope_theta": 77}
    assert "extra_special_tokens" not in json.loads(Path("out/tokenizer_config.json").read_text())
    assert AutoTokenizer.from_pretrained("out")("<|im_start|>ab").input_ids == [258, 256]
