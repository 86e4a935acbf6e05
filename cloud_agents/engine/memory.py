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

from cloud_agents.engine import devices, nf4
from cloud_agents.engine.batch import MicroBatch
from cloud_agents.engine.loading import weightless
from cloud_agents.engine.logits import OutputLayer
from cloud_agents.engine.loss import Loss
from cloud_agents.engine.network import CPU, GENERATOR, Network
from cloud_agents.engine.replica import Replica
from cloud_agents.engine.strategy import LocalParameters, PassRunner, Strategy
from cloud_agents.engine.trace import AsOnGpu, OverLimitError, Trace
from cloud_agents.jobs import Pass, Recipe, Run, code_size
from cloud_agents.system import machine
from cloud_agents.transport.mapped import RESIDENT_BYTES
from cloud_agents.transport.staging import is_discrete
from cloud_agents.work.request import Request
from cloud_agents.work.rows import Leaf, TokenRow

# On the host this is Python with its libraries, and on a GPU its context and workspaces.
BARE = {"cpu": 450e6, "gpu": 900e6}
# An allocator takes so many times the bytes of a pass's tensors, with the holes between them.
HOLES = 1.2
# On a CPU each token copies the cache, and a copy is too large for the hole that the last one left.
HOLES_OF_A_CACHE = 2.2
# Over NF4, a replica on a CPU gives each large block back to the system.
HOLES_OF_SMALL_BLOCKS = 1.05
# A model's weights to the power of 2/3 are about its layers times its width times 15.
ROUGH_BYTES_A_TOKEN = 32


def free(device: torch.device) -> int:
    """Return the bytes that a new agent could have now."""
    if not is_discrete(device):
        return machine.free_memory()
    return int(torch.get_device_module(device).mem_get_info(device)[0])


def bare(device: torch.device) -> int:
    """Return the bytes that an agent holds without a model."""
    return int(BARE["gpu" if is_discrete(device) else "cpu"])


def for_weights(run: Run, device: torch.device) -> int:
    """Return the bytes for weights, gradients and an inner optimizer, without activations."""
    trained = sum(map(math.prod, run.layout.values()))
    plain = run.frozen_weights - run.quantised_weights
    frozen = devices.stored_dtype(run.recipe, device).itemsize * plain
    # Local steps add two moments and a copy.
    return int((20 if run.inner else 8) * trained + frozen + nf4.BYTES * run.quantised_weights)


def between_passes(run: Run, device: torch.device) -> int:
    """Return the bytes that an agent holds all the time, with its whole base."""
    trained = sum(map(math.prod, run.layout.values()))
    held = bare(device) + for_weights(run, device) + 4 * trained * run.workload.levels
    if is_discrete(device):
        return held
    # One gradient waits for the coordinator, and a second one stays in memory if both are small.
    gradient = code_size(run.codec, trained)
    waiting = (
        2 * gradient if run.workload.leaves > 1 and 2 * gradient < RESIDENT_BYTES else gradient
    )
    return held + waiting


def rough_bound(run: Run, device: torch.device) -> float:
    """Return at once some twice the peak of a usual model. Far from its limits, that will do."""
    weights = run.frozen_weights + sum(map(math.prod, run.layout.values()))
    tokens = max(map(_tokens_in, run.workload.passes), default=0)
    activations = ROUGH_BYTES_A_TOKEN * float(weights ** (2 / 3)) * tokens
    return 2 * between_passes(run, device) + 4 * weights + activations  # Experts may be copied.


def _tokens_in(each: Pass) -> int:
    if each.sampling:
        return each.rows * each.sampling.count * (each.length + each.sampling.max_new_tokens)
    return each.rows * each.length


def request_of(each: Pass) -> Request:
    """Return rows in which all tokens count after the shared prompt, for any of the objectives.

    One is a token shorter, since padding makes a model build masks.
    """
    rows = []
    for number in range(each.rows):
        length = each.length - 1 if number == 1 and each.length > 2 else each.length
        counted = np.arange(length) >= each.shared
        row = TokenRow(np.where(counted, number, 0).astype(np.int32), counted)
        counted[0] = False
        zeros = np.zeros((counted.sum(), 1), np.float32)
        top = {"top_log_probs": zeros, "top_tokens": zeros.astype(np.int32)}
        rows.append(row.with_arrays(advantage=1.0, reference=zeros[:, 0], **top))
    return Request(each.kind, [Leaf(rows)], each.examples, sampling=each.sampling)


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
    with GENERATOR, devices.keeping_torch_state(CPU), suppress(OverLimitError), trace, kernels:
        trace.replace_weights(nn.ModuleList([network.model, network.heads]))
        replica = Replica(network, recipe, CPU, 1, loss, _WithoutBuffers)
        for request in requests:
            trace.factor = holes
            if request.sampling:
                _generate(replica, request, trace, of_a_cache)
            else:
                replica.perform(request)
    return int(trace.peak)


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
