"""A model in this process, for evaluations, replays and audits that have run out of agents."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import torch

from cloud_agents.config import Settings
from cloud_agents.engine import files
from cloud_agents.engine.loading import RESIDENT
from cloud_agents.engine.loss import Loss
from cloud_agents.engine.placement import Budget
from cloud_agents.engine.replica import Replica
from cloud_agents.engine.source import ModelSource
from cloud_agents.engine.tree_sum import TreeSum
from cloud_agents.jobs import Pass, Workload
from cloud_agents.tensor_ops import Flat
from cloud_agents.training.memory import planner_for
from cloud_agents.training.teacher import locate_teacher
from cloud_agents.work.kinds import KINDS
from cloud_agents.work.request import Output, Request


@dataclass
class LocalModel:
    """This computes each request as one agent would. In a replay, the model `is_changing`.

    Its `teacher` is built when a request first needs it.
    """

    replica: Replica
    tree: TreeSum
    weights: Flat
    initial_weights: Callable[[], Flat]
    teacher: Callable[[], Replica]
    is_changing: bool = True
    _loaded: Flat | None = None

    def run(self, *requests: Request) -> list[Output]:
        return list(map(self.compute, requests))

    def compute(self, request: Request) -> Output:
        """Return the request's output. Its gradient lasts only until the next request."""
        if (wanted := KINDS[request.job_type].weights) == "teacher":
            return self.tree.compute(self._teacher, request, request.root, lambda: None)
        weights = self.initial_weights() if wanted == "initial" else self.weights
        if self.is_changing or weights is not self._loaded:
            self.replica.weights.values.copy_(weights.values)
            self._loaded = weights

        return self.tree.compute(self.replica, request, request.root, lambda: None)

    @cached_property
    def _teacher(self) -> Replica:
        return self.teacher()


def local_replica(
    config: Settings,
    source: ModelSource,
    workload: Workload,
    device: torch.device,
    threads: int,
    loss: Loss,
    *,
    trains: bool = True,
) -> Replica:
    """Build the model in this process, with its base streamed if an agent would have to."""
    placement, source = RESIDENT, source.with_quantised_names()
    if source.recipe.lora:
        planner = planner_for(config, source, workload, Budget(device, config.agent_memory_gb))
        placement = planner.placement(strict=False)
        files.require_disk(0, planner.cache_bytes(placement))
    return source.replica(device, threads, loss, placement, trains=trains)


def local_teacher(
    config: Settings,
    source: ModelSource,
    largest: Pass,
    device: torch.device,
    threads: int,
    loss: Loss,
) -> Replica:
    """Build the model's teacher in this process, with its weights."""
    teacher, workload = locate_teacher(config, source), Workload(passes=[largest])
    replica = local_replica(config, teacher, workload, device, threads, loss, trains=False)
    replica.weights.values.copy_(teacher.initial_weights().values)
    return replica
