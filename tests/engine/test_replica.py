"""Precision, memory and extra heads, on an agent's copy of the model."""

import pytest
import torch
from torch.nn.functional import cross_entropy
from transformers import AutoModelForCausalLM

from tests.support.samples import SFT, examples, save_model

ROWS = examples([40, 38, 36, 35])
LORA = {"r": 4, "dropout": 0.2}


def gradient(replica, rows=ROWS, seed=0):
    outcome = replica.compute(rows, 4, seed, train=True)
    return replica.gradients.values.clone(), outcome


def distance(ours, theirs):
    return float((ours - theirs).norm() / theirs.norm())


def test_a_job_does_not_depend_on_the_jobs_before_it(replica_of, tmp_path):
    replica = replica_of(model_id=str(save_model(tmp_path, attention_dropout=0.1)), lora=LORA)
    first, _ = gradient(replica)
    assert not torch.equal(gradient(replica, seed=1)[0], first)
    replica.compute(ROWS[:1], 1, 5, train=False)
    assert torch.equal(gradient(replica)[0], first)


def test_a_weight_that_a_job_does_not_use_has_a_zero_gradient(replica_of, base_model, monkeypatch):
    replica, sums = replica_of(model_id=base_model), SFT.sums
    assert gradient(replica)[0].any()

    def detached(prediction, batch):
        values = prediction.values.detach().requires_grad_()
        return sums(prediction._replace(values=values), batch)

    monkeypatch.setattr(SFT, "sums", detached)
    assert not gradient(replica)[0].any()


def test_no_row_attends_to_another(replica_of, base_model):
    replica = replica_of(model_id=base_model)
    apart = sum(gradient(replica, [row])[0] for row in ROWS)
    assert distance(gradient(replica)[0], apart) < 1e-5


@pytest.mark.parametrize("lora", [None, LORA], ids=["full", "lora"])
def test_gradient_checkpointing_gives_the_same_gradients(replica_of, base_model, lora):
    plain, _ = gradient(replica_of(model_id=base_model, lora=lora))
    saving, _ = gradient(replica_of(model_id=base_model, lora=lora, gradient_checkpointing=True))
    assert distance(saving, plain) < 1e-6


@pytest.mark.parametrize("lora", [None, {"r": 4}], ids=["full", "lora"])
@pytest.mark.parametrize(("precision", "budget"), [("bf16", 0.03), ("fp16", 0.004)])
def test_half_precision_stays_near_fp32(replica_of, base_model, lora, precision, budget):
    full, _ = gradient(replica_of(model_id=base_model, lora=lora))
    half, outcome = gradient(replica_of(model_id=base_model, lora=lora, precision=precision))
    assert (half.dtype, outcome.profile.precision) == (torch.float32, precision)
    assert 1e-5 < distance(half, full) < budget


def test_an_fp16_overflow_is_done_again_at_a_lower_scale(replica_of, base_model):
    replica = replica_of(model_id=base_model, precision="fp16")
    replica.loss_scales = (2.0**4,)
    expected, _ = gradient(replica)
    replica.loss_scales = (2.0**30, 2.0**4)
    passes = []
    replica.compute(ROWS, 4, 0, train=True, progress=lambda: passes.append(1))
    assert len(passes) == 2
    assert torch.equal(replica.gradients.values, expected)


def test_out_of_memory_splits_the_micro_batch_and_says_so(replica_of, base_model, monkeypatch):
    replica, losses = replica_of(model_id=base_model), SFT.sums
    whole, before = gradient(replica)

    def one_row_fits(prediction, batch):
        if len(batch.rows) > 1:
            torch.empty(2**60, dtype=torch.uint8)
        return losses(prediction, batch)

    monkeypatch.setattr(SFT, "sums", one_row_fits)
    split, after = gradient(replica)
    assert distance(split, whole) < 1e-5
    assert (before.inexact, after.tokens) == (None, before.tokens)
    assert "out of memory" in after.inexact
    replica.begin_run()
    assert gradient(replica, ROWS[:1])[1].inexact is None


def test_extra_heads_predict_the_tokens_further_ahead(replica_of, base_model):
    settings = {"multi_token_prediction": {"heads": 2, "loss_weight": 0.5}}
    replica, row = replica_of(model_id=base_model, **settings), ROWS[0]
    _, outcome = gradient(replica, [row])

    # A new head passes its input on, so it scores the model's own logits on a later token.
    model = AutoModelForCausalLM.from_pretrained(base_model)
    tokens, counted = torch.tensor(row.tokens).long(), torch.tensor(row.counted)
    logits = model(tokens[None]).logits[0]
    own, second, third = (
        cross_entropy(logits[:-n][counted[n:]], tokens[n:][counted[n:]], reduction="sum")
        for n in (1, 2, 3)
    )
    (own + 0.5 * (second + third) / 2).backward()
    assert outcome.loss == pytest.approx(own.item(), rel=1e-5)
    assert outcome.extra_losses["mtp_loss"] == pytest.approx((second + third).item() / 2, rel=1e-5)
    for name, parameter in model.named_parameters():
        assert distance(replica.gradients.named[name], parameter.grad) < 1e-4
    assert replica.gradients.named["mtp_heads.1.weight"].any()
