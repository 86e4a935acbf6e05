"""Into how many shards a checkpoint is cut, and which holder gets which."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

from cloud_agents.checkpoints.shards.files import Layer, ShardBytes
from cloud_agents.engine.layers import even_cuts
from cloud_agents.jobs import Holding

HEADROOM = 0.2
MAX_SHARDS = 32  # Each holder announces the manifest in its heartbeat.


class HolderSpace(NamedTuple):
    """This is a holder, with the bytes that it may still be given."""

    machine: str
    room: float


def room_of(holding: Holding) -> float:
    return (1 - HEADROOM) * holding.capacity - holding.used


def place(
    sizes: Sequence[int],
    sites: Mapping[str, HolderSpace],
    replicas: int,
    already: Sequence[Collection[str]] = (),
) -> list[list[str]]:
    """For each shard, the holders to add to those that it has `already`.

    Every shard gets its first copy before any gets its second, and no machine gets two.
    """
    room = {holder: site.room for holder, site in sites.items()}
    machines = [{sites[holder].machine for holder in each} for each in already or [()] * len(sizes)]
    added: list[list[str]] = [[] for _ in sizes]
    for copies in range(replicas):
        for index in sorted(range(len(sizes)), key=lambda index: -sizes[index]):
            free = [h for h in sorted(sites) if sites[h].machine not in machines[index]]
            holder = max(free, key=room.__getitem__, default=None)
            if len(machines[index]) == copies and holder and room[holder] >= sizes[index]:
                added[index].append(holder)
                machines[index].add(sites[holder].machine)
                room[holder] -= sizes[index]
    return added


def split(
    layers: Sequence[Layer],
    version: int,
    outlooks: Iterable[Mapping[str, HolderSpace]],
    replicas: int,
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
