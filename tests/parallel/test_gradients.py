"""However a group splits the work, its gradient is one device's."""

from contextlib import closing
from dataclasses import replace

import pytest
import torch

from cloud_agents.config import load_settings
from cloud_agents.engine.logits import LOGITS_AT_ONCE
from cloud_agents.engine.parallel.group import Groups
from cloud_agents.engine.parallel.options import GroupOptions
from cloud_agents.errors import ConfigError, DivergedError
from cloud_agents.jobs import Run, Sampling, TopK
from cloud_agents.objectives import OBJECTIVES
from cloud_agents.training.loading import load_run
from tests.engine.pair_loss import PAIRS, PairLoss
from tests.support.families import saved
from tests.support.samples import SFT, examples, one_leaf, pretrained

STRATEGIES = ["ddp", "fsdp", "pipeline"]
UNEVEN, ONE_ROW = examples([60, 41, 12, 9, 3]), examples([17])
LORA = {"r": 3, "alpha": 8}


class Pair:
    """A group and a single device, with the same weights."""

    def __init__(self, groups, folder, rows, family, options, model=None, loss=SFT, **settings):
        saved(folder, family, **model or {})
        settings = {"data": rows, "max_length": 96, "precision": "fp32", **settings}
        self.plan, fingerprint, _ = load_run(load_settings(pretrained(folder, **settings)))
        source, plain = fingerprint.source, groups.options
        run = Run(id="run", recipe=source.recipe, layout=source.layout, inner=self.plan.inner)
        groups.options = replace(plain, **options)
        try:
            self.group = groups.build(run, source.folder if source.recipe.base else None, loss)
        finally:
            groups.options = plain
        self.single = source.replica(torch.device("cpu"), 1, loss)
        self.whole = slice(0, len(self.single.weights))
        self.single.weights.values.copy_(source.initial_weights().values)
        self.group.weights.write(self.whole, self.single.weights.values)
        self.update()  # An adapter starts at zero, which would hide half of its gradient.

    def update(self):
        delta = 0.01 * torch.randn(self.whole.stop, generator=torch.Generator().manual_seed(0))
        for engine in (self.single, self.group):
            engine.weights.write(self.whole, delta, add=True)

    def assert_agree(self, request, tolerance=1e-5):
        ours, rows, _ = self.group.perform(request)
        expected, wanted, _ = self.single.perform(request)
        assert [row.tokens.tolist() for row in rows] == [row.tokens.tolist() for row in wanted]
        for row, other in zip(rows, wanted, strict=True):
            for name, values in other.arrays.items():
                assert row.arrays[name] == pytest.approx(values, abs=1e-4)
        assert ours.tokens == expected.tokens
        assert ours.loss == pytest.approx(expected.loss, rel=tolerance)
        assert ours.extra_losses == pytest.approx(expected.extra_losses, rel=tolerance)
        assert torch.equal(self.group.weights.read(self.whole), self.single.weights.values)
        if request.job_type == "gradient_computation":
            gradient = self.single.gradients.values
            error = self.group.gradients.read(self.whole) - gradient
            assert error.norm() <= tolerance * gradient.norm()
        return ours


@pytest.fixture
def pair(groups, tmp_path, rows):
    def pair(family, parallel, options=None, **settings):
        options = {"parallel": parallel, **(options or {})}
        return Pair(groups, tmp_path / "base", rows, family, options, **settings)

    return pair


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("family", ["gpt2", "llama"])
@pytest.mark.parametrize("lora", [None, LORA], ids=["full", "lora"])
def test_the_gradient_is_one_devices(pair, strategy, family, lora):
    both = pair(family, strategy, lora=lora, model={"tie_word_embeddings": True, "vocab_size": 257})
    both.assert_agree(one_leaf(UNEVEN, 4))
    both.assert_agree(one_leaf(UNEVEN, 2, "evaluation"))
    both.update()
    outcome = both.assert_agree(one_leaf(ONE_ROW, 4))
    assert outcome.profile.parallel == strategy
    assert all(0 < each.current <= each.peak for each in both.group.memory())


@pytest.mark.parametrize("strategy", ["fsdp", "pipeline"])
@pytest.mark.parametrize("family", ["gpt_neox", "qwen3", "gemma2", "bloom"])
def test_other_families_are_split_by_their_structure(pair, strategy, family):
    pair(family, strategy, lora=LORA).assert_agree(one_leaf(UNEVEN, 4))


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_checkpointing_and_extra_heads_are_split_too(pair, strategy):
    both = pair("llama", strategy, gradient_checkpointing=True, multi_token_prediction=True)
    both.assert_agree(one_leaf(UNEVEN, 4))


@pytest.mark.parametrize("strategy", ["fsdp", "pipeline"])
@pytest.mark.parametrize("lora", [None, LORA], ids=["full", "lora"])
def test_logits_are_made_in_pieces_on_the_rank_that_has_them(pair, strategy, lora):
    vast = {
        "vocab_size": LOGITS_AT_ONCE["cpu"] // 30,
        "hidden_size": 8,
        "tie_word_embeddings": True,
    }
    pair("llama", strategy, lora=lora, model=vast).assert_agree(one_leaf(UNEVEN, 4), 1e-4)


