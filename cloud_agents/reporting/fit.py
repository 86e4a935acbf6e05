"""Whether an agent fits this machine's device, and otherwise which settings would make it fit."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from cloud_agents.config import Lora, Settings
from cloud_agents.engine import devices, memory
from cloud_agents.engine.pretrained import Pretrained
from cloud_agents.engine.source import ModelSource, describe
from cloud_agents.errors import ConfigError
from cloud_agents.objectives.leaves import LeafRule
from cloud_agents.reporting.units import as_arguments, size
from cloud_agents.training.plan import run_document

SHORTEST_LENGTH = 256


class Fit(NamedTuple):
    needed: int
    fits: bool
    text: str


def fit(
    config: Settings, source: ModelSource, tokenizer: Any, longest: int, device: torch.device
) -> Fit:
    """Judge a micro-batch of rows that have the `longest` length, as if all tokens counted."""
    needed, has = _needed(config, source, longest, device), devices.memory(device)
    place = f"this machine's {device.type} of {size(has)}"
    if needed <= has:
        return Fit(needed, True, f"it fits {place}")
    pretrained = Pretrained(source.base, source.folder) if source.base and source.folder else None
    changes: dict[str, Any] = {}
    for change in _savings(config, longest):
        tried = config.model_copy(update=changes | change)
        try:
            smaller = _needed(tried, describe(tried, tokenizer, pretrained), longest, device)
        except ConfigError:  # The model or this installation does not allow that.
            continue
        changes |= change
        if smaller <= has:
            words = as_arguments(changes)
            return Fit(
                needed, False, f"it does not fit {place}. With {words} it needs {size(smaller)}"
            )
    return Fit(needed, False, f"it does not fit {place}, with any settings. Choose a smaller model")


def _needed(config: Settings, source: ModelSource, longest: int, device: torch.device) -> int:
    length = min(longest, config.max_length) + config.max_new_tokens * bool(config.rewards)
    rule = LeafRule(config, source.trained_weights)
    leaves, examples = rule.cut([config.rows_together * length] * config.global_batch, prefix=0)
    if config.objective_settings.has_rewards:  # A pass has one prompt's answers.
        leaves, examples = rule.count(config.global_batch), 1
    tokens = examples * config.objective_settings.rows_per_example * length
    sums = 4 * source.trained_weights * rule.levels(leaves)
    return memory.for_a_job(run_document(config, source), source, tokens, device) + sums


def _savings(config: Settings, longest: int) -> Iterator[dict[str, Any]]:
    """Yield what saves memory. What leaves the result as it is comes first."""
    if config.batch_size != 1:
        yield config.batch_changes(config.global_batch, batch_size=1)
    if not config.gradient_checkpointing:
        yield {"gradient_checkpointing": True}
    if config.architecture is None and not config.lora:
        yield {"lora": Lora()}
    if config.architecture is None and config.quantization == "none":
        yield {"quantization": "nf4"}
    while (longest := longest // 2) >= SHORTEST_LENGTH:
        yield {"max_length": longest}
