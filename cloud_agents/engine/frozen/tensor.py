"""Weights that get their values only for the operation that needs them.

Autograd saves such a tensor, and not its values, so a backward pass asks for them again. That is
what the hooks of accelerate lack: with them, each layer stays on the device until its gradient.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from cloud_agents.engine import nf4

aten = torch.ops.aten
# These only change the strides, so they need no values.
REORDERINGS = (aten.t.default, aten.transpose.int, aten.permute.default, aten.detach.default)
ROWS_A_MAPPING = 8

# A weight has its `values`, and in NF4 the rest of its code.
Parts = nf4.Code


@dataclass(frozen=True)
class WeightSource:
    """`parts` gives a weight on the device, and `on_host` a table to look rows up in."""

    shape: tuple[int, ...]
    in_nf4: bool
    parts: Callable[[], Parts]
    on_host: Callable[[], Tensor] | None = None


class FrozenTensor(Tensor):
    """To a model this is a plain parameter. Each operation runs on its real values."""

    source: WeightSource
    outline: Tensor
    _is_param = True
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, source: WeightSource, outline: Tensor, device: torch.device) -> "FrozenTensor":
        """`outline` is on the meta device, and has the shape, strides and type."""
        tensor = Tensor._make_wrapper_subclass(
            cls, outline.shape, outline.stride(), dtype=outline.dtype, device=device
        )
        tensor.source, tensor.outline = source, outline
        return tensor

    @classmethod
    def __torch_dispatch__(cls, op: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        first, last = args[0], args[-1]
        if isinstance(first, cls):
            if op in REORDERINGS:
                return cls(first.source, op(first.outline, *args[1:]), first.device)
            if op is aten.embedding.default and first.source.on_host:
                return _looked_up(first.source.on_host, args[1])
            if op is aten.set_.source_Tensor and last is first:  # PEFT's adapters on experts do it.
                return first
            if op._schema.is_mutable:  # Gemma 3n clamps weights that are within its bounds.
                values = first.materialised()
                if not torch.equal(op(values.clone(), *_real(args[1:]), **kwargs or {}), values):
                    raise RuntimeError(f"the model changes its own frozen weights, with {op}")
                return first
        if _is_linear_in_nf4(op, args) and not kwargs:
            *bias, inputs = map(_real, args[:-1])
            return nf4.linear(inputs, last.source.parts(), last.source.shape, *bias)
        return op(*_real(args), **{name: _real(each) for name, each in (kwargs or {}).items()})

    def materialised(self) -> Tensor:
        source = self.source
        parts = source.parts()
        whole = (
            nf4.dequantise(parts, source.shape, self.dtype) if source.in_nf4 else parts["values"]
        )
        return whole.as_strided(self.shape, self.stride())


def _looked_up(table: Callable[[], Tensor], tokens: Tensor) -> Tensor:
    """Each row may bring 2 MB of the file into the process, so it is mapped anew for a few."""
    rows = [table()[few] for few in tokens.cpu().flatten().split(ROWS_A_MAPPING)]
    return torch.cat(rows).view(*tokens.shape, rows[0].shape[1]).to(tokens.device)


def _is_linear_in_nf4(op: Any, args: Any) -> bool:
    is_product = op is aten.mm.default or (op is aten.addmm.default and args[0].ndim == 1)
    weight = args[-1]
    is_nf4 = is_product and isinstance(weight, FrozenTensor) and weight.source.in_nf4
    return is_nf4 and not weight.is_contiguous()


def _real(value: Any) -> Any:
    if isinstance(value, (list, tuple)):
        return [_real(each) for each in value]
    return value.materialised() if isinstance(value, FrozenTensor) else value
