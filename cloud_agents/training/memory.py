"""Whether a run's model fits this machine: its agents' memory, and its disk."""

import math

import torch

from cloud_agents.config import Settings
from cloud_agents.engine import devices, files
from cloud_agents.engine.placement import Budget, MemoryPlanner, planners
from cloud_agents.engine.source import ModelSource
from cloud_agents.errors import ConfigError
from cloud_agents.jobs import Workload
from cloud_agents.objectives import loss_of
from cloud_agents.system import machine
from cloud_agents.training.plan import Plan, run_document
from cloud_agents.training.workload import largest_teacher_pass


def planner_for(
    config: Settings, source: ModelSource, workload: Workload, budget: Budget
) -> MemoryPlanner:
    return planners_for(config, source, workload, budget)[0]


def planners_for(
    config: Settings, source: ModelSource, workload: Workload, budget: Budget
) -> list[MemoryPlanner]:
    """Return that of the model, and that of any teacher which an agent holds beside it."""
    run, sources = run_document(config, source, workload), source.with_its_teacher
    return planners(run, lambda own: sources[own is not run].folder, loss_of(run), budget)


def planners_of_a_run(source: ModelSource, plan: Plan, budget: Budget) -> list[MemoryPlanner]:
    """Return that of the model, and that of any teacher, which may have the agent to itself."""
    planned = planners_for(plan.config, source, workload := plan.workload(source), budget)
    if source.teacher and not workload.teacher_pass:
        alone = Workload(passes=[largest_teacher_pass(plan, workload)])
        planned.append(planner_for(plan.config, source.teacher, alone, budget))
    return planned


def budget_of_an_agent(config: Settings, device: torch.device) -> Budget:
    """Return the budget of one that the run starts on this machine."""
    if device.type == "cpu":
        places, usual = 1, min(machine.cores(), machine.LOCAL_CPU_AGENTS)
    else:
        places = usual = max(1, torch.cuda.device_count())
    agents = 1 if config.ray_address else usual if config.agents == "auto" else config.agents
    return Budget(device, config.agent_memory_gb, max(1, math.ceil(agents / places)))


def require_fit(config: Settings, source: ModelSource, plan: Plan, *, alone: bool) -> None:
    """Refuse a base that the disk cannot hold.

    If the run is `alone` with the agents that it starts here, also say what those would say.
    """
    cache = 0
    if alone and config.agents != 0 and config.agent_devices == 1 and not config.ray_address:
        budget = Budget(
            devices.named_device(config.agent_device), config.agent_memory_gb, upper_bound=True
        )
        try:
            planned = planners_of_a_run(source, plan, budget)
            cache = sum(planner.cache_bytes(planner.placement()) for planner in planned)
        except ConfigError as error:
            raise ConfigError(f"no agent can train this model: {error}") from None
    files.require_disk(sum(each.download_bytes for each in source.unread), cache)
