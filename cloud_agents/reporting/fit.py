"""Whether and how an agent fits this machine's device, or which settings would make it fit."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch

from cloud_agents.config import Lora, Settings
from cloud_agents.engine import devices
from cloud_agents.engine.frozen.speed import describe_streaming
from cloud_agents.engine.placement import Budget, MemoryPlanner
from cloud_agents.engine.pretrained import Pretrained
from cloud_agents.engine.source import ModelSource, describe
from cloud_agents.errors import ConfigError
from cloud_agents.system import machine
from cloud_agents.system.units import as_arguments, size
from cloud_agents.training.memory import budget_of_an_agent, planner_for
from cloud_agents.training.workload import workload_of

SHORTEST_LENGTH = 256


class Fit(NamedTuple):
    """`disk` is what the base has yet to take: its download, and the layer cache."""

    needed: int
    fits: bool
    text: str
    disk: tuple[int, int]


def fit(
    config: Settings, source: ModelSource, tokenizer: Any, longest: int, device: torch.device
) -> Fit:
    """Judge the run's largest passes, with rows that have the `longest` length."""
    budget = budget_of_an_agent(config, device)
    planner = planner_for(config, source, workload_of(config, source, longest), budget)
    return judged(
        config, source, planner, partial(_advice, config, source, tokenizer, longest, budget)
    )


def judged(
    config: Settings, source: ModelSource, planner: MemoryPlanner, advice: Callable[[], str]
) -> Fit:
    (needed, _, placement, fits, caveat), budget = planner.estimate, planner.budget
    place = f"the {size(budget.size)} free on this machine's {budget.device.type}"
    if budget.size == budget.given:
        place = f"the {size(budget.size)} of agent_memory_gb"
    elif budget.sharers > 1:
        place += f" for each of {budget.sharers} agents"
    if not fits:
        text = f"it does not fit {place}{advice()}"
    elif placement.kept is None:
        is_added = placement.is_checkpointed and not config.gradient_checkpointing
        how = "resident, with gradient checkpointing" if is_added else "resident"
        text = f"it {'may fit' if caveat else 'fits'} {place}: {how}"
    else:
        how = _streaming(config, source, planner)
        text = f"it {'may fit' if caveat else 'fits'} {place}: it {how}"
    return Fit(needed, fits, text + caveat, (source.download_bytes, planner.cache_bytes(placement)))


def _streaming(config: Settings, source: ModelSource, planner: MemoryPlanner) -> str:
    (_, kept, tokens), device = planner.estimate.placement, planner.budget.device
    with devices.keeping_torch_state(device):
        torch.set_num_threads(config.agent_threads or machine.agent_threads())
        return describe_streaming(planner.layers, kept or 0, source.recipe, device, tokens)


def _advice(
    config: Settings, source: ModelSource, tokenizer: Any, longest: int, budget: Budget
) -> str:
    pretrained = Pretrained(source.base, source.folder) if source.base and source.folder else None
    changes: dict[str, Any] = {}
    for change in _savings(config, longest):
        tried = config.model_copy(update=changes | change)
        try:
            changed = describe(tried, tokenizer, pretrained)
        except ConfigError:  # The model or this installation does not allow that.
            continue
        changes |= change
        found = planner_for(tried, changed, workload_of(tried, changed, longest), budget).estimate
        if found.fits:
            how = "" if found.placement.kept is None else ", streamed"
            return f". With {as_arguments(changes)} it needs {size(found.needed)}{how}"
    return ", with any settings. Give it more memory, or choose a smaller model"


def describe_disk(found: Fit) -> str:
    download, cache = found.disk
    parts = [f"{size(download)} to download"] if download else []
    parts += [f"{size(cache)} for the layer cache"] if cache else []
    return " and ".join(parts) or "nothing more"


def _savings(config: Settings, longest: int) -> Iterator[dict[str, Any]]:
    """Yield what saves memory. What leaves the result as it is comes first."""
    if config.batch_size != 1:
        yield config.batch_changes(config.global_batch, batch_size=1)
    if config.architecture is None and not config.lora:
        yield {"lora": Lora()}
    if config.architecture is None and config.quantization == "none":
        yield {"quantization": "nf4"}
    while (longest := longest // 2) >= SHORTEST_LENGTH:
        yield {"max_length": longest}
    new = config.max_new_tokens
    while config.generates and (new := new // 2) >= SHORTEST_LENGTH:
        yield {"max_new_tokens": new}
