"""Faster kernels for the same mathematics."""

from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn

ADAPTER = "default"  # This is PEFT's name for a model's only adapter.
SMALLEST_SIDE = 64  # Below this, calling oneDNN costs more than it saves.


def fuse_activations(model: nn.Module) -> None:
    """Replace GPT-2's GELU, which is spelt out in eight operations, by torch's single one."""
    for module in model.modules():
        if type(module).__name__ == "NewGELUActivation":
            module.forward = partial(nn.functional.gelu, approximate="tanh")


def fuse_adapters(model: nn.Module) -> None:
    """Have each LoRA layer scale and add its output within the product that makes it.

    PEFT writes the whole output three more times.
    """
    for module in model.modules():
        layer: Any = module
        if type(module).__name__ == "Linear" and hasattr(module, "lora_B"):
            layer.forward = partial(_adapted, layer)


def _adapted(layer: Any, inputs: Tensor) -> Tensor:
    outputs: Tensor = layer.base_layer(inputs)
    down, up = layer.lora_A[ADAPTER], layer.lora_B[ADAPTER].weight
    # Under autocast the product casts for itself, and a copy in fp32 would only take memory.
    inputs = inputs if torch.is_autocast_enabled(inputs.device.type) else inputs.to(up.dtype)
    narrow = down(layer.lora_dropout[ADAPTER](inputs)).flatten(0, -2)
    both = torch.addmm(outputs.flatten(0, -2), narrow, up.T, alpha=layer.scaling[ADAPTER])
    return both.view(outputs.shape).to(outputs.dtype)


@cache
def favours_onednn() -> bool:
    """Return whether oneDNN is faster here than torch's MKL, which leaves AMD's AVX-512 unused."""
    cpu = torch.cpu.get_capabilities()
    return bool(
        "AMD" in cpu.get("cpu_name", "")
        and cpu.get("avx512_f")
        and hasattr(torch.ops.mkldnn, "_linear_pointwise")
    )


def suits_onednn(values: Tensor) -> bool:
    in_fp32 = values.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    return values.is_cpu and in_fp32 and favours_onednn()


def use_onednn(model: nn.Module) -> None:
    """Change how the model's linear layers compute, and nothing about what they compute."""
    for module in model.modules():
        # GPT-2's Conv1D is a linear layer whose weight is stored the other way round.
        transposed = type(module).__module__.endswith("pytorch_utils") and hasattr(module, "nf")
        layer: Any = module
        if (transposed or type(module) is nn.Linear) and min(layer.weight.shape) >= SMALLEST_SIDE:
            layer.forward = partial(_forward, layer, transposed)


def short_attention(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor, scale: float
) -> Tensor:
    """Attend within one short line by plain products. torch's fused kernel runs on MKL.

    The query heads that share a key head make one product.
    """
    (_, heads, length, _), groups = query.shape, key.shape[1]
    masks, outputs = mask[0, 0].repeat(heads // groups, 1), []
    for queries, keys, values in zip(
        query.reshape(groups, len(masks), -1), key[0], value[0], strict=True
    ):
        scores = torch.add(masks, _linear(queries, keys, None), alpha=scale)
        outputs.append(
            _linear(scores.softmax(-1), values.T, None).view(-1, length, values.shape[1])
        )
    return torch.cat([output.transpose(0, 1) for output in outputs], dim=1)[None]


def _linear(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    outputs: Tensor = _Linear.apply(inputs, weight, bias)  # type: ignore[no-untyped-call]
    return outputs


def _forward(layer: Any, transposed: bool, inputs: Tensor) -> Tensor:
    weight = layer.weight.T if transposed else layer.weight
    if not inputs.numel():  # An expert may get no token.
        return nn.functional.linear(inputs, weight, layer.bias)
    rows = inputs.reshape(-1, inputs.shape[-1])
    return _linear(rows, weight, layer.bias).view(*inputs.shape[:-1], -1)


def product(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    # With gaps in a weight, as in one head's keys, oneDNN takes a kernel 1,000 times as slow.
    weight = weight if weight.T.is_contiguous() else weight.contiguous()
    outputs: Tensor = torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")
    return outputs


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        context.save_for_backward(inputs if weight.requires_grad else None, weight)
        return product(inputs, weight, bias)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        inputs, weight = context.saved_tensors
        of_inputs, of_weight, of_bias = context.needs_input_grad
        return (
            product(gradient, weight.T) if of_inputs else None,
            product(gradient.T, inputs.T) if of_weight else None,
            gradient.sum(0) if of_bias else None,
        )
