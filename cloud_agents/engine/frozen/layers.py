"""The base's matrices, in the groups that come to the device together."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from cloud_agents.engine import nf4
from cloud_agents.engine.adapters import TOKENS, plain_name
from cloud_agents.engine.architecture import blocks_of
from cloud_agents.jobs import Recipe

GOLDEN = (math.sqrt(5) - 1) / 2


@dataclass
class Weight:
    """This is a parameter or a buffer. A tied one has several `places` in the model."""

    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    places: list[tuple[nn.Module, str]]
    in_nf4: bool

    @property
    def tensor(self) -> Tensor:
        tensor: Tensor = getattr(*self.places[0])
        return tensor

    @property
    def plain_bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def is_streamable(self) -> bool:
        """Say whether it is a frozen matrix. Norms and biases are too small to be worth it."""
        is_frozen = isinstance(self.tensor, nn.Parameter) and not self.tensor.requires_grad
        return is_frozen and len(self.shape) > 1

    def put(self, tensor: Tensor) -> None:
        for module, name in self.places:
            setattr(module, name, tensor)


@dataclass
class Layer:
    """A layer is a block's matrices, or one that lies outside the blocks, such as the head.

    A table that `is_looked_up` sends only the rows of a pass's tokens.
    """

    weights: list[Weight]
    is_block: bool
    is_looked_up: bool

    @property
    def size(self) -> int:
        sizes = (
            nf4.BYTES * math.prod(w.shape) if w.in_nf4 else w.plain_bytes for w in self.weights
        )
        return int(sum(sizes))


def weights_of(model: Any, quantised: Sequence[str], dtype: torch.dtype) -> list[Weight]:
    """Return all of a model's tensors, each with the type that transformers would load it in."""
    in_fp32 = [*(model._keep_in_fp32_modules_strict or ())]
    in_fp32 += (dtype == torch.float16 and model._keep_in_fp32_modules) or ()
    found: dict[int, Weight] = {}
    in_nf4 = set(quantised)
    for path, tensor in _tensors(model):
        name, (parent, _, last) = plain_name(path), path.rpartition(".")
        is_wide = any(re.search(pattern.replace("*", ".*"), name) for pattern in in_fp32)
        kind = torch.float32 if is_wide and tensor.is_floating_point() else tensor.dtype
        weight = Weight(name, tuple(tensor.shape), kind, [], name in in_nf4)
        found.setdefault(id(tensor), weight).places.append((model.get_submodule(parent), last))
    return list(found.values())


def _tensors(model: nn.Module) -> Iterator[tuple[str, Tensor]]:
    yield from model.named_parameters(remove_duplicate=False)
    yield from model.named_buffers(remove_duplicate=False)


def layers_of(model: Any, weights: Sequence[Weight], recipe: Recipe) -> list[Layer]:
    """Return the layers in the order in which they earn a place on the device.

    The head is first, since it would need a buffer as large as itself. Any number of the blocks
    lie evenly among the others, whose transfers they then hide. Tables are last.
    """
    block_of = {module: block for block in blocks_of(model) for module in block.modules()}
    groups: dict[object, list[Weight]] = defaultdict(list)
    for weight in weights:
        if weight.is_streamable:
            groups[block_of.get(weight.places[0][0], weight.name)].append(weight)
    trains_rows = TOKENS in (recipe.lora or {})  # For that, PEFT reads the whole table.
    layers = [
        Layer(group, not isinstance(key, str), _are_tables(group) and not trains_rows)
        for key, group in groups.items()
    ]
    ranks = [(each.is_looked_up, each.is_block, n * GOLDEN % 1) for n, each in enumerate(layers)]
    return [layers[ranks.index(rank)] for rank in sorted(ranks)]


def _are_tables(weights: Sequence[Weight]) -> bool:
    return all(isinstance(module, nn.Embedding) for each in weights for module, _ in each.places)


def room_for(layers: Sequence[Layer], kept: int) -> int:
    """Return the device's bytes for so many layers, and two others: one in use, one arriving."""
    streamed = sorted(each.size for each in layers[kept:] if not each.is_looked_up)
    return sum(each.size for each in layers[:kept]) + sum(streamed[-2:])
