"""Packing, shared prefixes and logits in pieces change no model's mathematics."""

import numpy as np
import pytest
import torch

from cloud_agents.data import Example
from cloud_agents.engine.logits import LOGITS_AT_ONCE
from cloud_agents.engine.packing import PACKABLE
from tests.support.families import FAMILIES, saved
from tests.support.reference import padded
from tests.support.samples import examples

ROWS = examples([60, 41, 12, 3])
SYSTEM, FIRST, SECOND, *ENDS = (row.tokens for row in examples([14, 11, 9, 20, 7, 12]))
# Two prompts under one system turn. One has two answers, and one row is only another's prefix.
BRANCHES = [(FIRST, ENDS[0]), (SECOND, ENDS[2]), (FIRST, ENDS[1]), (FIRST,)]
SHARING = [np.concatenate([SYSTEM, *parts]) for parts in BRANCHES]
SHARING = [Example(tokens, np.arange(len(tokens)) > 9) for tokens in SHARING]


def shapes_at(module):
    """Notes the first two sizes of whatever the module is given."""
    seen = []
    module.register_forward_hook(lambda _, given, __: seen.append(tuple(given[0].shape[:2])))
    return seen


def plain_backward(model, rows):
    """Adds the gradient of the rows' summed loss, and returns the model's own output."""
    labels = [torch.tensor(r.tokens).long().where(torch.tensor(r.counted), -100) for r in rows]
    batch = padded([(r.tokens.tolist(), y.tolist()) for r, y in zip(rows, labels, strict=True)])
    router = {"output_router_logits": True} if model.config.model_type == "mixtral" else {}
    output = model(**batch, **router)
    tokens = sum(int(row.counted.sum()) for row in rows)
    (output.loss * tokens).backward()
    return output, tokens


def assert_same_gradients(replica, model):
    for name, parameter in model.named_parameters():
        expected = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
        error = (replica.gradients.named[name] - expected).norm()
        assert error <= 1e-4 * expected.norm() + 1e-6, name


@pytest.mark.parametrize("family", sorted({*FAMILIES, *PACKABLE}))
def test_a_jobs_gradient_is_that_of_plain_transformers(family, replica_of, tmp_path, monkeypatch):
    model = saved(tmp_path / "model", family)
    replica = replica_of(model_id="model", tokenizer="bytes")
    read = shapes_at(replica.network.model.get_input_embeddings())
    for rows, piece in [(ROWS, 999), (examples([20] * 4), 999), (ROWS, 7), (SHARING, 7)]:
        monkeypatch.setitem(LOGITS_AT_ONCE, "cpu", piece * 256)
        outcome = replica.compute(rows, 4, 0, train=True)
        model.zero_grad()
        output, tokens = plain_backward(model, rows)
        total = outcome.loss + 0.5 * outcome.extra_losses.get("aux_loss", 0)
        assert total == pytest.approx(output.loss.item() * tokens, rel=1e-5)
        assert_same_gradients(replica, model)
    assert replica.network.output_layer.needs_pieces(8)
    if family in PACKABLE:
        shared = sum(len(row.tokens) for row in SHARING) if family == "mixtral" else 73
        assert read == [(1, 116), (4, 20), (1, 116), (1, shared)]


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_pieces_under_a_frozen_output_layer_give_the_same_gradient(
    replica_of, tmp_path, monkeypatch, precision
):
    saved(tmp_path / "model", "gemma2")
    replica = replica_of(model_id="model", tokenizer="bytes", lora=True, precision=precision)
    whole = replica.compute(ROWS, 4, 0, train=True).loss, replica.gradients.values.clone()
    monkeypatch.setitem(LOGITS_AT_ONCE, "cpu", 7 * 256)
    given = shapes_at(replica.network.model.get_output_embeddings())
    budget = 1e-5 if precision == "fp32" else 4e-3
    assert replica.compute(ROWS, 4, 0, train=True).loss == pytest.approx(whole[0], rel=budget)
    assert (replica.gradients.values - whole[1]).norm() < budget * whole[1].norm()
    assert max(size for size, _ in given) == 7
    assert replica.compute(ROWS, 4, 0, train=False).loss == pytest.approx(whole[0], rel=budget)


def test_rows_long_enough_for_our_own_kernels_have_the_same_gradient(replica_of, tmp_path):
    model = saved(tmp_path / "model", "qwen2", sliding_window=50)
    rows = examples([90, 70])
    rows[1].tokens[:10] = rows[0].tokens[:10]
    replica = replica_of(model_id="model", tokenizer="bytes")
    replica.compute(rows, 4, 0, train=True)
    plain_backward(model, rows)
    assert_same_gradients(replica, model)


def test_a_model_that_changes_its_logits_in_an_unknown_way_keeps_them_whole(
    replica_of, tmp_path, monkeypatch
):
    model = saved(tmp_path / "model", "granite")
    monkeypatch.setattr("cloud_agents.engine.logits.SCALES", {})
    monkeypatch.setitem(LOGITS_AT_ONCE, "cpu", 7 * 256)
    replica = replica_of(model_id="model", tokenizer="bytes")
    assert replica.compute(ROWS, 4, 0, train=True).inexact is None
    plain_backward(model, ROWS)
    assert_same_gradients(replica, model)


def test_with_dropout_each_row_has_a_line_of_its_own_until_it_is_evaluated(replica_of, base_model):
    replica = replica_of(model_id=base_model, lora={"dropout": 0.1})
    read = shapes_at(replica.network.model.get_input_embeddings())
    for train in (True, False):
        replica.compute(SHARING, 4, 0, train=train)
    assert read == [(len(SHARING), max(len(row.tokens) for row in SHARING)), (1, 73)]


def test_the_routers_loss_is_by_micro_batch_and_weighted_by_its_tokens(replica_of, tmp_path):
    model = saved(tmp_path / "model", "mixtral")
    replica = replica_of(model_id="model", tokenizer="bytes")
    outcome = replica.compute(ROWS, 2, 0, train=True)
    halves = [plain_backward(model, ROWS[:2]), plain_backward(model, ROWS[2:])]
    expected = sum(output.aux_loss.item() * tokens for output, tokens in halves)
    assert outcome.extra_losses["aux_loss"] == pytest.approx(expected, rel=1e-5)
    assert_same_gradients(replica, model)


def test_an_expert_without_a_token_has_a_zero_gradient(replica_of, tmp_path):
    model = saved(tmp_path / "model", "mixtral", num_local_experts=16)
    replica = replica_of(model_id="model", tokenizer="bytes")
    replica.compute(ROWS, 4, 0, train=True)
    replica.compute(ROWS[3:], 4, 0, train=True)
    plain_backward(model, ROWS[3:])
    experts = replica.gradients.named["model.layers.0.mlp.experts.down_proj"]
    assert 0 < sum(not expert.any() for expert in experts) < 16
    assert_same_gradients(replica, model)
