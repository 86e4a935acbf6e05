"""The layer of each trained tensor, and even cuts through the layers."""

from bisect import bisect_left
from collections.abc import Sequence
from itertools import pairwise

from torch import nn

from cloud_agents.engine.architecture import blocks_of
from cloud_agents.engine.network import Network


def layer_of_each(network: Network) -> dict[str, int]:
    """Return the layer of each trained tensor.

    Embeddings and tied weights are layer 0, the blocks count from 1, and all else is the last.
    """
    blocks = blocks_of(network.model)
    tables = [module for module in network.model.modules() if isinstance(module, nn.Embedding)]
    found = {
        id(p): 0 for m in (*tables, network.model.get_input_embeddings()) for p in m.parameters()
    }
    found |= {id(p): number for number, block in enumerate(blocks, 1) for p in block.parameters()}
    return {name: found.get(id(p), len(blocks) + 1) for name, p in network.trained().items()}


def even_cuts(costs: Sequence[int], count: int) -> list[range]:
    """Split the costs into `count` ranges, none empty, so that the largest sum is least."""

    def filled(limit: int) -> list[int]:
        starts, load = [0], 0
        for index, cost in enumerate(costs):
            only_one_each_is_left = len(costs) - index <= count - len(starts)
            if index and (load + cost > limit or only_one_each_is_left):
                starts, load = [*starts, index], 0
            load += cost
        return starts

    # Bisection finds the least limit at which `count` ranges are enough.
    least = bisect_left(range(sum(costs)), True, max(costs), key=lambda n: len(filled(n)) <= count)
    return [range(*ends) for ends in pairwise([*filled(least), len(costs)])]
