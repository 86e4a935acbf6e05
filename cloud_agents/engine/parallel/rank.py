"""What the three strategies share: a rank's place in its group, and sums over the group."""

from collections import Counter
from collections.abc import Sequence
from itertools import zip_longest
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from cloud_agents.engine.batch import MicroBatch
from cloud_agents.engine.loss import Loss
from cloud_agents.engine.parallel.options import GroupOptions
from cloud_agents.engine.strategy import PassRunner
from cloud_agents.jobs import Memory, Recipe


class ReplicaSpec(NamedTuple):
    """A spec tells every rank of a group what to build."""

    recipe: Recipe
    base: Path | None
    threads: int
    options: GroupOptions
    loss: Loss


class RankStatus(NamedTuple):
    memory: Memory
    advice: str | None


def all_sum(values: Sequence[float], device: torch.device) -> list[float]:
    """Return the sum of each value over all ranks."""
    summed = torch.tensor(values, dtype=torch.float64, device=device)
    dist.all_reduce(summed)
    return summed.tolist()


def all_losses(own: Counter[str]) -> Counter[str]:
    """Return the sum of each loss over all ranks. One that computed none knows no names."""
    gathered: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(gathered, own)
    totals: Counter[str] = Counter()
    for losses in gathered:
        totals.update(losses)
    return totals


def own_share(runner: PassRunner, batches: Sequence[MicroBatch]) -> list[MicroBatch]:
    """Return this rank's parts of the micro-batches. All ranks get as many, some maybe empty.

    The ranks take whole micro-batches in turn if these are small, or the router's loss needs them.
    """
    rank, size = dist.get_rank(), dist.get_world_size()
    batches = runner.fitted(batches)
    if not runner.with_router and len(batches[0]) >= size:
        return [batch[rank::size] for batch in batches]
    return [turn[rank] for turn in zip_longest(*[iter(batches)] * size, fillvalue=[])]
