"""Skipping padding and uncounted logits changes no model's mathematics."""

import pytest
import torch

from tests.support.families import FAMILIES, saved
from tests.support.reference import padded
from tests.support.samples import examples

ROWS = examples([60, 41, 12, 3])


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


@pytest.mark.parametrize("family", FAMILIES)
def test_a_jobs_gradient_is_that_of_plain_transformers(family, replica_of, tmp_path):
    model = saved(tmp_path / "model", family)
    replica = replica_of(model_id="model", tokenizer="bytes")
    outcome = replica.compute(ROWS, 4, 0, train=True)
    output, tokens = plain_backward(model, ROWS)
    total = outcome.loss + 0.5 * outcome.extra_losses.get("aux_loss", 0)
    assert total == pytest.approx(output.loss.item() * tokens, rel=1e-5)
    assert_same_gradients(replica, model)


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
