"""Into how many shards a checkpoint is cut."""

from collections.abc import Iterable, Mapping, Sequence

from cloud_agents.checkpoints.shards.files import Layer, ShardBytes
from cloud_agents.checkpoints.shards.placement import Site, place
from cloud_agents.engine.layers import even_cuts

MAX_SHARDS = 32  # Each holder announces the manifest in its heartbeat.


def split(
    layers: Sequence[Layer], version: int, outlooks: Iterable[Mapping[str, Site]], replicas: int
) -> list[ShardBytes]:
    """Return the fewest shards that the holders can take, in the first outlook that allows any.

    Failing that, as many as there can be, of which the most will find a place.
    """
    costs = [sum(tensor.nbytes for tensor in layer.values()) for layer in layers]
    shards: list[ShardBytes] = []
    for sites in outlooks:
        copies = min(replicas, len({site.machine for site in sites.values()}))
        for count in range(1, min(len(layers), MAX_SHARDS) + 1):
            shards = [ShardBytes(layers, cut, version) for cut in even_cuts(costs, count)]
            holders = place([shard.size for shard in shards], sites, copies)
            if all(len(each) == copies for each in holders):
                return shards
    return shards
