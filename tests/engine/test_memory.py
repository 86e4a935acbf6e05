"""The estimate of an agent's memory, and what --dry-run and doctor make of it."""

from pathlib import Path

import pytest
import torch
from transformers import AutoConfig

from cloud_agents.config import load_settings
from cloud_agents.engine import devices
from cloud_agents.engine.pretrained import Pretrained
from cloud_agents.engine.source import describe
from cloud_agents.jobs import Base
from cloud_agents.reporting.fit import fit

CUDA = torch.device("cuda:0")
QLORA = Path(__file__).parents[2] / "config/qlora.yaml"
QWEN_7B = {"num_hidden_layers": 28, "hidden_size": 3584, "intermediate_size": 18944}
QWEN_7B |= {"num_attention_heads": 28, "num_key_value_heads": 4, "vocab_size": 152064}


@pytest.fixture
def card(monkeypatch):
    def insert(capability, gigabytes=12):
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
        monkeypatch.setattr(devices, "memory", lambda _: gigabytes * 1e9)

    return insert


def test_the_qlora_recipe_fits_12_gb_and_a_run_that_does_not_is_told_what_would(card):
    card((8, 6))
    AutoConfig.for_model("qwen2", **QWEN_7B).save_pretrained("qwen")
    base = Pretrained(Base(sha256="0" * 64), Path("qwen"))
    plain = ["quantization=none", "gradient_checkpointing=false", "lora=false"]
    configs = [load_settings(QLORA, changes) for changes in ([], plain)]
    small, large = (fit(c, describe(c, None, base), None, 2048, CUDA) for c in configs)
    assert (small.fits, large.fits, round(small.needed / 1e9)) == (True, False, 10)
    assert "gradient_checkpointing=true lora=true quantization=nf4 it needs" in large.text


def test_doctor_and_a_dry_run_say_whether_the_run_fits(command, card, rows, base_model):
    words = [f"data={rows}", f"model_id={base_model}"]
    assert "so it fits this machine's cpu" in command("train", "--dry-run", *words).out
    card(None, gigabytes=0.1)
    ended = command("doctor", "--only", "memory", *words)
    assert (ended.status, "does not fit" in ended.out) == (1, True)
