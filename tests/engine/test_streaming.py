"""A base that is streamed gives the bits of one that is resident."""

import gc
import logging
import weakref
from pathlib import Path

import pytest
import torch
from transformers import AutoConfig

from cloud_agents.config import load_settings
from cloud_agents.device_check.families import FAMILIES, save_random
from cloud_agents.engine import nf4
from cloud_agents.engine.frozen.base import FrozenBase
from cloud_agents.engine.frozen.cache import LayerCache, cached_files
from cloud_agents.engine.frozen.stream import LayerStream
from cloud_agents.engine.loading import Placement
from cloud_agents.jobs import Sampling
from cloud_agents.training.loading import load_run
from tests.support.families import saved
from tests.support.samples import SFT, examples, one_leaf, save_model

ROWS = examples([40, 38, 21])
CPU, STREAMED = torch.device("cpu"), Placement(is_checkpointed=True, kept=0, tokens=120)
NOISY, NF4 = {"lora": {"r": 4, "dropout": 0.2}}, {"quantization": "nf4"}
DEEP = {"num_hidden_layers": 9}


def this_years(family):
    return lambda: save_random(AutoConfig.for_model(family, **FAMILIES[family]), Path("base"))


def hybrid_with_experts():
    sizes = FAMILIES["qwen3_5"]["text_config"] | {"num_experts": 4, "num_experts_per_tok": 2}
    sizes |= {"moe_intermediate_size": 64, "shared_expert_intermediate_size": 64}
    save_random(AutoConfig.for_model("qwen3_next", **sizes), Path("base"))


CASES = {
    "dropout": (lambda: saved("base", "llama", attention_dropout=0.1, **DEEP), {}),
    "nf4": (lambda: saved("base", "qwen2", **DEEP), NF4),
    "bf16": (lambda: saved("base", "llama"), {"precision": "bf16"}),
    "fp16 over nf4": (lambda: saved("base", "llama"), NF4 | {"precision": "fp16"}),
    "tied, in nf4": (lambda: saved("base", "gpt2", resid_pdrop=0.1), NF4),
    "added tokens": (this_years("phi3"), {"special_tokens": ["<a>"]}),
    "a trained head": (lambda: saved("base", "llama"), {"lora": {"modules_to_save": ["lm_head"]}}),
    "sliding windows": (this_years("gemma3"), {}),
    "shared keys": (this_years("gemma4"), NF4),
    "experts": (this_years("qwen3_moe"), {}),
    "experts in nf4": (this_years("gpt_oss"), NF4),
    "hybrid": (this_years("qwen3_5"), NF4),
    "hybrid with experts, in nf4": (hybrid_with_experts, NF4),
    "mamba": (this_years("granitemoehybrid"), {}),
}


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("CLOUD_AGENTS_CACHE", str(tmp_path / "cache"))


@pytest.fixture
def build(rows):
    """Builds replicas of the model in `base`, whose adapters all have values."""

    def of(**changes):
        settings = {"data": rows, "max_length": 96, "model_id": "base", "tokenizer": "bytes"}
        source = load_run(load_settings(settings | NOISY | changes)).fingerprint.source

        def replica(placement):
            built = source.replica(CPU, 1, SFT, placement)
            built.weights.values.normal_(0, 0.05, generator=torch.Generator().manual_seed(0))
            return built

        return replica

    return of


@pytest.fixture
def deep(build):
    save_model(Path("base"), **DEEP, tie_word_embeddings=False)
    return build()


def gradient(replica, seed=0):
    replica.perform(one_leaf(ROWS, 2, seed=seed))
    return replica.gradients.values.clone()


def all_results(replica):
    sampling = Sampling(count=2, temperature=1, max_new_tokens=3, ends=[])
    answers = replica.perform(one_leaf(ROWS, 3, "generation", sampling=sampling)).rows
    return {
        "answers": [row.tokens.tolist() for row in answers],
        "evaluation": replica.perform(one_leaf(ROWS, 3, "evaluation")).outcome,
        "training": replica.perform(one_leaf(ROWS, 2, seed=1)).outcome,
        **{name: each.numpy().tobytes() for name, each in replica.gradients.named.items()},
    }


@pytest.mark.parametrize("case", CASES)
def test_every_adapters_gradient_and_every_answer_is_a_resident_agents(build, case):
    save, settings = CASES[case]
    save()
    replica = build(**settings)
    resident, streamed = replica(Placement()), replica(STREAMED)
    assert all_results(streamed) == all_results(resident)
    assert all(each.any() for each in streamed.gradients.named.values())
    assert (streamed.base.kept, resident.advice) == (0, None)


@pytest.mark.parametrize("placement", [Placement(True, 4), Placement(False, 0)])
def test_so_it_is_with_some_layers_kept_or_without_checkpointing(deep, placement):
    assert all_results(deep(placement)) == all_results(deep(Placement()))


