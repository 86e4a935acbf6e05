"""Which holder gets which shard."""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from cloud_agents.jobs import Holding

HEADROOM = 0.2


class Site(NamedTuple):
    """This is a holder, with the bytes that it may still be given."""

    machine: str
    room: float


def room_of(holding: Holding) -> float:
    return (1 - HEADROOM) * holding.capacity - holding.used


def place(
    sizes: Sequence[int],
    sites: Mapping[str, Site],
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
