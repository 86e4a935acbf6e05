"""The estimate of an agent's memory, and what --dry-run and doctor make of it."""

import re
from itertools import accumulate
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import torch
from transformers import AutoConfig, LlamaModel

from cloud_agents.config import load_settings
from cloud_agents.device_check.families import FAMILIES
from cloud_agents.engine import memory
from cloud_agents.engine.pretrained import Pretrained
from cloud_agents.engine.replica import Replica
from cloud_agents.engine.source import describe
from cloud_agents.jobs import Base, Sampling
from cloud_agents.reporting.fit import fit
from cloud_agents.system import machine
from cloud_agents.work.rows import TokenRow
from tests.support import families
from tests.support.samples import SFT, one_leaf

CPU, CUDA = torch.device("cpu"), torch.device("cuda:0")
QLORA = Path(__file__).parents[2] / "config/qlora.yaml"
QWEN_7B = {"num_hidden_layers": 28, "hidden_size": 3584, "intermediate_size": 18944}
QWEN_7B |= {"num_attention_heads": 28, "num_key_value_heads": 4, "vocab_size": 152064}
BASE = Pretrained(Base(sha256="0" * 64), Path("base"))
GRPO = {"objective": "grpo", "rewards": "exact", "lora": True, "eval_fraction": 0}


@pytest.fixture
def card(monkeypatch):
    def insert(free):
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (8, 6))
        monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (free * 1e9, 80e9))

    return insert


@pytest.fixture
def without_holes(monkeypatch):
    monkeypatch.setattr(memory, "HOLES", 1)
    monkeypatch.setattr(memory, "HOLES_OF_A_CACHE", 1)


def described(family, changes=(), **settings):
    shape = FAMILIES.get(family) or families.FAMILIES[family] | {"vocab_size": 256}
    tokens = dict.fromkeys(["bos_token_id", "eos_token_id", "pad_token_id"])
    AutoConfig.for_model(family, **tokens | shape | dict(changes)).save_pretrained(BASE.folder)
    config = load_settings({"max_length": 512} | settings)
    return config, describe(config, None, BASE)


def rows_of(*lengths):
    rows = [TokenRow.uncounted(torch.randint(256, [length])) for length in lengths]
    return [row._replace(counted=~row.counted) for row in rows]


def real_peak(recipe, request):
    """The most bytes that torch's allocator has given out during the request, by its profiler."""
    replica = Replica.build(recipe, None, CPU, 1, SFT)
    for parameter in replica.network.trained().values():
        torch.nn.init.normal_(parameter, std=0.02)
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        replica.perform(request)
    events = sorted(profile.kineto_results.events(), key=lambda event: event.start_ns())
    return max(accumulate(event.nbytes() for event in events if event.name() == "[memory]"))


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {}),
        ("llama", {"lora": True, "precision": "bf16"}),
        ("llama", {"lora": True, "gradient_checkpointing": True}),
        ("gpt2", {"multi_token_prediction": {"heads": 1}}),
        ("mixtral", {}),
        ("gemma4", {"lora": True}),
        ("gpt_oss", {"lora": True}),
        ("granitemoehybrid", {"lora": True}),
        ("qwen3_5", {"lora": True}),
    ],
)
def test_a_traced_pass_has_the_peak_of_a_real_one(without_holes, family, settings):
    recipe, request = described(family, **settings)[1].recipe, one_leaf(rows_of(256, 250, 240), 3)
    traced = memory.for_passes(recipe, None, SFT, [request], CPU)
    assert traced == pytest.approx(real_peak(recipe, request), rel=0.05)


def test_a_trace_ends_early_only_past_its_limit():
    passes = described("llama")[1].recipe, None, SFT, [one_leaf(rows_of(256), 1)], CPU
    whole = memory.for_passes(*passes)
    assert whole / 2 < memory.for_passes(*passes, whole / 2) < whole
    assert memory.for_passes(*passes, whole + 1) == whole


def test_logits_are_traced_in_pieces(without_holes):
    recipe = described("llama", {"vocab_size": 100_000}, lora=True)[1].recipe
    traced = memory.for_passes(recipe, None, SFT, [request := one_leaf(rows_of(256), 1)], CPU)
    assert traced == pytest.approx(real_peak(recipe, request), rel=0.05)


@pytest.mark.parametrize(
    ("family", "prompt", "new"), [("llama", 8, 48), ("gemma2", 8, 48), ("qwen3_5", 100, 4)]
)
def test_traced_generation_has_the_peak_of_a_real_one(without_holes, family, prompt, new):
    recipe = described(family, {"head_dim": 128} if family != "qwen3_5" else {})[1].recipe
    sampling = Sampling(count=16, temperature=1, max_new_tokens=new, ends=[])
    request = one_leaf(rows_of(prompt, prompt - 1), 2, "generation", sampling=sampling)
    traced = memory.for_passes(recipe, None, SFT, [request], CPU)
    assert traced == pytest.approx(real_peak(recipe, request), rel=0.05)


