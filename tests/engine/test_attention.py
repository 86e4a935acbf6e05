"""On a GPU, attention runs on a fused kernel and gives what a CPU gives."""

from pathlib import Path

import numpy as np
import pytest
import torch

from cloud_agents.jobs import Sampling
from tests.support import stand_in, stand_in_process
from tests.support.families import FAMILIES, SIZES, saved
from tests.support.samples import examples, one_leaf
from tests.support.stand_in_process import (
    device,
    replica_on,
)

pytestmark = pytest.mark.full_stack
card, process = stand_in_process.FIXTURES

T4, AMPERE = (7, 5), (8, 6)


def sharing(lengths):
    rows = examples(lengths)
    for row in rows:
        row.tokens[:10] = rows[0].tokens[:10]
    return rows


def on_both(settings, request, capability):
    """Return the kernels of attention on the device, and how far its result is from a CPU's."""
    stand_in.reset(capability=capability)
    results = []
    for where in (device(), torch.device("cpu")):
        replica = replica_on(where, settings)
        rows = replica.perform(request).rows
        tokens = torch.tensor(np.concatenate([row.tokens for row in rows] or [[]])).float()
        results.append(tokens if rows else replica.gradients.values.cpu())
    return stand_in.card.attention_kernels, float(torch.dist(*results) / results[1].norm())


SHARED, EVEN = one_leaf(sharing([30, 24, 11]), 4), one_leaf(examples([20, 20]), 4)
GREEDY = Sampling(count=2, temperature=0, max_new_tokens=3, ends=[])
ANSWERS = one_leaf(examples([20]), 4, "generation", sampling=GREEDY)
MASKED = "efficient, with a mask"


@pytest.mark.parametrize(
    ("family", "changes", "work", "capability", "precision", "kernels"),
    [
        ("llama", {}, SHARED, AMPERE, "bf16", {"flash"}),
        ("llama", {}, SHARED, AMPERE, "fp32", {"efficient"}),
        ("llama", {}, SHARED, T4, "fp16", {"efficient"}),
        ("llama", {}, ANSWERS, T4, "fp32", {"efficient"}),
        ("llama", {"attention_dropout": 1e-9}, EVEN, T4, "fp16", {"efficient"}),
        ("mistral", {"sliding_window": 24}, SHARED, AMPERE, "bf16", {"flash", MASKED}),
        ("mistral", {"sliding_window": 23}, SHARED, T4, "fp32", {"efficient", MASKED}),
        ("starcoder2", {}, EVEN, T4, "fp32", {"efficient"}),
    ],
    ids=["prefix", "fp32", "t4", "answers", "dropout", "window", "window on a t4", "padded"],
)
def test_attention_runs_on_a_fused_kernel(
    card, rows, monkeypatch, family, changes, work, capability, precision, kernels
):
    monkeypatch.setitem(FAMILIES, "starcoder2", SIZES)
    saved(Path("model"), family, **changes)
    settings = {"data": rows, "model_id": "model", "tokenizer": "bytes", "precision": precision}
    used, error = card.call(on_both, settings, work, capability)
    assert used == kernels
    assert error < {"fp32": 1e-5, "fp16": 4e-3, "bf16": 0.03}[precision]
