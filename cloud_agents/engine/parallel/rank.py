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
from cloud_agents.engine.strategy import PassRunner, summed
from cloud_agents.jobs import Recipe


class ReplicaSpec(NamedTuple):
    """A spec tells every rank of a group what to build."""

    recipe: Recipe
    base: Path | None
    threads: int
    options: GroupOptions
    loss: Loss


def all_sum(value: float) -> float:
    """Return the sum of a value over all ranks."""
    device = "cuda" if dist.get_backend() == "nccl" else "cpu"
    dist.all_reduce(total := torch.tensor([value], dtype=torch.float64, device=device))
    return total.item()


def all_gather(value: Any) -> list[Any]:
    """Return every rank's value, in the order of the ranks."""
    gathered = [None] * dist.get_world_size()
    dist.all_gather_object(gathered, value)
    return gathered


def all_losses(own: Counter[str]) -> Counter[str]:
    """Return the sum of each loss over all ranks, some of which may have computed none."""
    return summed(all_gather(own))


def own_share(runner: PassRunner, batches: Sequence[MicroBatch]) -> list[MicroBatch]:
    """Return this rank's parts of the micro-batches. All ranks get as many, some maybe empty.

    The ranks take whole micro-batches in turn if these are small, or the router's loss needs them.
    """
    rank, size = dist.get_rank(), dist.get_world_size()
    batches = runner.fitted(batches)
    if not runner.with_router and len(batches[0]) >= size:
        return [batch[rank::size] for batch in batches]
    return [turn[rank] for turn in zip_longest(*[iter(batches)] * size, fillvalue=[])]