def test_a_model_may_write_to_a_frozen_weight_only_what_it_holds(deep):
    weight = deep(STREAMED).network.model.get_output_embeddings().weight
    assert torch.equal(weight.data.clamp_(-120, 120), weight)
    with pytest.raises(RuntimeError, match="changes its own frozen weights"):
        weight.data.clamp_(0, 120)


@pytest.mark.parametrize("settings", [{}, NF4], ids=["plain", "nf4"])
def test_two_layers_are_in_memory_at_most_and_the_next_is_on_its_way(build, monkeypatch, settings):
    save_model(Path("base"), **DEEP, tie_word_embeddings=False)
    replica, alive, most, unexpected = build(**settings)(STREAMED), weakref.WeakSet(), [], []
    mapped, fetch = LayerCache.mapped, LayerStream.fetch

    def counted(cache, layer):
        alive.add((data := mapped(cache, layer)).untyped_storage())
        most.append(len(alive))
        return data

    def noted(stream, layer):
        unexpected.extend({layer} - stream._transfers.keys())
        return fetch(stream, layer)

    gradient(replica)
    gc.collect()
    monkeypatch.setattr(LayerCache, "mapped", counted)
    monkeypatch.setattr(LayerStream, "fetch", noted)
    passes = []
    replica.perform(one_leaf(ROWS[:1], 1), lambda: passes.append(len(passes)))
    # The nine blocks come twice, and the head once. The first block is still there from before.
    assert (max(most), unexpected, len(passes)) == (2, [], 9 + 1 + 8 + 1)


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: data[:-1],
        lambda data: data[: len(data) // 2],
        lambda _: b"",
        lambda data: data[:70_000] + bytes([data[70_000] ^ 1]) + data[70_001:],
    ],
    ids=["a byte short", "half", "empty", "a bit flipped"],
)
def test_a_damaged_cache_is_made_again(deep, caplog, damage):
    expected = gradient(deep(STREAMED))
    (path,) = cached_files()
    whole = path.read_bytes()
    path.unlink()
    path.write_bytes(damage(whole))
    with caplog.at_level(logging.INFO, "cloud_agents"):
        assert torch.equal(gradient(deep(STREAMED)), expected)
    assert path.read_bytes() == whole and "again, since it is damaged" in caplog.text


def test_a_base_is_quantised_once_and_clean_spares_a_live_agent(build, command, monkeypatch):
    save_model(Path("base"))
    replica = build(**NF4)
    expected = gradient(replica(Placement()))
    monkeypatch.setattr("cloud_agents.engine.base_reader.BaseReader.code", None)
    streamed = replica(STREAMED)
    assert command("clean", "--cache").status == 0
    assert not list(cached_files()) and torch.equal(gradient(streamed), expected)


def test_a_code_is_that_of_bitsandbytes_on_one_thread_whatever_the_threads():
    from bitsandbytes import functional

    weight, threads = torch.randn(1100, 4096), torch.get_num_threads()
    torch.set_num_threads(1)
    theirs = functional.quantize_4bit(weight, compress_statistics=True, quant_type="nf4")
    torch.set_num_threads(3)
    ours = nf4.quantise(weight)
    torch.set_num_threads(threads)
    assert torch.equal(nf4.dequantise(ours, weight.shape), functional.dequantize_4bit(*theirs))


def lacking_memory(replica, lacks):
    def check(_, given):
        if lacks(given[0]):
            raise torch.OutOfMemoryError

    replica.network.model.get_input_embeddings().register_forward_pre_hook(check)
    return replica


def test_after_a_lack_of_memory_it_keeps_fewer_layers_and_the_same_bits(deep):
    replica = lacking_memory(deep(Placement(tokens=80)), lambda _: replica.base.kept > 6)
    assert all_results(replica) == all_results(deep(Placement()))
    assert replica.base.kept == 5 and "so it streams" in replica.advice
    replica.begin_run()
    assert (replica.base.kept, replica.advice) == (11, None)


def test_layers_for_which_the_device_turns_out_to_have_no_room_are_streamed(deep, monkeypatch):
    expected, load = gradient(deep(Placement())), FrozenBase._load

    def only_the_first(base, index):
        if index > 5:
            raise torch.OutOfMemoryError
        load(base, index)

    monkeypatch.setattr(FrozenBase, "_load", only_the_first)
    replica = deep(Placement())
    assert replica.base.kept == 5 and torch.equal(gradient(replica), expected)


@pytest.mark.parametrize("has_disk", [True, False])
def test_it_halves_a_micro_batch_last_and_then_takes_its_layers_back(deep, monkeypatch, has_disk):
    if not has_disk:
        Path("file").touch()
        monkeypatch.setenv("CLOUD_AGENTS_CACHE", "file")
    kept = []
    replica = deep(Placement())
    lacking_memory(replica, lambda tokens: kept.append(replica.base.kept) or tokens.numel() > 40)
    assert "split its micro-batches" in replica.perform(one_leaf(ROWS, 2)).outcome.inexact
    assert (min(kept), kept[-1], replica.advice) == (0 if has_disk else 11, 11, None)
