"""Building a model without its weights, and reading a base model's files one tensor at a time."""

import logging
import re
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import safe_open
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from cloud_agents.engine import files, nf4
from cloud_agents.engine.network import GENERATOR, Network, grown, stored_tensors
from cloud_agents.jobs import Recipe

log = logging.getLogger(__name__)


class Lazy(NamedTuple):
    """A lazy tensor is known by its shape and type, and takes memory only once it is read."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    read: Callable[[], Tensor]

    @classmethod
    def from_tensor(cls, tensor: Tensor) -> "Lazy":
        return cls(tuple(tensor.shape), tensor.dtype, tensor.detach)

    def then(self, change: Callable[[Tensor], Tensor], shape: Sequence[int] = ()) -> "Lazy":
        """Return a tensor that is changed as it is read. `shape` is needed if that changes too."""
        return Lazy(tuple(shape or self.shape), self.dtype, lambda: change(self.read()))


def weightless(recipe: Recipe, base: Path | None, dtype: torch.dtype) -> Network:
    """Build a network with parameters on the meta device. Buffers are real: few are in a file."""
    builder = threading.get_ident()

    def to_meta(module: nn.Module, name: str, parameter: nn.Parameter) -> Any:
        # Left as it is, a tied weight stays tied. The hook is one for the whole process.
        if parameter.is_meta or threading.get_ident() != builder:
            return None
        return nn.Parameter(parameter.to("meta"), parameter.requires_grad)

    with GENERATOR, register_module_parameter_registration_hook(to_meta):
        return Network.build(recipe, base, pretrained=False, dtype=dtype)


def trained_network(recipe: Recipe, weights: Mapping[str, Tensor], base: Path | None) -> Network:
    """Return a network whose trained tensors are these very ones. Its frozen ones are empty."""
    network = weightless(recipe.replace(gradient_checkpointing=False), base, torch.float32)
    for name, parameter in network.trained().items():
        torch.utils.swap_tensors(parameter, nn.Parameter(weights[name]))
    for parameter in network.model.parameters():
        if parameter.is_meta:
            zeros = torch.zeros((), dtype=parameter.dtype).expand(parameter.shape)
            torch.utils.swap_tensors(parameter, nn.Parameter(zeros, requires_grad=False))
    return network


def plain_name(name: str) -> str:
    """Return the name that a tensor has without PEFT's wrappers."""
    return re.sub(
        r"^base_model\.model\.|\.(base_layer|original_module|token_adapter|modules_to_save\.default)\b",
        "",
        name,
    )


def tensors_in(folder: Path) -> dict[str, Lazy]:
    """Return the tensors in a model's files."""
    found = {}
    for path in files.weight_files(folder):
        with safe_open(path, "pt") as file:
            for name in file.keys():  # noqa: SIM118
                mapped = file.get_tensor(name)
                found[name] = Lazy(tuple(mapped.shape), mapped.dtype, partial(_read, path, name))
    return found


def _read(path: Path, name: str) -> Tensor:
    with safe_open(path, "pt", backend="pread") as file:
        tensor: Tensor = file.get_tensor(name)
    return tensor


class BaseReader:
    """A reader finds a network's tensors in a base model's files, whose names may be older.

    Those that are saved in NF4 are read in fp32, and their names are in `in_nf4`.
    """

    def __init__(self, recipe: Recipe, base: Path, network: Network) -> None:
        self._recipe, self._base = recipe, base
        self._model = network.model.get_base_model() if recipe.lora else network.model
        self._tied: dict[str, str] = self._model.all_tied_weights_keys or {}
        self.tensors = found = tensors_in(base)
        self.in_nf4 = {key.removesuffix(nf4.STATE) for key in found if key.endswith(nf4.STATE)}
        for name in self.in_nf4:
            shape = nf4.stored_shape(found[name + nf4.STATE].read())
            state = {key: found.pop(key).read for key in list(found) if key.startswith(f"{name}.")}
            values = found[name].then(partial(nf4.dequantised, state=state), shape)
            found[name] = values._replace(dtype=torch.float32)
        if recipe.base_vocabulary:
            self._grow_tables(recipe.base_vocabulary, recipe.vocabulary)

    def _grow_tables(self, old: int, rows: int) -> None:
        """Give the files' tables of tokens the rows of the added ones."""
        for name, table in self.tensors.items():
            is_table = re.search("emb|wte|head|output", name.rpartition(".")[0].rpartition(".")[2])
            if is_table and table.shape[:1] == (old,):
                self.tensors[name] = table.then(partial(grown, rows=rows), (rows, *table.shape[1:]))

    def keys_of(self, name: str, shape: Sequence[int]) -> list[str]:
        """Return the files' name for a tensor, or the names of the parts that it is joined from."""
        plain, prefix = plain_name(name), f"{self._model.base_model_prefix}."
        for full in (plain, self._tied.get(plain, plain)):
            for key in (full, full.removeprefix(prefix)):
                if key in self.tensors:
                    return [key]
        with suppress(ValueError, RuntimeError):  # It is itself a part of one in the files.
            parts = in_saved_form(self._model, {plain: torch.empty(shape, device="meta")})
            if all(
                key in self.tensors and self.tensors[key].shape == part.shape
                for key, part in parts.items()
            ):
                return list(parts)
        return []

    def read(self, name: str, shape: Sequence[int]) -> Tensor:
        if len(self.keys_of(name, shape)) != 1:
            self.load_whole()
        return self.tensors[self.keys_of(name, shape)[0]].read()

    def fill(self, name: str, whole: Tensor, part: Tensor, first_row: int = 0) -> None:
        """Read some rows of a tensor that has the shape of `whole`."""
        values = self.read(name, whole.shape)
        part.detach().copy_(values[first_row : first_row + len(part)] if part.ndim else values)

    def load_whole(self) -> None:
        """Have transformers load the model, for the tensors that it joins or splits."""
        log.info("This model's files need converting, so all of it is loaded once.")
        plain = self._recipe.replace(lora=None, quantization="none", gradient_checkpointing=False)
        model = Network.build(plain, self._base, dtype="auto").model
        self.tensors = {
            name: Lazy.from_tensor(tensor) for name, tensor in stored_tensors(model).items()
        }


def in_saved_form(model: Any, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Rename and split tensors as `save_pretrained` would, to the form that all tools read."""
    from transformers.core_model_loading import revert_weight_conversion

    return dict(revert_weight_conversion(model, tensors))
