"""The trained weights before the first step."""

import hashlib
import math
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from cloud_agents.engine import adapters
from cloud_agents.engine.adapters import plain_name
from cloud_agents.engine.base_reader import BaseReader
from cloud_agents.engine.kernels import ADAPTER
from cloud_agents.engine.loading import trained_network
from cloud_agents.engine.network import HEADS, Network, base_reader
from cloud_agents.errors import ConfigError
from cloud_agents.jobs import Layout, Recipe
from cloud_agents.tensor_ops import Flat

TOKEN_ROWS = f".trainable_tokens_delta.{ADAPTER}"


def initial_weights(
    recipe: Recipe, layout: Layout, base: Path | None, adapter: Path | None
) -> Flat:
    """Return them. A new adapter comes from the seed and each tensor's name, without its base."""
    weights = Flat(layout)
    if recipe.lora is None:
        weights.fill(Network.build(recipe, base).trained())
    elif base and (adapter or not all(".lora_" in name or HEADS in name for name in layout)):
        network = trained_network(recipe, weights.named, base)
        _copy_from_the_base(network, base_reader(recipe, base))
        if adapter:
            _load_adapter(network, adapter)
    for name, tensor in weights.named.items():
        if name.startswith(HEADS):
            tensor.zero_()
        elif not adapter and (".lora_A." in name or ".lora_embedding_B." in name):
            _draw(tensor, f"{recipe.seed}:{name}")
    return weights


@torch.no_grad()
def _copy_from_the_base(network: Network, reader: BaseReader) -> None:
    """Fill the modules that are trained whole beside the adapter, and the rows of its tokens."""
    for name, parameter in network.trained().items():
        if name.endswith(TOKEN_ROWS):
            layer = network.model.get_submodule(path := name.removesuffix(TOKEN_ROWS))
            table = reader.find(f"{path}.weight").read()
            parameter.copy_(table[layer.token_indices[ADAPTER]])
        elif ".modules_to_save." in name:
            reader.fill(name, parameter)


@torch.no_grad()
def _load_adapter(network: Network, folder: Path) -> None:
    try:
        stored = load_file(folder / adapters.WEIGHTS)
    except SafetensorError as error:
        raise ConfigError(f"model_id: cannot read {folder / adapters.WEIGHTS}: {error}") from None
    saved = {plain_name(name): tensor for name, tensor in stored.items()}
    for name, parameter in network.trained().items():
        # Two adapters on one module's fused experts differ only in PEFT's wrappers.
        key = name.replace(f".{ADAPTER}", "")
        found = stored.get(key, saved.get(plain_name(name).replace(f".{ADAPTER}", "")))
        if found is not None and found.shape == parameter.shape:
            parameter.copy_(found)
        elif not name.startswith(HEADS):
            raise ConfigError(
                f"model_id: the adapter in {folder} lacks {name}, or does not fit its base"
            )


def _draw(tensor: Tensor, key: str) -> None:
    seed = int.from_bytes(hashlib.sha256(key.encode()).digest()[:4])
    bound = 1 / math.sqrt(tensor.shape[-1])
    tensor.uniform_(-bound, bound, generator=torch.Generator().manual_seed(seed))
