"""Building a model without its weights, or with them on a device."""

import threading
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from cloud_agents.engine import devices
from cloud_agents.engine.frozen.base import FrozenBase
from cloud_agents.engine.network import GENERATOR, Network, base_reader
from cloud_agents.jobs import Recipe


class Placement(NamedTuple):
    """A placement saves memory, and changes no bit.

    `kept` of the base's layers stay on the device, or with None all. The largest micro-batch in
    training has `tokens`, which decide what streaming costs.
    """

    is_checkpointed: bool = False
    kept: int | None = None
    tokens: int = 0


RESIDENT = Placement()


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


def loaded(
    recipe: Recipe, folder: Path | None, device: torch.device, kept: int | None = None
) -> tuple[Network, FrozenBase | None]:
    """Return a network on the device, whose trained tensors have no memory yet.

    Under an adapter the base is never whole in the host's memory, and only `kept` layers stay.
    """
    dtype = devices.stored_dtype(recipe, device)
    if not (recipe.lora and folder):
        network = Network.build(recipe, folder, dtype=dtype)
        for parameter in network.trained().values():
            parameter.data = torch.zeros((), device=device).expand(parameter.shape)
        network.model.to(device)
        return network, None
    network = weightless(recipe, folder, dtype)
    network.heads.to_empty(device=device)
    if hasattr(network.model.config, "rescale_every"):  # RWKV would write to its frozen weights.
        network.model.config.rescale_every = 0
    base = FrozenBase(network.model, recipe, base_reader(recipe, folder), device)
    base.keep(kept)
    return network, base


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
