"""The coordinator's fp32 weights and their optimizer."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from cloud_agents.config import Settings
from cloud_agents.tensor_ops import Flat

WEIGHTS_PER_THREAD = 8_000_000


class Masters:
    def __init__(self, weights: Flat, config: Settings) -> None:
        self.weights = weights
        tensors = weights.named.values()
        groups: list[dict[str, Any]] = [
            {"params": [t for t in tensors if t.ndim > 1], "weight_decay": config.weight_decay},
            # Norms and biases have one dimension, and do not decay.
            {"params": [t for t in tensors if t.ndim <= 1], "weight_decay": 0.0},
        ]
        self._optimizer: torch.optim.Optimizer
        if config.optimizer == "sgd":
            self._optimizer = torch.optim.SGD(groups)
        else:
            betas = (config.adam_beta1, config.adam_beta2)
            self._optimizer = torch.optim.AdamW(
                groups, betas=betas, eps=config.adam_epsilon, fused=True
            )

    @contextmanager
    def fitting_threads(self) -> Iterator[None]:
        """On a small model more threads only wait for each other, on cores that agents need."""
        before = torch.get_num_threads()
        torch.set_num_threads(min(before, 1 + len(self.weights.values) // WEIGHTS_PER_THREAD))
        try:
            yield
        finally:
            torch.set_num_threads(before)

    def apply(self, gradients: Mapping[str, Tensor], learning_rate: float) -> None:
        for name, tensor in self.weights.named.items():
            tensor.grad = gradients[name]
        for group in self._optimizer.param_groups:
            group["lr"] = learning_rate
        self._optimizer.step()
        self._optimizer.zero_grad()

    def optimizer_state(self) -> dict[str, Any]:
        return self._optimizer.state_dict()

    def restore_optimizer(self, state: dict[str, Any]) -> None:
        self._optimizer.load_state_dict(state)
