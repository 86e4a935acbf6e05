"""Every rank has some rows of each tensor, and gathers one block at a time to compute."""

import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, FSDPModule, fully_shard
from torch.distributed.tensor import DTensor

from cloud_agents.engine.batch import TokenRow
from cloud_agents.engine.layers import blocks_of
from cloud_agents.engine.network import HEADS
from cloud_agents.engine.parallel.loading import BaseReader, frozen_tensors
from cloud_agents.engine.parallel.rank import Rank


class FullySharded(Rank):
    def held(self) -> tuple[Mapping[str, Tensor], Mapping[str, Tensor]]:
        return self._shards

    def _place(self) -> None:
        model, device, offload = self._network.model, self._device, self._spec.options.offload
        options: dict[str, Any] = {"mesh": init_device_mesh(device.type, (self.size,))}
        if offload:
            options["offload_policy"] = CPUOffloadPolicy(pin_memory=device.type == "cuda")
        blocks = blocks_of(model)
        model.add_module(HEADS, self._network.heads)
        # What is in no block stays together at the root, as tied weights must.
        for module in (*blocks, model):
            sharded: FSDPModule = fully_shard(module, **options)
            sharded.set_gradient_divide_factor(1.0)
            sharded.set_force_sum_reduction_for_comms(True)

        buffers = dict(model.named_buffers(remove_duplicate=False))
        model.to_empty(device="cpu" if offload else device)
        for path, buffer in buffers.items():
            owner, _, name = path.rpartition(".")
            setattr(model.get_submodule(owner), name, buffer.to(device))
        self._load_base()
        trained = self._network.trained()
        for parameter in trained.values():
            parameter.grad = torch.zeros_like(parameter)
        self._shards = (
            {name: _local(parameter) for name, parameter in trained.items()},
            {name: _local(parameter.grad) for name, parameter in trained.items()},
        )

    def _load_base(self) -> None:
        if self._spec.base:
            reader = BaseReader(self._spec.recipe, self._spec.base, self._network)
            for name, tensor in frozen_tensors(self._network).items():
                first = self._first_row(len(tensor)) if isinstance(tensor, DTensor) else 0
                reader.fill(name, _local(tensor), first)

    def _first_row(self, rows: int) -> int:
        return min(rows, self.rank * math.ceil(rows / self.size))

    def _start_of(self, name: str) -> int:
        rows, *rest = self.layout[name]
        return super()._start_of(name) + self._first_row(rows) * math.prod(rest)

    def _buffers(self) -> list[Tensor]:
        return list(self._shards[1].values())

    def _run(
        self, batches: list[Sequence[TokenRow]], scale: float, progress: Callable[[], None]
    ) -> Counter[str]:
        own: Counter[str] = Counter()
        for rows in self._own_rows(batches):
            # A rank without rows must still lend its shards, so it computes one for nothing.
            losses = self._one_pass(rows or batches[-1][-1:], scale if rows else 0.0)
            own.update(losses if rows else {})
            progress()
        self._network.model.reshard()  # An evaluation leaves the root gathered, and soon stale.
        return self._total_losses(own)


def _local(tensor: Any) -> Tensor:
    plain = tensor.detach()
    local: Tensor = plain.to_local() if isinstance(plain, DTensor) else plain
    return local
