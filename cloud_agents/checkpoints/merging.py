"""A trained model's tensors, each made only when it is read, so that no base is ever held whole."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from peft.tuners.lora import LoraLayer
from peft.tuners.trainable_tokens import TrainableTokensLayer
from peft.utils import ModulesToSaveWrapper
from torch import Tensor

from cloud_agents.checkpoints.checkpoint import PagedTensors
from cloud_agents.engine.adapters import plain_name
from cloud_agents.engine.base_reader import BaseReader, in_saved_form
from cloud_agents.engine.kernels import ADAPTER
from cloud_agents.engine.lazy import LazyTensor
from cloud_agents.engine.network import Network, base_reader, stored_tensors
from cloud_agents.jobs import Recipe


class MergedModel:
    """This is the base, with what training has changed, and any adapter merged in.

    With `paged`, the trained weights are mapped from a file, and leave memory once they are read.
    """

    def __init__(self, network: Network, recipe: Recipe, base: Path | None, *, paged: bool) -> None:
        model = network.model
        self._model, self._paged = model, paged
        self._reader = reader = base_reader(recipe, base) if base else None
        if reader and recipe.lora:
            self._changed = _merged(model, reader, recipe)
            return
        own = {
            n: t.detach() for n, t in stored_tensors(model).items() if t.requires_grad or not base
        }
        self._changed = _lazy(own, paged=paged)

    def files(self) -> dict[str, LazyTensor]:
        """Return all that the model's files hold, under the base's names and with its towers."""
        if self._reader:
            return self._reader.files_with(self._changed)
        saved = in_saved_form(self._model, {n: t.read() for n, t in self._changed.items()})
        return _lazy(saved, paged=self._paged)

    def text(self) -> dict[str, LazyTensor]:
        """Return the decoder's tensors under `model.`, and the output layer's unless it is tied."""
        model = self._reader.model if self._reader else self._model
        parts = {"model": model.get_decoder(), "lm_head": model.get_output_embeddings()}
        names = {id(tensor): name for name, tensor in stored_tensors(model).items()}
        own = {
            short: names[id(tensor)]
            for short, tensor in stored_tensors(torch.nn.ModuleDict(parts)).items()
        }
        return {short: self._tensor(name) for short, name in own.items()}

    def _tensor(self, name: str) -> LazyTensor:
        if name in self._changed or not self._reader:
            return self._changed[name]
        return self._reader.find(name)


def _lazy(tensors: dict[str, Tensor], *, paged: bool) -> dict[str, LazyTensor]:
    read = (PagedTensors(tensors) if paged else tensors).__getitem__
    return {
        name: LazyTensor(tuple(t.shape), t.dtype, partial(read, name))
        for name, t in tensors.items()
    }


def _merged(model: Any, reader: BaseReader, recipe: Recipe) -> dict[str, LazyTensor]:
    """Change the base's tensors one by one. A quantised layer starts from its values in NF4."""
    changed = {name: reader.as_trained_on(name) for name in reader.names_in_nf4(recipe)}

    def change(name: str, how: Any) -> None:
        before = changed.get(name := plain_name(name)) or reader.find(name)
        changed[name] = before.then(Tensor.float).then(how)

    for path, layer in model.named_modules():
        if isinstance(layer, LoraLayer):
            name = getattr(layer, "parameter_name", "weight")
            change(f"{path}.{name}", partial(_with_delta, layer))
        elif isinstance(layer, TrainableTokensLayer) and not layer.tied_adapter:
            change(f"{path}.weight", partial(_with_tokens, layer))
    return changed | {plain_name(n): LazyTensor.from_tensor(t) for n, t in _replacements(model)}


def _replacements(model: Any) -> Iterator[tuple[str, Tensor]]:
    """Yield the tensors that were trained whole beside the adapter."""
    for path, wrapper in model.named_modules():
        if isinstance(wrapper, ModulesToSaveWrapper):
            yield from wrapper.modules_to_save[ADAPTER].named_parameters(path)


@torch.no_grad()
def _with_delta(layer: Any, weight: Tensor) -> Tensor:
    merged: Tensor = weight + layer.get_delta_weight(ADAPTER)
    return merged


def _with_tokens(layer: Any, table: Tensor) -> Tensor:
    rows = layer.trainable_tokens_delta[ADAPTER].detach()
    return table.index_copy(0, torch.tensor(layer.token_indices[ADAPTER]), rows)
