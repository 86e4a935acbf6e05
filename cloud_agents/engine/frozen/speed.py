"""What streaming costs, computed from the device's measured speed and a usual bandwidth."""

import math
import timeit
from collections.abc import Sequence
from functools import partial

import torch

from cloud_agents.engine import devices, kernels
from cloud_agents.engine.frozen.layers import Layer, Weight
from cloud_agents.jobs import Recipe
from cloud_agents.system import machine
from cloud_agents.system.units import duration, size

# Bytes a second, from the system's file cache over PCIe, or from an NVMe disk.
BANDWIDTHS = {"host memory": 12e9, "disk": 2.5e9}
# A checkpointed pass multiplies by a frozen weight three times, and reads its layer twice.
OPERATIONS, READS = 6, 2
LONG_ENOUGH_SECONDS, LARGEST_SIDE = 0.01, 4096


def describe_streaming(
    layers: Sequence[Layer], kept: int, recipe: Recipe, device: torch.device, tokens: int
) -> str:
    """Say what is streamed from where, and how fast that trains with `tokens` a micro-batch.

    Without `tokens` it says how long a pass without a gradient takes.
    """
    streamed = sum(each.size for each in layers[kept:] if not each.is_looked_up)
    source = "host memory" if streamed < machine.free_memory() else "disk"
    text = f"streams {size(streamed)} of the base's {size(sum(each.size for each in layers))}"
    text, reading = f"{text} from {source}", streamed / BANDWIDTHS[source]
    if not tokens:
        return f"{text}, so a pass or a generated token takes {duration(reading)} (computed)"
    weights = (weight for each in layers if not each.is_looked_up for weight in each.weights)
    used = sum(_used_by_a_token(weight, recipe) for weight in weights)
    token = OPERATIONS * used / _operations_a_second(device, devices.stored_dtype(recipe, device))
    speed, hidden = (
        tokens / max(tokens * token, READS * reading),
        math.ceil(READS * reading / token),
    )
    advice = ". A larger batch_size is faster" if tokens < hidden else ""
    return (
        f"{text}. Expect at most {float(f'{speed:.2g}'):,g} tokens a second "
        f"(computed). Transfers hide from {hidden:,} tokens a micro-batch, "
        f"and this run has up to {tokens:,}{advice}"
    )


def _used_by_a_token(weight: Weight, recipe: Recipe) -> int:
    chosen = recipe.text_architecture.get("num_experts_per_tok")
    if len(weight.shape) == 3 and isinstance(chosen, int):
        return min(chosen, weight.shape[0]) * math.prod(weight.shape[1:])
    return math.prod(weight.shape)


def _operations_a_second(device: torch.device, dtype: torch.dtype) -> float:
    """Time ever larger products of matrices, each at its best."""
    side, seconds = 64, 0.0
    while seconds < LONG_ENOUGH_SECONDS and side < LARGEST_SIDE:
        side *= 2
        matrix = torch.zeros(side, side, dtype=dtype, device=device)
        seconds = min(timeit.repeat(partial(_square, matrix), number=1, repeat=4))
    return 2 * side**3 / seconds


def _square(matrix: torch.Tensor) -> None:
    multiply = kernels.product if kernels.suits_onednn(matrix) else torch.mm
    multiply(matrix, matrix)[0, 0].item()
