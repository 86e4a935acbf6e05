"""Arithmetic on named tensors. None of it depends on the number of threads."""

import hashlib
import math
from collections.abc import Iterable, Mapping
from typing import Any, Protocol

import torch
from torch import Tensor

from cloud_agents.jobs import Layout
from cloud_agents.work.request import Gradient

Named = Mapping[str, Tensor]


class TensorOps:
    @staticmethod
    def average_gradients(
        grads: Iterable[Gradient], count: int | None = None, out: Mapping[Any, Tensor] | None = None
    ) -> dict[Any, Tensor]:
        """Add the gradients in the order given, and divide by `count` (default: their number).

        Only the sum is held, so `grads` may reuse one buffer. A missing name counts as zero.
        """
        total: dict[Any, Tensor] = {}
        terms = 0
        for gradient in grads:
            TensorOps.accumulate(total, gradient, out)
            terms += 1
        if not terms:
            raise ValueError("there are no gradients to average")
        return {name: tensor.div_(count or terms) for name, tensor in total.items()}

    @staticmethod
    def accumulate(
        total: dict[Any, Tensor], gradient: Gradient, out: Mapping[Any, Tensor] | None = None
    ) -> None:
        """Add a gradient to a sum. A new name gets its memory from `out`, if that is given."""
        for name, tensor in gradient.items():
            if name not in total:
                total[name] = out[name] if out else torch.empty_like(tensor, dtype=torch.float32)
                copy(tensor.detach().float(), total[name])
            elif total[name].shape == tensor.shape:
                total[name].add_(tensor.detach().to(total[name].device))
            else:
                raise ValueError(f"the gradients of {name} differ in shape")

    @staticmethod
    def gradient_clipping(
        grads: Named, max_norm: float, *, norm: float | None = None, in_place: bool = False
    ) -> dict[str, Tensor]:
        """Scale the gradients down to a joint norm of `max_norm`. Zero means no limit.

        A caller that knows their `norm` may give it.
        """
        scale = max_norm / ((norm or TensorOps.norm(grads)) + 1e-6) if max_norm else 1.0
        if scale >= 1:
            return dict(grads)
        return {name: g.mul_(scale) if in_place else g * scale for name, g in grads.items()}

    @staticmethod
    def norm(tensors: Named) -> float:
        return float(torch.nn.utils.get_total_norm(list(tensors.values())))

    @staticmethod
    def sha256(tensors: Named) -> str:
        """Return a hash of names, shapes and bits, whatever the mapping's order."""
        digest = hashlib.sha256()
        for name in sorted(tensors):
            tensor = tensors[name].detach().cpu()
            digest.update(f"{name}:{tuple(tensor.shape)}:".encode())
            digest.update(bytes_of(tensor))
        return digest.hexdigest()


class Vector(Protocol):
    """The trained tensors end to end, wherever they are held."""

    @property
    def layout(self) -> Layout: ...

    @property
    def device(self) -> torch.device: ...

    def __len__(self) -> int: ...

    def read(self, span: slice) -> Tensor: ...

    def write(self, span: slice, values: Tensor, *, add: bool = False) -> None: ...


class Flat:
    """Named fp32 tensors in one buffer, so that they can be sent and received without a copy."""

    def __init__(self, layout: Layout, device: torch.device | None = None) -> None:
        sizes = [math.prod(shape) for shape in layout.values()]
        self.layout = layout
        self.values = torch.zeros(sum(sizes), dtype=torch.float32, device=device)
        parts = zip(layout.items(), self.values.split(sizes), strict=True)
        self.named = {name: part.view(shape) for (name, shape), part in parts}

    @property
    def device(self) -> torch.device:
        return self.values.device

    def __len__(self) -> int:
        return len(self.values)

    def read(self, span: slice) -> Tensor:
        return self.values[span]

    def write(self, span: slice, values: Tensor, *, add: bool = False) -> None:
        if add:
            self.values[span].add_(values)
        else:
            copy(values, self.values[span])

    def clone(self) -> "Flat":
        return Flat(self.layout, self.device).fill(self.named)

    def fill(self, tensors: Named) -> "Flat":
        for name, view in self.named.items():
            view.copy_(tensors[name].detach())
        return self


def copy(values: Tensor, into: Tensor) -> None:
    """Copy between any devices. On one thread of a CPU, NumPy is nearly twice as fast."""
    if values.is_cpu and into.is_cpu and torch.get_num_threads() == 1:
        into.numpy()[...] = values.numpy()
    else:
        into.copy_(values)


def bytes_of(tensor: Tensor) -> memoryview:
    return tensor.reshape(-1).contiguous().view(torch.uint8).numpy().data


def layout_of(tensors: Named) -> Layout:
    return {name: tuple(tensor.shape) for name, tensor in tensors.items()}


def is_finite(values: Tensor) -> bool:
    """Say whether all are finite. The extremes show that, and need no second buffer."""
    return all(map(math.isfinite, torch.aminmax(values)))
