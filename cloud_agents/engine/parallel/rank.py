"""What the three strategies share: one device's part of the model, and sums over the group."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import accumulate, zip_longest
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from cloud_agents.engine.batch import TokenRow
from cloud_agents.engine.loss import Loss
from cloud_agents.engine.network import Network
from cloud_agents.engine.parallel.loading import weightless
from cloud_agents.engine.parallel.options import GroupOptions
from cloud_agents.engine.replica import Replica
from cloud_agents.jobs import Memory, Outcome, Recipe
from cloud_agents.tensor_ops import TensorOps, is_finite, layout_of

SEED_STRIDE = 2_654_435_761  # A CPU's generator reads only the low 32 bits of a seed.


class ReplicaSpec(NamedTuple):
    recipe: Recipe
    base: Path | None
    threads: int
    options: GroupOptions
    loss: Loss


class RankStatus(NamedTuple):
    memory: Memory
    advice: str | None


class Rank(Replica):
    """A subclass says which values it holds, and which of those it answers for."""

    def __init__(self, spec: ReplicaSpec, device: torch.device) -> None:
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        self._spec = spec
        network = self._skeleton(device)
        self.layout = layout_of(network.trained())
        ends = accumulate(map(math.prod, self.layout.values()), initial=0)
        self._starts = dict(zip(self.layout, ends, strict=False))
        super().__init__(network, spec.recipe, device, spec.threads, spec.loss)
        self.profile = self.profile.but(devices=self.size, parallel=str(spec.options))

    def overlap(self, kind: str, span: slice, *, owned: bool) -> Iterator[tuple[int, Tensor]]:
        """The values here that lie in a span of the whole vector, with their places in the span."""
        for name, tensor in self.held()[kind == "gradients"].items():
            start = self._start_of(name) - span.start
            first, last = max(0, -start), min(tensor.numel(), span.stop - span.start - start)
            if first < last and (not owned or self._owns(name)):
                yield start + first, tensor.view(-1)[first:last]

    def compute(
        self, rows: Sequence[TokenRow], batch_size: int, seed: int, **options: Any
    ) -> Outcome:
        # With one seed, all ranks would drop the same units.
        return super().compute(rows, batch_size, seed + self.rank * SEED_STRIDE, **options)

    def gradient_norm(self) -> float:
        owned = {name: g for name, g in self.held()[1].items() if self._owns(name)}
        return math.sqrt(self._total(TensorOps.norm(owned) ** 2)[0])

    def _skeleton(self, device: torch.device) -> Network:
        return weightless(self._spec.recipe, self._spec.base, device)

    def _owns(self, name: str) -> bool:
        return True

    def _start_of(self, name: str) -> int:
        return self._starts[name]

    def _adapt(self, error: Exception, rows: int) -> bool:
        """The others wait for this rank, so the agent starts the whole group again."""
        return False

    def _gradient_is_finite(self) -> bool:
        finite = all(is_finite(buffer) for buffer in self._buffers() if buffer.numel())
        return not self._total(float(not finite))[0]

    def _total(self, *values: float) -> list[float]:
        summed = torch.tensor(values, dtype=torch.float64, device=self._device)
        dist.all_reduce(summed)
        return summed.tolist()

    def _total_losses(self, own: Counter[str]) -> Counter[str]:
        names = ["loss", *["aux_loss"] * self._with_router]
        names += ["mtp_loss"] * bool(self._training and self._network.heads)
        totals: Counter[str] = Counter()
        totals.update(dict(zip(names, self._total(*(own[name] for name in names)), strict=True)))
        return totals

    def _own_rows(self, batches: list[Sequence[TokenRow]]) -> list[Sequence[TokenRow]]:
        """As many parts on each rank, some maybe empty. The router's loss needs whole ones."""
        if size := self.limits.rows:
            batches = [rows[i : i + size] for rows in batches for i in range(0, len(rows), size)]
        if not self._with_router and len(batches[0]) >= self.size:
            return [rows[self.rank :: self.size] for rows in batches]
        turns = zip_longest(*[iter(batches)] * self.size, fillvalue=[])
        return [turn[self.rank] for turn in turns]
