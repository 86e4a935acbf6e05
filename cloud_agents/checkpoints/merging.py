"""A trained model's tensors, each made only when it is read, so that no base is ever held whole."""

from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, cast

import torch
from peft.tuners.lora import LoraLayer
from peft.tuners.trainable_tokens import TrainableTokensLayer
from peft.utils import ModulesToSaveWrapper
from torch import Tensor, nn

from cloud_agents.engine import nf4
from cloud_agents.engine.kernels import ADAPTER
from cloud_agents.engine.loading import BaseReader, Lazy, in_saved_form, plain_name
from cloud_agents.engine.network import Network, stored_tensors
from cloud_agents.jobs import Recipe

Make = Callable[[], Tensor]


def model_tensors(network: Network, recipe: Recipe, base: Path | None) -> dict[str, Lazy]:
    """Return all that the model's files hold, with any adapter merged in."""
    tensors = {name: each.detach() for name, each in stored_tensors(network.model).items()}
    if base and recipe.base:
        reader = BaseReader(recipe, base, network)
        if recipe.lora:
            return _merged(network.model, reader, in_nf4=recipe.quantization == "nf4")
        for name, frozen in network.frozen().items():
            tensors[name] = torch.empty(frozen.shape, dtype=frozen.dtype)
            reader.fill(name, frozen, tensors[name])
    return {
        name: Lazy.from_tensor(each) for name, each in in_saved_form(network.model, tensors).items()
    }


def _merged(model: Any, reader: BaseReader, *, in_nf4: bool) -> dict[str, Lazy]:
    """Change the base's tensors one by one. A quantised layer starts from its values in NF4."""
    deltas = list(_deltas(model))
    if not all(reader.keys_of(name, weight.shape) for name, weight, _ in deltas):
        reader.load_whole()
    tensors = dict(reader.tensors)

    def change(key: str, how: Callable[[Tensor], Tensor], shape: Sequence[int] = ()) -> None:
        tensors[key] = tensors[key].then(Tensor.float).then(how, shape)

    @lru_cache(maxsize=2)  # The files list an expert's tensors together, and they are made apart.
    def split(name: str, delta: Make) -> dict[str, Tensor]:
        return in_saved_form(model.get_base_model(), {plain_name(name): delta()})

    def add(name: str, delta: Make, part: str | None, weight: Tensor) -> Tensor:
        return weight + (split(name, delta)[part] if part else delta())

    for key, layer in _quantised(model, reader) if in_nf4 else ():
        change(key, partial(_dequantised, layer, key in reader.in_nf4), layer.weight.shape)
    for name, weight, delta in deltas:
        for key in (keys := reader.keys_of(name, weight.shape)):
            change(key, partial(add, name, delta, key if keys[1:] else None))
    for name, layer in model.named_modules():
        is_own = isinstance(layer, TrainableTokensLayer)
        for key in reader.keys_of(f"{name}.weight", layer.weight.shape) if is_own else ():
            change(key, partial(_with_tokens, layer))
    whole = ((reader.keys_of(name, weight.shape), weight) for name, weight in _replacements(model))
    return tensors | {key: Lazy.from_tensor(weight) for keys, weight in whole for key in keys}


def _quantised(model: Any, reader: BaseReader) -> Iterator[tuple[str, Any]]:
    """Yield the layers that were in NF4. A base that is saved so may leave some out."""
    for name, layer in nf4.quantised_layers(model).items():
        for key in reader.keys_of(f"{name}.weight", layer.weight.shape):
            if key in reader.in_nf4 or not reader.in_nf4:
                yield key, layer


def _deltas(model: Any) -> Iterator[tuple[str, Tensor, Make]]:
    """Yield each adapted tensor with its name, and what makes the adapter's change to it."""
    for path, layer in model.named_modules():
        if isinstance(layer, LoraLayer):
            name = getattr(layer, "parameter_name", "weight")
            delta = torch.no_grad()(partial(cast(Any, layer).get_delta_weight, ADAPTER))
            yield f"{path}.{name}", getattr(layer.get_base_layer(), name), delta


def _replacements(model: Any) -> Iterator[tuple[str, Tensor]]:
    """Yield the tensors that were trained whole beside the adapter."""
    for path, wrapper in model.named_modules():
        if isinstance(wrapper, ModulesToSaveWrapper):
            yield from wrapper.modules_to_save[ADAPTER].named_parameters(path)


def _dequantised(layer: nn.Module, is_stored: bool, weight: Tensor) -> Tensor:
    """bitsandbytes holds every layer as a Linear, and GPT-2's Conv1D is the other way round."""
    turn = (lambda values: values) if isinstance(layer, nn.Linear) else torch.t
    return turn(weight if is_stored else nf4.as_trained_on(turn(weight).contiguous()))


def _with_tokens(layer: Any, table: Tensor) -> Tensor:
    rows = layer.trainable_tokens_delta[ADAPTER].detach()
    return table.index_copy(0, torch.tensor(layer.token_indices[ADAPTER]), rows)
