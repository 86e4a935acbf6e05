"""How much memory an agent needs. `benchmarks/estimates.py` compares this with real peaks."""

import math
from collections import Counter
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from cloud_agents.engine import devices
from cloud_agents.engine.batch import MicroBatch
from cloud_agents.engine.loading import weightless
from cloud_agents.engine.logits import OutputLayer
from cloud_agents.engine.loss import Loss
from cloud_agents.engine.network import CPU, GENERATOR, Network
from cloud_agents.engine.replica import Replica
from cloud_agents.engine.strategy import LocalParameters, PassRunner, Strategy
from cloud_agents.engine.trace import AsOnGpu, OverLimitError, Trace
from cloud_agents.jobs import Recipe, Run, code_size
from cloud_agents.system import machine
from cloud_agents.transport.mapped import RESIDENT_BYTES
from cloud_agents.transport.staging import is_discrete
from cloud_agents.work.request import Request
from cloud_agents.work.rows import Leaf, TokenRow

# On the host this is Python with its libraries, and on a GPU its context and workspaces.
BARE = {"cpu": 450e6, "gpu": 700e6}
NF4_BYTES = 0.5 + 1 / 64 + 4 / 64 / 256  # A value, its block's scale, and that scale's scale.
# An allocator takes so many times the bytes of a pass's tensors, with the holes between them.
HOLES = 1.2
# On a CPU each token copies the cache, and a copy is too large for the hole that the last one left.
HOLES_OF_A_CACHE = 2.0
# Over NF4, a replica on a CPU gives each large block back to the system.
HOLES_OF_SMALL_BLOCKS = 1.05


def free(device: torch.device) -> int:
    """Return the bytes that a new agent could have now."""
    if not is_discrete(device):
        return machine.free_memory()
    return int(torch.get_device_module(device).mem_get_info(device)[0])


def for_weights(run: Run, device: torch.device) -> int:
    """Return the bytes for weights, gradients and an inner optimizer, without activations."""
    trained = sum(map(math.prod, run.layout.values()))
    plain = run.frozen_weights - run.quantised_weights
    frozen = devices.stored_dtype(run.recipe, device).itemsize * plain
    # Local steps add two moments and a copy.
    return int((20 if run.inner else 8) * trained + frozen + NF4_BYTES * run.quantised_weights)


def between_passes(run: Run, leaves: int, device: torch.device) -> int:
    """Return the bytes that an agent holds all the time, if a step has so many leaves."""
    if is_discrete(device):
        return int(BARE["gpu"]) + for_weights(run, device)
    # One gradient waits for the coordinator, and a second one stays in memory if both are small.
    gradient = code_size(run.codec, sum(map(math.prod, run.layout.values())))
    waiting = 2 * gradient if leaves > 1 and 2 * gradient < RESIDENT_BYTES else gradient
    return int(BARE["cpu"]) + for_weights(run, device) + waiting


def for_passes(
    recipe: Recipe,
    folder: Path | None,
    loss: Loss,
    requests: Sequence[Request],
    device: torch.device,
    limit: float = math.inf,
) -> int:
    """Return the most bytes that one of the requests adds, by tracing a replica without weights.

    The trace ends early once it has passed `limit`.
    """
    holes, of_a_cache = _holes(recipe, device)
    recipe = recipe.replace(precision=devices.choose_precision(recipe, device))
    network = weightless(recipe, folder, devices.stored_dtype(recipe, device))
    network.output_layer = OutputLayer(network.model, device)
    trace, kernels = Trace(limit), _kernels_of(device)
    dequantised = _largest_in_nf4(network, recipe)
    with GENERATOR, devices.keeping_torch_state(CPU), suppress(OverLimitError), trace, kernels:
        trace.hollow_out(nn.ModuleList([network.model, network.heads]))
        replica = Replica(network, recipe, CPU, 1, loss, _WithoutBuffers)
        for request in requests:
            trace.factor = holes
            if request.sampling:
                _generate(replica, request, trace, of_a_cache)
            else:
                replica.perform(request)
    return int(trace.peak + dequantised)


def _holes(recipe: Recipe, device: torch.device) -> tuple[float, float]:
    """Return the factors for a pass, and for a cache that grows."""
    if device.type != "cpu":
        return HOLES, HOLES
    if recipe.quantization != "none":
        return HOLES_OF_SMALL_BLOCKS, HOLES_OF_SMALL_BLOCKS
    return HOLES, HOLES_OF_A_CACHE


def _kernels_of(device: torch.device) -> AbstractContextManager[object]:
    if device.type == "mps":  # Its fused attention has no backward pass.
        return sdpa_kernel(SDPBackend.MATH)
    return nullcontext() if device.type == "cpu" else AsOnGpu()


def _generate(replica: Replica, request: Request, trace: Trace, holes: float) -> None:
    """Trace the first token and the last. Longer prompts stand for the tokens between them."""
    assert request.sampling
    first, last = (request.sampling.replace(max_new_tokens=count) for count in (1, 3))
    replica.perform(request._replace(sampling=first))
    if (skipped := request.sampling.max_new_tokens - last.max_new_tokens) < 0:
        return
    rows = [TokenRow.uncounted(np.pad(row.tokens, (0, skipped))) for row in request.rows]
    # Only the third token counts. A sliding window lets go of the prompt with the second.
    trace.factor, factors = 0, iter([0, holes])
    replica.perform(
        request._replace(leaves=[Leaf(rows)], sampling=last),
        lambda: setattr(trace, "factor", next(factors, holes)),
    )


def _largest_in_nf4(network: Network, recipe: Recipe) -> int:
    """Return the bytes of the largest weight that a product has to dequantise."""
    if recipe.quantization == "none":
        return 0
    from transformers.pytorch_utils import Conv1D

    output = set(network.output_layer.module.modules())
    layers = (each for each in network.model.modules() if each not in output)
    return max(each.weight.nbytes for each in layers if isinstance(each, (nn.Linear, Conv1D)))


class _WithoutBuffers(Strategy):
    """This strategy drops each gradient where an agent moves it into its flat buffer."""

    can_retry = True

    def __init__(self, network: Network, _: torch.device) -> None:
        self.parameters = LocalParameters({}, {}, [], ())
        for parameter in network.trained().values():
            parameter.register_post_accumulate_grad_hook(lambda each: setattr(each, "grad", None))

    def run(self, runner: PassRunner, batches: Sequence[MicroBatch]) -> Counter[str]:
        return runner.run(batches)

    def total(self, value: float) -> float:
        return value
