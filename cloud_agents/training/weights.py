"""From a mean gradient to the next version: the optimizer's step on the master weights."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache

import torch
from torch import Tensor

from cloud_agents.checkpoints.checkpoint import Checkpoint
from cloud_agents.checkpoints.state import RunFingerprint
from cloud_agents.config import Settings
from cloud_agents.engine.optimizer import Optimizer
from cloud_agents.tensor_ops import Flat, TensorOps
from cloud_agents.training.reducer import Mean
from cloud_agents.transport.codecs import for_updates
from cloud_agents.transport.vectors import CodedVector

WEIGHTS_PER_THREAD = 8_000_000
# Overlap's gradients are one step late, so each step runs ahead by about as far as the next would.
OVERLAP_LEAD, OVERLAP_TREND = 1, 1.5


class MasterWeights:
    """Holds the coordinator's fp32 weights, their optimizer, and the versions that agents get.

    With compression, `current` follows the masters by coded deltas. What a delta leaves out stays
    in the gap between the two, and so goes into the next. Where rounds overlap, the one that is
    under way started from `previous`.
    """

    def __init__(
        self, config: Settings, fingerprint: RunFingerprint, checkpoint: Checkpoint | None
    ) -> None:
        self._config, self._schedule, source = config, fingerprint.schedule, fingerprint.source
        self.delta: CodedVector | None = None
        self.initial: Callable[[], Flat] = cache(source.initial_weights)

        def restored(tensors: dict[str, Tensor]) -> Flat:
            return Flat(source.layout).fill(tensors)

        def version(name: str) -> Flat:
            return restored(checkpoint.published[name]) if checkpoint else self.masters.clone()

        self.masters = restored(checkpoint.weights) if checkpoint else source.initial_weights()
        self.optimizer = optimizer_for(self.masters, config)
        if checkpoint:
            # A copy lets go of the mapped file, whose space rotation could not otherwise free.
            self.optimizer.torch.load_state_dict(copy.deepcopy(checkpoint.optimizer))
        self.current = self.masters if config.compression == "none" else version("current")
        self.previous = version("previous") if config.overlaps_rounds else None

    def step(self, mean: Mean) -> None:
        config, gradient, step = self._config, mean.gradient.named, mean.round.steps[-1]
        if self.previous is not None:
            self.previous.values.copy_(self.current.values)
        if config.mode == "local":
            self.optimizer.step(gradient, self._outer_rate(step))
        else:
            limit = config.max_grad_norm
            TensorOps.gradient_clipping(gradient, limit, norm=mean.norm, in_place=True)
            self.optimizer.step(gradient, self._schedule.rate_at(step))
        if self.current is not self.masters:
            codec = for_updates(config.compression)
            delta = self.delta or CodedVector.empty(len(self.masters), codec)
            self.delta = delta.encode_gap(self.masters, self.current)

    def published(self) -> dict[str, dict[str, Tensor]]:
        """Return the versions that a checkpoint must hold beside the masters."""
        versions = {"current": self.current, "previous": self.previous}
        return {
            name: flat.named
            for name, flat in versions.items()
            if flat is not None and flat is not self.masters
        }

    @contextmanager
    def fitting_threads(self) -> Iterator[None]:
        """Use few threads on a small model, where more only wait, on cores that agents need."""
        before = torch.get_num_threads()
        torch.set_num_threads(min(before, 1 + len(self.masters) // WEIGHTS_PER_THREAD))
        try:
            yield
        finally:
            torch.set_num_threads(before)

    def _outer_rate(self, step: int) -> float:
        """Return a rate that falls as the inner one does, to `outer_rate_end` of itself."""
        local, left = self._config.local, self._schedule.share_left(step)
        return local.outer_rate * (left + (1 - left) * local.outer_rate_end)


def optimizer_for(weights: Flat, config: Settings) -> Optimizer:
    if config.mode == "local":
        return Optimizer(weights.named, momentum=config.local.outer_momentum)
    lead = config.max_staleness / 2 if config.mode == "async" else OVERLAP_LEAD * config.overlap
    return Optimizer(
        weights.named,
        decay=config.weight_decay,
        betas=None if config.optimizer == "sgd" else (config.adam_beta1, config.adam_beta2),
        epsilon=config.adam_epsilon,
        lead=lead,
        trend=OVERLAP_TREND * (1 - config.adam_beta1) * config.overlap,
    )
