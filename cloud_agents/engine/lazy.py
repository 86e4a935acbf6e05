"""Tensors that take memory only once they are read."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import safe_open
from torch import Tensor

from cloud_agents.engine import files

Convert = Callable[[dict[str, Tensor]], dict[str, Tensor]]


class LazyTensor(NamedTuple):
    """A lazy tensor is known by its shape and type."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    read: Callable[[], Tensor]

    @classmethod
    def from_tensor(cls, tensor: Tensor) -> "LazyTensor":
        return cls(tuple(tensor.shape), tensor.dtype, tensor.detach)

    def then(self, change: Callable[[Tensor], Tensor], shape: Sequence[int] = ()) -> "LazyTensor":
        """Return a tensor that is changed as it is read. `shape` is needed if that changes too."""
        return LazyTensor(tuple(shape or self.shape), self.dtype, lambda: change(self.read()))


class Conversions:
    """These make several lazy tensors out of several. Only the newest result stays in memory."""

    def __init__(self) -> None:
        self._newest: dict[Convert, dict[str, Tensor]] = {}

    def apply(self, convert: Convert, inputs: Mapping[str, LazyTensor]) -> dict[str, LazyTensor]:
        def read(name: str) -> Tensor:
            if convert not in self._newest:
                self._newest.clear()
                self._newest[convert] = convert({key: each.read() for key, each in inputs.items()})
            return self._newest[convert][name]

        with torch.device("meta"):
            outline = convert({k: torch.empty(t.shape, dtype=t.dtype) for k, t in inputs.items()})
        return {
            n: LazyTensor(tuple(t.shape), t.dtype, partial(read, n)) for n, t in outline.items()
        }


def tensors_in(folder: Path) -> dict[str, LazyTensor]:
    """Return the tensors in a model's files. Mapping one would take up to 2 MB of memory."""
    from transformers.modeling_utils import str_to_torch_dtype

    found = {}
    for path in files.weight_files(folder):
        with safe_open(path, "pt", backend="pread") as file:
            for name in file.keys():  # noqa: SIM118
                stored = file.get_slice(name)
                dtype = str_to_torch_dtype[stored.get_dtype()]
                found[name] = LazyTensor(
                    tuple(stored.get_shape()), dtype, partial(_read, path, name)
                )
    return found


def _read(path: Path, name: str) -> Tensor:
    with safe_open(path, "pt", backend="pread") as file:
        tensor: Tensor = file.get_tensor(name)
    return tensor
