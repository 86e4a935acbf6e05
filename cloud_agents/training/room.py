"""Whether a run's model fits this machine: its agents, its disk, or this process."""

import torch

from cloud_agents.config import Settings
from cloud_agents.engine import devices, files
from cloud_agents.engine.loading import RESIDENT
from cloud_agents.engine.loss import Loss
from cloud_agents.engine.placement import Budget, Planner
from cloud_agents.engine.replica import Replica
from cloud_agents.engine.source import ModelSource
from cloud_agents.errors import ConfigError
from cloud_agents.jobs import Workload
from cloud_agents.objectives import OBJECTIVES
from cloud_agents.training.plan import run_document


def planner_for(
    config: Settings, source: ModelSource, workload: Workload, device: torch.device
) -> Planner:
    run = run_document(config, source, workload)
    loss = OBJECTIVES[run.objective].loss_type(**run.options)
    return Planner(run, source.folder, loss, Budget(device, config.agent_memory_gb))


def require_room(config: Settings, source: ModelSource, workload: Workload, *, alone: bool) -> None:
    """Refuse a base that the disk cannot hold.

    If the run is `alone` with the agents that it starts here, also say what those would say.
    """
    cache = 0
    if alone and config.agents != 0 and config.agent_devices == 1 and not config.ray_address:
        planner = planner_for(config, source, workload, devices.choose_device(config.agent_device))
        try:
            cache = planner.cache_bytes(planner.placement())
        except ConfigError as error:
            raise ConfigError(f"no agent can train this model: {error}") from None
    files.require_disk(source.download_bytes, cache)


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
    placement = RESIDENT
    if source.recipe.lora:
        planner = planner_for(config, source, workload, device)
        placement = planner.placement(strict=False)
        files.require_disk(0, planner.cache_bytes(placement))
    return source.replica(device, threads, loss, placement, trains=trains)
