from pathlib import Path

import pytest
from transformers import AutoTokenizer, GPT2Config, LlamaConfig, Qwen2Config

from cloud_agents.data import load_tokenizer
from cloud_agents.errors import ConfigError

TEXT = " Āa , é\r\n<0x41> 😀\0\x7f"


def test_the_byte_tokenizer_has_one_token_for_each_byte(byte_tokenizer):
    assert (len(byte_tokenizer), byte_tokenizer.eos_token_id) == (256, 0)
    assert byte_tokenizer(TEXT)["input_ids"] == list(TEXT.encode())
    assert byte_tokenizer.decode(list(TEXT.encode())) == TEXT


@pytest.mark.parametrize("config", [GPT2Config, LlamaConfig, Qwen2Config])
def test_the_saved_byte_tokenizer_loads_with_plain_transformers(config, byte_tokenizer):
    config().save_pretrained("model")
    byte_tokenizer.save_pretrained("model")
    for loaded in (AutoTokenizer.from_pretrained("model"), load_tokenizer("model")):
        assert (len(loaded), loaded.eos_token_id) == (256, 0)
        assert loaded(TEXT)["input_ids"] == list(TEXT.encode())


@pytest.mark.parametrize("leftover", [None, "tokenizer_config.json", "tokenizer.json"])
def test_a_model_folder_without_its_tokenizer_is_an_error_that_says_so(leftover):
    GPT2Config().save_pretrained("model")
    if leftover:
        Path("model", leftover).write_text("{}")
    with pytest.raises(ConfigError, match="tokenizer files"):
        load_tokenizer("model")


def test_a_wrong_path_is_not_looked_for_on_the_hub():
    with pytest.raises(ConfigError, match="not a folder or a Hub id"):
        load_tokenizer("./runs/model")


def test_a_model_that_the_hub_does_not_give_is_named(monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with pytest.raises(ConfigError, match=r"nobody/nothing is not a folder here.*model_id"):
        load_tokenizer("nobody/nothing")