@pytest.mark.parametrize(
    ("family", "changes"), [("gpt2", {"attn_pdrop": 0.1}), ("deepseek_v3", {})]
)
def test_on_a_gpu_attention_is_fused_where_a_cpu_keeps_all_scores(card, family, changes):
    card(12)
    recipe = described(family, changes, gradient_checkpointing=True)[1].recipe
    request, scores = one_leaf(rows_of(*[1024] * 8), 8), 8 * 4 * 1024**2 * 4
    peaks = [memory.for_passes(recipe, None, SFT, [request], device) for device in (CUDA, CPU)]
    assert peaks[0] < scores < peaks[1]


def test_the_cache_of_all_answers_to_a_pass_of_prompts_is_counted(card):
    card(12)
    shape = {"num_hidden_layers": 8, "head_dim": 512}
    batch = {"batch_size": 16, "global_batch_size": 16, "gradient_checkpointing": True}
    run = described("llama", shape, **GRPO | batch, max_new_tokens=1000)
    cache = 16 * 8 * 1024 * 8 * 2 * (2 * 512) * 2  # Answers, tokens, layers, keys and values, bf16.
    assert cache < fit(*run, None, 24, CUDA).needed - memory.BARE["gpu"] < 1.6 * cache


def test_a_cache_that_does_not_fit_is_told_shorter_answers(card):
    card(1.13)
    small = {"batch_size": 1, "gradient_checkpointing": True, "quantization": "nf4"}
    run = described("llama", {"head_dim": 256}, **GRPO | small, max_new_tokens=2000)
    assert "With max_new_tokens=" in fit(*run, None, 24, CUDA).text


def test_answers_are_traced_only_as_far_as_the_models_context():
    run = described("gpt2", {"n_positions": 512}, **GRPO)
    assert fit(*run, None, 512, CPU).text.startswith("it fits")


def test_the_qlora_recipe_fits_12_gb_and_a_run_that_does_not_is_told_what_would(card):
    card(12)
    AutoConfig.for_model("qwen2", **QWEN_7B).save_pretrained(BASE.folder)
    plain = ["quantization=none", "gradient_checkpointing=false", "lora=false"]
    configs = [load_settings(QLORA, changes) for changes in ([], plain)]
    small, large = (fit(c, describe(c, None, BASE), None, 2048, CUDA) for c in configs)
    assert (small.fits, large.fits, round(small.needed / 1e9)) == (True, False, 9)
    assert re.search(r"With lora=true it needs [\d.]+ GB, streamed", large.text)


def test_a_large_card_that_others_have_filled_is_too_small(card):
    card(0.5)
    assert "not fit the 500 MB free" in fit(*described("llama"), None, 64, CUDA).text


def test_doctor_and_a_dry_run_say_whether_the_run_fits(command, monkeypatch, rows, base_model):
    words = [f"data={rows}", f"model_id={base_model}"]
    assert "so it fits the" in command("train", "--dry-run", *words).out
    full = psutil.virtual_memory()._replace(available=10**8)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: full)
    ended = command("doctor", "--only", "memory", "agents=1", *words)
    assert (ended.status, "not fit the 100 MB free on this machine's cpu" in ended.out) == (1, True)


def test_a_model_that_cannot_be_traced_is_judged_by_its_weights(
    command, monkeypatch, rows, base_model
):
    monkeypatch.setattr(LlamaModel, "forward", lambda model, **_: model.norm.weight.tolist())
    ended = command("train", "--dry-run", f"data={rows}", f"model_id={base_model}")
    assert ended.status == 0
    assert "it may fit" in ended.out and "Activations are not counted" in ended.out


@pytest.mark.parametrize(
    ("folder", "limit", "usage", "prefix"),
    [("", "max", "current", ""), ("memory", "limit_in_bytes", "usage_in_bytes", "total_")],
)
def test_a_container_has_free_what_only_cached_files_take_of_its_limit(
    tmp_path, monkeypatch, folder, limit, usage, prefix
):
    host = SimpleNamespace(total=9000, available=5000)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: host)
    (place := tmp_path / folder).mkdir(exist_ok=True)
    (place / f"memory.{usage}").write_text("700\n")
    (place / "memory.stat").write_text(f"{prefix}active_file 20\n{prefix}inactive_file 100\n")
    for text, free in [("1000", 420), ("8000", 5000), ("max", 5000)]:
        (place / f"memory.{limit}").write_text(text)
        assert machine.free_memory(tmp_path) == free


@pytest.mark.skipif(not machine._glibc(), reason="only glibc has these tunables")
def test_the_users_own_tunables_hold_and_ours_are_added_once(monkeypatch):
    monkeypatch.setenv("GLIBC_TUNABLES", own := "glibc.malloc.tcache_count=3")
    ((name, value),) = machine.compact_heap_environment().items()
    assert value.split(":")[::2] == ["glibc.malloc.tcache_count=0", own]
    monkeypatch.setenv(name, value)
    assert not machine.compact_heap_environment()
