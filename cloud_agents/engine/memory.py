"""How much memory an agent needs. `benchmarks/fit.py` compares these estimates with real peaks."""

import math

import torch

from cloud_agents.engine.devices import DTYPES, choose_precision, stored_dtype
from cloud_agents.engine.logits import LOGITS_AT_ONCE
from cloud_agents.engine.source import ModelSource
from cloud_agents.jobs import Run

# On a CPU this is Python with its libraries, and on a GPU its context and workspaces.
BARE = {"cpu": 450e6, "mps": 450e6, "cuda": 700e6}
NF4_BYTES = 0.5 + 1 / 64 + 4 / 64 / 256  # A value, its block's scale, and that scale's scale.
# A layer keeps so many values of the model's width and of the MLP's, for each token.
KEPT_OF_WIDTH, KEPT_OF_MLP = 12, 4.5
LOGIT_COPIES = 4


def for_weights(run: Run, device: torch.device) -> int:
    """Return the bytes for weights, gradients and an inner optimizer, without activations."""
    trained = sum(map(math.prod, run.layout.values()))
    plain = run.frozen_weights - run.quantised_weights
    frozen = stored_dtype(run.recipe, device).itemsize * plain + NF4_BYTES * run.quantised_weights
    # Local steps add two moments and a copy.
    return int((20 if run.inner else 8) * trained + frozen)


def for_a_job(run: Run, source: ModelSource, tokens: int, device: torch.device) -> int:
    """Return an agent's peak, with `tokens` in a micro-batch."""
    value = DTYPES[choose_precision(run.recipe, device)].itemsize
    layer = value * (KEPT_OF_WIDTH * source.width + KEPT_OF_MLP * (source.mlp or 4 * source.width))
    if run.recipe.gradient_checkpointing:  # Of each layer only the input stays.
        kept = source.layers * stored_dtype(run.recipe, device).itemsize * source.width + layer
    else:
        kept = source.layers * layer
    predicted = tokens * (1 + run.recipe.mtp_heads)
    logits = 4 * LOGIT_COPIES * min(predicted * source.vocab_size, LOGITS_AT_ONCE[device.type])
    # On a CPU, the buffers in which weights arrive and gradients leave are in the same memory.
    buffers = 0 if device.type == "cuda" else 8 * sum(map(math.prod, run.layout.values()))
    backward = layer
    return int(
        BARE[device.type] + for_weights(run, device) + buffers + tokens * (kept + backward) + logits
    )
