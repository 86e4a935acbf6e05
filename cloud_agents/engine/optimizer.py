"""AdamW or SGD over named tensors, whose gradients and learning rate come with each step."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor


def in_optimizer_order(tensors: Mapping[str, Tensor]) -> list[str]:
    """Return the names in the order by which an optimizer's state numbers them."""
    return sorted(tensors, key=lambda name: tensors[name].ndim <= 1)


class Optimizer:
    """With `betas` it is AdamW, and otherwise SGD with Nesterov's `momentum`, if any.

    AdamW with a `lead` is for gradients that come late. Each at once has the effect that the
    momentum would have given it over so many steps, which keeps the delay from causing swings.
    A `trend` adds that share of the change since the last gradient, as a guess at the next one.
    """

    def __init__(
        self,
        tensors: Mapping[str, Tensor],
        *,
        decay: float = 0.0,
        betas: tuple[float, float] | None = None,
        epsilon: float = 0.0,
        momentum: float = 0.0,
        lead: float = 0.0,
        trend: float = 0.0,
    ) -> None:
        self._tensors, self._lead = tensors, lead if betas else 0.0
        self._trend = trend
        groups: list[dict[str, Any]] = [
            {"params": [t for t in tensors.values() if t.ndim > 1], "weight_decay": decay},
            # Norms and biases have one dimension, and do not decay.
            {"params": [t for t in tensors.values() if t.ndim <= 1], "weight_decay": 0.0},
        ]
        self.torch: torch.optim.Optimizer
        if betas:
            self.torch = torch.optim.AdamW(groups, betas=betas, eps=epsilon, fused=True)
        else:
            self.torch = torch.optim.SGD(groups, momentum=momentum, nesterov=momentum > 0)

    def step(self, gradients: Mapping[str, Tensor], rate: float) -> None:
        for name, tensor in self._tensors.items():
            tensor.grad = gradients[name]
        for group in self.torch.param_groups:
            group["lr"] = rate
        self.torch.step()
        if self._lead:
            self._lean_on(gradients, rate)
        self.torch.zero_grad()

    def _lean_on(self, gradients: Mapping[str, Tensor], rate: float) -> None:
        """In the step just taken, put the gradient in place of a share of the momentum."""
        (beta1, beta2), epsilon = self.torch.defaults["betas"], self.torch.defaults["eps"]
        for name, tensor in self._tensors.items():
            state = self.torch.state[tensor]
            age = float(state["step"])
            news = gradients[name].sub(state["exp_avg"], alpha=1 / (1 - beta1**age))
            scale = state["exp_avg_sq"].div(1 - beta2**age).sqrt_().add_(epsilon)
            tensor.addcdiv_(news, scale, value=-rate * (1 - beta1**self._lead))
            if self._trend:
                last = state.get("last_gradient")
                change = gradients[name] if last is None else gradients[name] - last
                tensor.addcdiv_(change, scale, value=-rate * self._trend)
                state["last_gradient"] = gradients[name].clone()
