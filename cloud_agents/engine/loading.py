"""Building a model without its weights."""

import threading
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from cloud_agents.engine.network import GENERATOR, Network
from cloud_agents.jobs import Recipe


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
