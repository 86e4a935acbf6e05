"""The rows of one example stay together, however a job is split."""

import pytest
import torch
from transformers import AutoModelForCausalLM

from tests.engine.pair_loss import PAIRS, PairLoss, plain_pair_loss
from tests.support.samples import examples


@pytest.mark.parametrize(("batch_size", "fits"), [(1, None), (3, None), (5, None), (5, 3)])
def test_a_pairs_gradient_is_that_of_plain_torch(replica_of, base_model, batch_size, fits):
    replica = replica_of(PairLoss(fits), model_id=base_model)
    outcome = replica.compute(PAIRS, batch_size, 0, train=True)
    model = AutoModelForCausalLM.from_pretrained(base_model)
    expected = plain_pair_loss(model, PAIRS)
    expected.backward()
    assert outcome.loss == pytest.approx(expected.item(), rel=1e-5)
    assert outcome.tokens == sum(row.counted.sum() for row in PAIRS)
    assert bool(outcome.inexact) == bool(fits)
    gradient = torch.cat([parameter.grad.flatten() for parameter in model.parameters()])
    assert (replica.gradients.values - gradient).norm() < 1e-4 * gradient.norm()


def test_the_batch_size_counts_pairs(replica_of, base_model):
    loss = PairLoss()
    replica_of(loss, model_id=base_model).compute(examples([9] * 10), 3, 0, train=True)
    assert loss.sizes == [6, 4]


def test_a_pair_that_does_not_fit_fails_and_is_not_split(replica_of, base_model):
    with pytest.raises(MemoryError):
        replica_of(PairLoss(fits=1), model_id=base_model).compute(PAIRS, 2, 0, train=True)


def test_half_a_pair_is_refused(replica_of, base_model):
    with pytest.raises(ValueError, match="whole examples"):
        replica_of(PairLoss(), model_id=base_model).compute(PAIRS[:3], 2, 0, train=True)
