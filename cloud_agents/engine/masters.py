"""The coordinator's fp32 weights and their optimizer."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from cloud_agents.config import Settings
from cloud_agents.engine.optimizer import Optimizer
from cloud_agents.tensor_ops import Flat

WEIGHTS_PER_THREAD = 8_000_000


class Masters:
    def __init__(self, weights: Flat, config: Settings) -> None:
        self.weights = weights
        if config.mode == "local":
            self.optimizer = Optimizer(weights.named, momentum=config.local.outer_momentum)
        else:
            self.optimizer = Optimizer(
                weights.named,
                decay=config.weight_decay,
                betas=None if config.optimizer == "sgd" else (config.adam_beta1, config.adam_beta2),
                epsilon=config.adam_epsilon,
                lead=config.max_staleness / 2 if config.mode == "async" else 0,
            )

    @contextmanager
    def fitting_threads(self) -> Iterator[None]:
        """On a small model more threads only wait for each other, on cores that agents need."""
        before = torch.get_num_threads()
        torch.set_num_threads(min(before, 1 + len(self.weights) // WEIGHTS_PER_THREAD))
        try:
            yield
        finally:
            torch.set_num_threads(before)
