"""A rank's side of its link. It does what its agent asks, in step with the other ranks."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from itertools import accumulate
from multiprocessing.connection import Connection
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from cloud_agents.engine import devices
from cloud_agents.engine.limits import Limits
from cloud_agents.engine.loading import loaded, weightless
from cloud_agents.engine.network import Network
from cloud_agents.engine.parallel.ddp import DataParallel
from cloud_agents.engine.parallel.fsdp import FullySharded
from cloud_agents.engine.parallel.pipeline import Pipelined
from cloud_agents.engine.parallel.rank import ReplicaSpec
from cloud_agents.engine.replica import Replica
from cloud_agents.engine.strategy import Strategy
from cloud_agents.errors import CloudAgentsError, DivergedError, RankLostError
from cloud_agents.jobs import Layout, Memory, Profile
from cloud_agents.system import machine
from cloud_agents.tensor_ops import layout_of
from cloud_agents.work.request import Output, Request
from cloud_agents.work.rows import Leaf

SEED_STRIDE = 2_654_435_761  # A CPU's generator reads only the low 32 bits of a seed.
STRATEGIES: dict[str, Callable[[ReplicaSpec, Network, torch.device], Strategy]] = {
    "ddp": DataParallel,
    "fsdp": FullySharded,
    "pipeline": Pipelined,
}


class RankServer:
    """A server answers its agent's calls, each of which names one of its methods."""

    _replica: Replica
    _starts: dict[str, int]

    def __init__(self, link: Connection, rank: int, size: int, device: str, meeting: str) -> None:
        """Join the group, and return when all `size` ranks have met through the file `meeting`."""
        self._link, self._device = link, devices.choose_device(device)
        options: dict[str, Any] = {"backend": "gloo"}
        if self._device.type == "cuda":
            torch.cuda.set_device(self._device)
            options = {"backend": "nccl", "device_id": self._device}
        url = f"file://{meeting}"
        dist.init_process_group(init_method=url, rank=rank, world_size=size, **options)

    def serve(self) -> None:
        while True:
            name, arguments = self._link.recv()
            try:
                self._link.send(("answer", getattr(self, name)(*arguments)))
            except CloudAgentsError as error:
                self._link.send(("error", error))
            except Exception as error:  # A library's own kind may not survive pickling.
                self._link.send(("error", RuntimeError(f"{type(error).__name__}: {error}")))

    def load(self, spec: ReplicaSpec) -> tuple[Profile, Layout]:
        vars(self).pop("_replica", None)  # Two models may not fit.
        devices.release_memory()
        torch.set_num_threads(spec.threads)
        recipe, options, device = spec.recipe, spec.options, self._device
        if options.parallel == "ddp":
            machine.keep_freed_memory()
            network = loaded(recipe, spec.base, device)[0]
        else:
            machine.keep_no_large_blocks()
            network = weightless(recipe, spec.base, devices.stored_dtype(recipe, device))
        layout = layout_of(network.trained())
        starts = accumulate(map(math.prod, layout.values()), initial=0)
        self._starts = dict(zip(layout, starts, strict=False))
        strategy = partial(STRATEGIES[options.parallel], spec)
        replica = Replica(network, recipe, device, spec.threads, spec.loss, strategy=strategy)
        replica.profile = replica.profile.replace(
            devices=dist.get_world_size(), parallel=str(options)
        )
        self._replica = replica
        return replica.profile, layout

    def memory(self) -> Memory:
        return devices.memory_in_use(self._device)

    def perform(
        self, request: Request, limits: Limits
    ) -> tuple[Output | DivergedError, Memory, str | None]:
        """Return also the rank's memory and advice after the job."""
        self._replica.limits = limits
        # With one seed, all ranks would drop the same units.
        rows, seed = request.rows, request.seed + dist.get_rank() * SEED_STRIDE
        if request.sampling:  # Each rank answers its own stretch of the prompts.
            each = math.ceil(len(rows) / dist.get_world_size())
            rows = rows[dist.get_rank() * each :][:each]
        own = request._replace(leaves=[Leaf(rows, seed)])
        try:
            found = self._replica.perform(own, lambda: self._link.send(("progress", None)))
        except DivergedError as error:  # All ranks agree on this, so the group may go on.
            return error, self.memory(), self._replica.advice
        except RuntimeError:
            if fault := devices.fault_of(self._device):
                raise RankLostError(f"a device of this agent's group failed: {fault}") from None
            raise
        return found, self.memory(), self._replica.advice

    def read(self, kind: str, span: slice) -> list[tuple[int, np.ndarray]]:
        owned = self._replica.strategy.parameters.owned
        parts = self._overlap(kind, span)
        return [(start, part.cpu().numpy()) for name, start, part in parts if name in owned]

    def write(self, span: slice, values: np.ndarray, add: bool) -> None:
        for _, start, part in self._overlap("weights", span):
            new = torch.from_numpy(values[start : start + len(part)]).to(part.device)
            (part.add_ if add else part.copy_)(new)

    def _overlap(self, kind: str, span: slice) -> Iterator[tuple[str, int, Tensor]]:
        """Yield this rank's values in a span of the whole vector, with their names and places."""
        parameters = self._replica.strategy.parameters
        tensors = parameters.gradients if kind == "gradients" else parameters.weights
        for name, tensor in tensors.items():
            start = self._starts[name] + parameters.offsets.get(name, 0) - span.start
            first, last = max(0, -start), min(tensor.numel(), span.stop - span.start - start)
            if first < last:
                yield name, start + first, tensor.view(-1)[first:last]
