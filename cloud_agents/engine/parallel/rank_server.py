"""A rank's side of its link. It does what its agent orders, in step with the other ranks."""

import gc
from multiprocessing.connection import Connection
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from cloud_agents import machine
from cloud_agents.engine import devices
from cloud_agents.engine.batch import Task
from cloud_agents.engine.limits import Limits
from cloud_agents.engine.parallel.ddp import DataParallel
from cloud_agents.engine.parallel.fsdp import FullySharded
from cloud_agents.engine.parallel.pipeline import Pipelined
from cloud_agents.engine.parallel.rank import Rank, RankStatus, ReplicaSpec
from cloud_agents.errors import CloudAgentsError, DivergedError
from cloud_agents.jobs import Layout, Outcome, Profile

STRATEGIES: dict[str, type[Rank]] = {
    "ddp": DataParallel,
    "fsdp": FullySharded,
    "pipeline": Pipelined,
}


class RankServer:
    rank: Rank

    def __init__(self, link: Connection, device: torch.device) -> None:
        self._link, self._device = link, device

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
        vars(self).pop("rank", None)  # Two models may not fit.
        gc.collect()
        if spec.options.parallel == "ddp":
            machine.keep_freed_memory()
        else:
            machine.keep_no_large_blocks()
        torch.set_num_threads(spec.threads)
        self.rank = STRATEGIES[spec.options.parallel](spec, self._device)
        return self.rank.profile, self.rank.layout

    def status(self) -> RankStatus:
        return RankStatus(devices.memory_in_use(self._device), self.rank.advice)

    def perform(self, task: Task, limits: Limits) -> tuple[Outcome | DivergedError, RankStatus]:
        self.rank.limits = limits
        try:
            outcome = self.rank.perform(task, lambda: self._link.send(("progress", None)))
        except DivergedError as error:  # All ranks agree on this, so the group may go on.
            return error, self.status()
        return outcome, self.status()

    def read(self, kind: str, span: slice) -> list[tuple[int, np.ndarray]]:
        parts = self.rank.overlap(kind, span, owned=True)
        return [(start, part.cpu().numpy()) for start, part in parts]

    def write(self, span: slice, values: np.ndarray, add: bool) -> None:
        for start, part in self.rank.overlap("weights", span, owned=False):
            new = torch.from_numpy(values[start : start + len(part)]).to(part.device)
            (part.add_ if add else part.copy_)(new)


def join(link: Connection, rank: int, size: int, device_name: str, meeting: str) -> RankServer:
    """Returns when all `size` ranks have met, through the file `meeting`."""
    device = devices.choose_device(device_name)
    options: dict[str, Any] = {"backend": "gloo"}
    if device.type == "cuda":
        torch.cuda.set_device(device)
        options = {"backend": "nccl", "device_id": device}
    dist.init_process_group(init_method=f"file://{meeting}", rank=rank, world_size=size, **options)
    return RankServer(link, device)
