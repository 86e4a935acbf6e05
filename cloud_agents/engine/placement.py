"""Fitting a run into an agent's memory: as it is, with checkpointing, or with its base streamed."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import NamedTuple

import torch

from cloud_agents.engine import devices, memory
from cloud_agents.engine.frozen.base import path_of
from cloud_agents.engine.frozen.layers import Layer, layers_of, room_for, weights_of
from cloud_agents.engine.loading import Placement, weightless
from cloud_agents.engine.loss import Loss
from cloud_agents.errors import ConfigError
from cloud_agents.jobs import Recipe, Run

MARGIN = 1.05  # A peak may be so much above its estimate.
LEFT_BEHIND = 60_000_000  # A trace and oneDNN's kernels leave so many bytes of code and tables.

FolderOf = Callable[[Run], Path | None]


@dataclass(frozen=True)
class Budget:
    """An agent may use what is free on its device, or its part of that, and at most `given`.

    A process that must not touch the device takes all of it for free: it has an `upper_bound`.
    """

    device: torch.device
    given_gb: float | None = None
    sharers: int = 1
    upper_bound: bool = False

    @property
    def given(self) -> float:
        return self.given_gb * 1e9 if self.given_gb else math.inf

    @cached_property
    def size(self) -> float:
        free = devices.memory(self.device) if self.upper_bound else memory.free(self.device)
        return min(self.given, free / self.sharers)


class MemoryEstimate(NamedTuple):
    """This is a run's peak with the fastest placement that fits, or else with the smallest.

    Of the peak, the `passes` would shrink with the micro-batch. There is a `caveat`, as a further
    sentence, if something is left out.
    """

    needed: int
    passes: int
    placement: Placement
    fits: bool
    caveat: str = ""


class MemoryPlanner:
    """A planner needs no weights, and `folder` only for a model that brings code of its own.

    Another model holds so many bytes `beside` this one.
    """

    def __init__(
        self, run: Run, folder: Path | None, loss: Loss, budget: Budget, beside: int = 0
    ) -> None:
        self.run, self.folder, self._loss, self.budget = run, folder, loss, budget
        self._device, self._beside = budget.device, beside

    @cached_property
    def layers(self) -> list[Layer]:
        """Return the layers that could be streamed."""
        recipe = self.run.recipe
        if not (recipe.lora and recipe.base):
            return []
        dtype = devices.stored_dtype(recipe, self._device)
        model = weightless(recipe, self.folder, dtype).model
        return layers_of(model, weights_of(model, recipe.quantised, dtype), recipe)

    @cached_property
    def estimate(self) -> MemoryEstimate:
        run, room = self.run, (self.budget.size - LEFT_BEHIND) / MARGIN
        held = memory.between_passes(run, self._device) + self._beside
        tokens = _tokens_in_training(run)
        if held <= room and not run.recipe.gradient_checkpointing:
            passes, caveat = self._for_passes(run.recipe, room - held)
            if held + passes <= room:
                return MemoryEstimate(held + passes, passes, Placement(tokens=tokens), True, caveat)
        passes, caveat = self._for_passes(run.recipe.replace(gradient_checkpointing=True))
        rest, counts = held - sum(each.size for each in self.layers), range(len(self.layers) + 1)
        needs = [rest + max(passes + room_for(self.layers, n), self._for_loading) for n in counts]
        fitting = [kept for kept, needed in enumerate(needs) if needed <= room]
        kept = max(fitting, default=needs.index(min(needs)))
        placement = Placement(True, kept if kept < len(self.layers) else None, tokens)
        return MemoryEstimate(needs[kept], passes, placement, bool(fitting), caveat)

    def placement(self, *, strict: bool = True) -> Placement:
        """Return where the layers go, or refuse the run.

        Where only the passes seem too large, it may try: a GPU says when it has run out, and what
        is free may grow. But a CPU would outgrow a given size, which is refused if `strict`.
        """
        roughly = memory.rough_bound(self.run, self._device) + self._beside
        if not self.budget.given_gb and roughly < self.budget.size:
            return Placement(tokens=_tokens_in_training(self.run))
        needed, passes, placement, *_ = self.estimate
        least = budget_for(needed if strict and self._device.type == "cpu" else needed - passes)
        if least > self.budget.given:
            how = ", even with its base streamed layer by layer" if self.layers else ""
            raise ConfigError(
                f"the run needs {math.ceil(least / 1e7) / 100:g} GB{how}, and agent_memory_gb or "
                f"--memory-gb allows {self.budget.given_gb:g}. Raise that, or lower batch_size or "
                "max_length."
            )
        devices.require_room(needed - passes, self._device)
        return placement

    def cache_bytes(self, placement: Placement) -> int:
        """Return what the layer cache has yet to take of the disk."""
        recipe = self.run.recipe
        is_used = recipe.quantization != "none" or placement.kept is not None
        if not is_used or path_of(recipe, self.layers).exists():
            return 0
        return sum(each.size for each in self.layers)

    @property
    def _for_loading(self) -> int:
        """Return what a CPU needs to read and convert the largest weight."""
        weights = (weight for each in self.layers for weight in each.weights)
        largest = max((weight.plain_bytes for weight in weights), default=0)
        return 2 * largest if self._device.type == "cpu" else 0

    def _for_passes(self, recipe: Recipe, limit: float = math.inf) -> tuple[int, str]:
        requests = list(map(memory.request_of, self.run.workload.passes))
        beside = _bytes_dequantised(self.layers) if recipe.quantised else 0
        try:
            traced = memory.for_passes(
                recipe, self.folder, self._loss, requests, self._device, limit
            )
        except Exception as error:  # A model's code may do anything.
            cause = " ".join(f"{type(error).__name__}: {error}".split())[:120]
            return (
                beside,
                f". Activations are not counted, since the model cannot be traced ({cause})",
            )
        return traced + beside, ""


def planners(run: Run, folder_of: FolderOf, loss: Loss, budget: Budget) -> list[MemoryPlanner]:
    """Return one for the run's model, and one for any teacher, which gets what the first leaves."""
    if not (teacher := run.teacher):
        return [MemoryPlanner(run, folder_of(run), loss, budget)]
    of_teacher = partial(MemoryPlanner, teacher, folder_of(teacher), loss)
    least = of_teacher(replace(budget, given_gb=1e-9)).estimate.needed
    bare = memory.bare(budget.device)
    student = MemoryPlanner(run, folder_of(run), loss, budget, least - bare)
    return [student, of_teacher(budget, student.estimate.needed - least)]


def budget_for(estimate: int) -> float:
    """Return the smallest budget that an estimate fits."""
    return MARGIN * estimate + LEFT_BEHIND


def _tokens_in_training(run: Run) -> int:
    training = (each for each in run.workload.passes if each.kind == "gradient_computation")
    return max((each.rows * each.length for each in training), default=0)


def _bytes_dequantised(layers: Sequence[Layer]) -> int:
    """Return the bytes of the largest weight that a product has to dequantise."""
    return max((w.plain_bytes for each in layers for w in each.weights if w.in_nf4), default=0)
