"""The kernels that AMD's AVX-512 gets, tested on any CPU that has oneDNN."""

from pathlib import Path

import pytest
import torch

from cloud_agents.engine import kernels
from cloud_agents.engine.loading import RESIDENT, Placement
from tests.support.samples import examples, one_leaf, save_model

pytestmark = pytest.mark.skipif(
    not torch.backends.mkldnn.is_available(), reason="this build of torch has no oneDNN"
)


@pytest.fixture
def gradient(replica_of, monkeypatch):
    monkeypatch.setenv("CLOUD_AGENTS_CACHE", "cache")
    save_model(Path("base"), hidden_size=128, num_attention_heads=2, num_key_value_heads=2)

    def of(placement=RESIDENT, *, onednn, **settings):
        monkeypatch.setattr(kernels, "favours_onednn", lambda: onednn)
        replica = replica_of(placement=placement, model_id="base", tokenizer="bytes", **settings)
        replica.weights.values.normal_(0, 0.05, generator=torch.Generator().manual_seed(0))
        replica.perform(one_leaf(examples([90]), 1))
        return replica.gradients.values

    return of


def test_they_give_torchs_gradient_and_never_pass_a_weight_with_gaps(gradient, monkeypatch):
    product, dense = torch.ops.mkldnn._linear_pointwise, []

    def noted(inputs, weight, *rest):
        dense.append(weight.is_contiguous() or weight.T.is_contiguous())
        return product(inputs, weight, *rest)

    monkeypatch.setattr(torch.ops.mkldnn, "_linear_pointwise", noted)
    torch.testing.assert_close(
        gradient(onednn=True, lora=False), gradient(onednn=False, lora=False), atol=1e-4, rtol=1e-4
    )
    assert dense and all(dense)


@pytest.mark.parametrize("quantization", ["none", "nf4"])
def test_a_streamed_base_gives_a_resident_ones_bits_with_them(gradient, quantization):
    settings = {"onednn": True, "lora": True, "quantization": quantization}
    assert torch.equal(gradient(Placement(True, 0), **settings), gradient(**settings))
