"""The `fsdp` strategy, for a model that fits only on all devices together."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, FSDPModule, fully_shard
from torch.distributed.tensor import DTensor

from cloud_agents.engine.architecture import blocks_of
from cloud_agents.engine.batch import MicroBatch
from cloud_agents.engine.network import HEADS, Network, base_reader
from cloud_agents.engine.parallel.rank import ReplicaSpec, all_losses, all_sum, own_share
from cloud_agents.engine.strategy import LocalParameters, PassRunner, Strategy, summed


class FullySharded(Strategy):
    """Every rank has some rows of each tensor, and gathers one block at a time to compute."""

    total = staticmethod(all_sum)

    def __init__(self, spec: ReplicaSpec, network: Network, device: torch.device) -> None:
        _shard(network, device, spec.options.offload)
        if spec.base:
            reader = base_reader(spec.recipe, spec.base)
            for name, tensor in network.frozen().items():
                reader.fill(name, _local(tensor), _first_row(tensor))
        weights, gradients, offsets = {}, {}, {}
        for name, parameter in network.trained().items():
            parameter.grad = torch.zeros_like(parameter)
            weights[name], gradients[name] = _local(parameter), _local(parameter.grad)
            offsets[name] = _first_row(parameter) * math.prod(parameter.shape[1:])
        buffers = list(gradients.values())
        self.parameters = LocalParameters(weights, gradients, buffers, set(weights), offsets)

    def run(self, runner: PassRunner, batches: Sequence[MicroBatch]) -> Counter[str]:
        if runner.train:
            for buffer in self.parameters.buffers:
                buffer.zero_()
        own = []
        for batch in own_share(runner, batches):
            if batch:
                own.append(runner.run_whole(batch))
            else:  # A rank without rows must still lend its shards, so it computes for nothing.
                replace(runner, scale=0.0).run_whole(batches[-1][-1:])
        runner.network.model.reshard()  # An evaluation leaves the root gathered, and soon stale.
        return all_losses(summed(own))


def _shard(network: Network, device: torch.device, offload: bool) -> None:
    """Shard a model that has no weights yet, and give this rank's shards their memory."""
    model = network.model
    options: dict[str, Any] = {"mesh": init_device_mesh(device.type, (dist.get_world_size(),))}
    if offload:
        options["offload_policy"] = CPUOffloadPolicy(pin_memory=device.type == "cuda")
    blocks = blocks_of(model)
    model.add_module(HEADS, network.heads)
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


def _first_row(tensor: Tensor) -> int:
    if not isinstance(tensor, DTensor):
        return 0
    return min(len(tensor), dist.get_rank() * math.ceil(len(tensor) / dist.get_world_size()))


def _local(tensor: Any) -> Tensor:
    plain = tensor.detach()
    local: Tensor = plain.to_local() if isinstance(plain, DTensor) else plain
    return local
