"""Whether an agent fits this machine's device, and otherwise which settings would make it fit."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from cloud_agents.config import Lora, Settings
from cloud_agents.engine import architecture, memory
from cloud_agents.engine.pretrained import Pretrained
from cloud_agents.engine.source import ModelSource, describe
from cloud_agents.errors import ConfigError
from cloud_agents.jobs import JobType, Sampling
from cloud_agents.objectives import OBJECTIVES
from cloud_agents.objectives.evaluation import ANSWERS_FOR_A_ROW
from cloud_agents.objectives.leaves import LeafRule
from cloud_agents.reporting.units import as_arguments, size
from cloud_agents.training.plan import run_document
from cloud_agents.work.request import Request
from cloud_agents.work.rows import Leaf, TokenRow

SHORTEST_LENGTH = 256


class Fit(NamedTuple):
    needed: int
    fits: bool
    text: str


class Estimate(NamedTuple):
    """An estimate has a `caveat`, as a further sentence, if it leaves something out."""

    needed: int
    caveat: str = ""


def fit(
    config: Settings, source: ModelSource, tokenizer: Any, longest: int, device: torch.device
) -> Fit:
    """Judge the run's largest passes, with rows that have the `longest` length."""
    free = memory.free(device)
    needed, caveat = _estimate(config, source, longest, device)
    place = f"the {size(free)} free on this machine's {device.type}"
    if needed <= free:
        return Fit(needed, True, f"it {'may fit' if caveat else 'fits'} {place}{caveat}")
    pretrained = Pretrained(source.base, source.folder) if source.base and source.folder else None
    changes: dict[str, Any] = {}
    for change in _savings(config, longest):
        tried = config.model_copy(update=changes | change)
        try:
            changed = describe(tried, tokenizer, pretrained)
        except ConfigError:  # The model or this installation does not allow that.
            continue
        changes |= change
        if (smaller := _estimate(tried, changed, longest, device, free)).needed <= free:
            advice = f"With {as_arguments(changes)} it needs {size(smaller.needed)}{smaller.caveat}"
            return Fit(needed, False, f"it does not fit {place}. {advice}")
    advice = "Free some memory, or choose a smaller model"
    return Fit(needed, False, f"it does not fit {place}, with any settings. {advice}{caveat}")


def _estimate(
    config: Settings,
    source: ModelSource,
    longest: int,
    device: torch.device,
    limit: float = math.inf,
) -> Estimate:
    """Return an agent's peak. Once that is known to pass `limit`, any larger figure will do."""
    run, rule = run_document(config, source), LeafRule(config, source.trained_weights)
    context = architecture.context_of(architecture.config_of(run.recipe, source.folder))
    leaves, requests = _largest_requests(config, rule, min(longest, config.max_length), context)
    sums = 4 * source.trained_weights * rule.levels(leaves)
    held = memory.between_passes(run, leaves, device) + sums
    if held > limit:
        return Estimate(held)
    loss = OBJECTIVES[run.objective].loss_type(**run.options)
    try:
        passes = memory.for_passes(run.recipe, source.folder, loss, requests, device, limit - held)
    except Exception as error:  # A model's code may do anything.
        cause = " ".join(f"{type(error).__name__}: {error}".split())[:120]
        caveat = f". Activations are not counted, since the model cannot be traced ({cause})"
        return Estimate(held, caveat)
    return Estimate(held + passes)


def _largest_requests(
    config: Settings, rule: LeafRule, length: int, context: int | None
) -> tuple[int, list[Request]]:
    """Return a step's leaves, and a request for the largest pass of each kind that the run has."""
    settings, costs = config.objective_settings, [config.rows_together * length]
    held_out = config.max_eval_examples if config.eval_data or config.eval_fraction else 0
    whole = length + config.max_new_tokens
    whole = min(whole, context) if context else whole
    new = min(config.max_new_tokens, whole - 1)

    def passing(kind: JobType, examples: int, length: int, shared: int = 0) -> Request:
        return Request(kind, [_leaf(examples * config.rows_together, length, shared)], examples)

    def generation(prompts: int, count: int, temperature: float) -> Request:
        sampling = Sampling(count=count, temperature=temperature, max_new_tokens=new, ends=[])
        return Request("generation", [_leaf(prompts, whole - new)], prompts, sampling=sampling)

    def most_in_a_pass(examples: int, *, trains: bool) -> tuple[int, int]:
        leaves, most = rule.cut(costs * examples, prefix=0, trains=trains)
        return leaves, min(most, math.ceil(examples / leaves))

    leaves, examples = most_in_a_pass(config.global_batch, trains=not settings.has_rewards)
    if settings.has_rewards:  # A pass that trains has one prompt's answers.
        leaves, answers = rule.count(config.global_batch), settings.rows_per_example
        requests = [
            passing("gradient_computation", answers, whole, shared=whole - new),
            generation(examples, answers, config.grpo.temperature),
        ]
    else:
        requests = [passing("gradient_computation", examples, length)]
        if held_out and (evaluated := most_in_a_pass(held_out, trains=False)[1]) > examples:
            requests.append(passing("evaluation", evaluated, length))
    if held_out and config.generates:
        questions = min(ANSWERS_FOR_A_ROW * config.BATCH_SIZE, math.ceil(held_out / config.jobs))
        requests.append(generation(questions, 1, 0.0))
    return leaves, requests


def _leaf(count: int, length: int, shared: int = 0) -> Leaf:
    """Return rows in which all tokens count after a `shared` prompt, for any of the objectives.

    One is a token shorter, since padding makes a model build masks.
    """
    rows = []
    for number in range(count):
        counted = np.arange(length - 1 if number == 1 and length > 2 else length) >= shared
        row = TokenRow(np.where(counted, number, 0).astype(np.int32), counted)
        rows.append(row.with_arrays(advantage=1.0, reference=np.zeros(counted.sum())))
    return Leaf(rows)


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
    new = config.max_new_tokens
    while config.generates and (new := new // 2) >= SHORTEST_LENGTH:
        yield {"max_new_tokens": new}
