"""A model that lies in a group of processes. The agent's own process holds none of it."""

import logging
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

from cloud_agents.engine.limits import Activity, Limits
from cloud_agents.engine.loss import Loss
from cloud_agents.engine.parallel.choice import choose, devices_for
from cloud_agents.engine.parallel.options import GroupOptions
from cloud_agents.engine.parallel.processes import Processes
from cloud_agents.engine.parallel.rank import ReplicaSpec
from cloud_agents.errors import DivergedError, RankLostError
from cloud_agents.jobs import Layout, Memory, Run
from cloud_agents.work.kinds import KINDS
from cloud_agents.work.request import Output, Request

log = logging.getLogger(__name__)


class Groups:
    """This builds one group after another, on the same processes for as long as they live."""

    def __init__(self, options: GroupOptions, first: torch.device, threads: int) -> None:
        self.options = options
        self.processes: Processes | None = None
        self._devices, self._threads = devices_for(options.devices, first), threads
        self._limits = Limits()

    def choose(self, run: Run) -> GroupOptions:
        return choose(self.options, run, self._devices[0])

    def build(self, run: Run, base: Path | None, loss: Loss) -> "DeviceGroup":
        options = self.choose(run)
        if self.processes is None or self.processes.closed:
            log.info("Starting %d process(es) for %s.", options.devices, options)
            self.processes = Processes(self._devices)
        spec = ReplicaSpec(run.recipe, base, self._threads, options, loss)
        return DeviceGroup(self.processes, spec, self._limits)

    def close(self) -> None:
        if self.processes:
            self.processes.close()


class DeviceGroup:
    """A group is an engine that passes each call on to its ranks."""

    def __init__(self, processes: Processes, spec: ReplicaSpec, limits: Limits) -> None:
        self.processes, self._limits = processes, limits
        self._rows_together = spec.loss.rows_together
        (self.profile, layout), *_ = processes.call("load", spec)
        self._memory: list[Memory] = processes.call("memory")
        self.advice: str | None = None
        self.weights = _GroupVector(processes, "weights", layout)
        self.gradients = _GroupVector(processes, "gradients", layout)

    def memory(self) -> list[Memory]:
        """Return each rank's memory after the last job, since a busy rank does not answer."""
        return self._memory

    def begin_run(self) -> None:
        self._limits.max_sizes, self._limits.deterministic = {}, True

    def perform(self, request: Request, progress: Callable[[], None] = lambda: None) -> Output:
        try:
            answers = self.processes.call("perform", request, self._limits, progress=progress)
        except RuntimeError as error:
            size = min(request.batch_size, len(request.rows) // self._rows_together)
            activity: Activity = (
                "training" if KINDS[request.job_type].has_gradient else "evaluation"
            )
            # A rank that generates has already tried all sizes by itself.
            if request.sampling or not self._limits.tighten(error, activity, size):
                raise
            raise RankLostError(f"the group starts again after: {error}") from None
        outputs, memory, (advice, *_) = zip(*answers, strict=True)
        if advice and not self.advice:
            log.info("%s", advice)
        self._memory, self.advice = list(memory), advice
        if isinstance(outputs[0], DivergedError):
            raise outputs[0]
        outcomes, rows, _ = zip(*outputs, strict=True)
        outcome = outcomes[0].replace(
            used_dropout=any(each.used_dropout for each in outcomes),
            inexact=next(filter(None, (each.inexact for each in outcomes)), None),
        )
        if request.sampling:
            return Output(outcome, [row for own in rows for row in own])
        by_row = zip(*rows, strict=True)
        return Output(
            outcome, [max(each, key=lambda row: len(row.arrays["log_probs"])) for each in by_row]
        )


class _GroupVector:
    """This vector reaches the ranks' weights or gradients, one span at a time."""

    device = torch.device("cpu")

    def __init__(self, processes: Processes, kind: str, layout: Layout) -> None:
        self.layout = layout
        self._processes, self._kind = processes, kind
        self._length = sum(torch.Size(shape).numel() for shape in layout.values())

    def __len__(self) -> int:
        return self._length

    def read(self, span: slice) -> Tensor:
        values = torch.zeros(span.stop - span.start)
        for parts in self._processes.call("read", self._kind, span):
            for start, part in parts:
                values[start : start + len(part)] = torch.from_numpy(part)
        return values

    def write(self, span: slice, values: Tensor, *, add: bool = False) -> None:
        self._processes.call("write", span, values.numpy(), add)