def test_ddp_shares_the_rows_over_a_base_in_nf4(pair):
    pair("llama", "ddp", lora=LORA, quantization="nf4").assert_agree(one_leaf(UNEVEN, 4))


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_the_rows_of_an_example_stay_on_one_rank(pair, strategy):
    both = pair("llama", strategy, loss=PairLoss())
    for rows, batch_size in [(PAIRS, 3), (PAIRS, 1), (PAIRS[:2], 4)]:
        both.assert_agree(one_leaf(rows, batch_size))


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_the_routers_loss_is_that_of_whole_micro_batches(pair, strategy):
    both = pair("mixtral", strategy, lora=LORA | {"target_modules": ["q_proj"]})
    assert both.assert_agree(one_leaf(UNEVEN, 2)).extra_losses["aux_loss"] > 0


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_local_steps_lead_to_the_same_place(pair, strategy):
    local = {"optimizer": "adamw" if strategy == "fsdp" else "muon"}
    both = pair("llama", strategy, mode="local", local=local, learning_rate=1e-3, adam_epsilon=1e-3)
    steps = enumerate([UNEVEN, ONE_ROW, UNEVEN], 1)
    rows = [row.with_arrays(step=step) for step, own in steps for row in own]
    both.assert_agree(one_leaf(rows, 4, step=1, inner=both.plan.inner), 1e-3)


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_a_job_with_dropout_repeats_bit_for_bit(pair, strategy):
    both, found = pair("gpt2", strategy, model={"resid_pdrop": 0.2}), []
    for rows in (UNEVEN, ONE_ROW, UNEVEN):
        assert both.group.perform(one_leaf(rows, 4, seed=7)).outcome.used_dropout
        found.append(both.group.gradients.read(both.whole))
    assert torch.equal(found[0], found[2])


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_half_precision_agrees_to_its_rounding(pair, strategy, precision):
    pair("llama", strategy, lora=LORA, precision=precision).assert_agree(one_leaf(UNEVEN, 4), 0.03)


@pytest.mark.parametrize(
    ("strategy", "options", "tolerance"),
    [("ddp", {"reduce_fp16": True}, 1e-3), ("fsdp", {"offload": True}, 1e-5)],
)
def test_the_options_of_a_strategy_keep_the_gradient(pair, strategy, options, tolerance):
    both = pair("llama", strategy, options)
    both.assert_agree(one_leaf(UNEVEN, 2), tolerance)
    both.update()
    assert both.assert_agree(one_leaf(UNEVEN, 2), tolerance).profile.parallel != strategy


def test_a_pipeline_advises_and_follows_its_advice_only_on_request(pair, groups):
    request = one_leaf(examples([20] * 24), 24)
    both = pair("llama", "pipeline", {"micro_batches": 24})
    assert both.assert_agree(request).inexact is None
    assert "in place of 24" in both.group.advice
    both = pair("llama", "pipeline", {"micro_batches": "auto"})
    assert "timings" in [both.assert_agree(request) for _ in range(2)][-1].inexact


def test_divergence_is_reported_and_the_group_lives_on(pair, groups):
    both = pair("llama", "fsdp")
    both.group.weights.write(slice(0, 20000), torch.full([20000], torch.nan))
    with pytest.raises(DivergedError):
        both.group.perform(one_leaf(UNEVEN, 4))
    assert not groups.processes.closed


def test_a_strategy_that_cannot_serve_the_run_names_one_that_can(pair):
    with pytest.raises(ConfigError, match="--parallel pipeline"):
        pair("llama", "fsdp", mode="local", local={"optimizer": "muon"})
    with pytest.raises(ConfigError, match="--parallel fsdp"):
        pair("mixtral", "pipeline")
    with pytest.raises(ConfigError, match="--parallel fsdp"):
        pair("gemma4_text", "pipeline")
    with pytest.raises(ConfigError, match="added tokens beside an adapter"):
        pair("llama", "fsdp", lora=LORA, special_tokens="<a>")
    with pytest.raises(ConfigError, match="only ddp"):
        pair("mixtral", "fsdp", mode="local", local={"optimizer": "muon"})


def test_three_ranks_share_tied_weights_and_uneven_shards(tmp_path, rows):
    model = {"tie_word_embeddings": True, "n_layer": 4}
    with closing(Groups(GroupOptions(3), torch.device("cpu"), 1)) as three:
        for name in STRATEGIES:
            both = Pair(three, tmp_path / name, rows, "gpt2", {"parallel": name}, model)
            both.assert_agree(one_leaf(UNEVEN, 4))


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_a_group_finds_the_reference_and_the_gradient_of_dpo(pair, strategy):
    both = pair("llama", strategy, loss=OBJECTIVES["dpo"].loss_type(beta=0.1, sft_weight=0.5))
    both.assert_agree(one_leaf(PAIRS, 2, "reference"))
    rows = [row.with_arrays(reference=-5.5 * row.counted.sum()) for row in PAIRS]
    both.assert_agree(one_leaf(rows, 2), 1e-4)


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_a_group_finds_a_teachers_top_k_and_the_gradient_of_distillation(pair, strategy):
    both = pair("llama", strategy, loss=OBJECTIVES["distill"].loss_type(0.3, False, 2.0))
    both.assert_agree(asked := one_leaf(UNEVEN, 2, "teacher", top=TopK(k=3, vocabulary=256)))
    found = (row.arrays for row in both.single.perform(asked).rows)
    rows = [
        row.with_arrays(**own, reference=own["log_probs"])
        for row, own in zip(UNEVEN, found, strict=True)
    ]
    both.update()
    both.assert_agree(one_leaf(rows, 2), 1e-4)


def test_the_ranks_of_ddp_share_the_prompts_and_keep_their_order(pair):
    both, greedy = pair("llama", "ddp"), Sampling(count=2, temperature=0, max_new_tokens=3, ends=[])
    for rows in (UNEVEN, ONE_ROW):
        both.assert_agree(one_leaf(rows, 2, "generation", sampling=greedy))
