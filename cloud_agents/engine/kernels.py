"""Faster kernels for the same mathematics."""

from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn

SMALLEST_SIDE = 64  # Below this, calling oneDNN costs more than it saves.


def fuse_activations(model: nn.Module) -> None:
    """Replace GPT-2's GELU, which is spelt out in eight operations, by torch's single one."""
    for module in model.modules():
        if type(module).__name__ == "NewGELUActivation":
            module.forward = partial(nn.functional.gelu, approximate="tanh")


@cache
def favours_onednn() -> bool:
    """Return whether oneDNN is faster here than torch's MKL, which leaves AMD's AVX-512 unused."""
    cpu = torch.cpu.get_capabilities()
    return bool(
        "AMD" in cpu.get("cpu_name", "")
        and cpu.get("avx512_f")
        and hasattr(torch.ops.mkldnn, "_linear_pointwise")
    )


def use_onednn(model: nn.Module) -> None:
    """Change how the model's linear layers compute, and nothing about what they compute."""
    for module in model.modules():
        # GPT-2's Conv1D is a linear layer whose weight is stored the other way round.
        transposed = type(module).__module__.endswith("pytorch_utils") and hasattr(module, "nf")
        layer: Any = module
        if (transposed or type(module) is nn.Linear) and min(layer.weight.shape) >= SMALLEST_SIDE:
            layer.forward = partial(_forward, layer, transposed)


def _forward(layer: Any, transposed: bool, inputs: Tensor) -> Tensor:
    weight = layer.weight.T if transposed else layer.weight
    if not inputs.numel():  # An expert may get no token.
        return nn.functional.linear(inputs, weight, layer.bias)
    rows = inputs.reshape(-1, inputs.shape[-1])
    outputs: Tensor = _Linear.apply(rows, weight, layer.bias)  # type: ignore[no-untyped-call]
    return outputs.view(*inputs.shape[:-1], -1)


def _product(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    outputs: Tensor = torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")
    return outputs


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        context.save_for_backward(inputs if weight.requires_grad else None, weight)
        return _product(inputs, weight, bias)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        inputs, weight = context.saved_tensors
        of_inputs, of_weight, of_bias = context.needs_input_grad
        return (
            _product(gradient, weight.T) if of_inputs else None,
            _product(gradient.T, inputs.T) if of_weight else None,
            gradient.sum(0) if of_bias else None,
        )
