"""Building a model without its weights, and reading only the frozen ones that a rank needs."""

import logging
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from cloud_agents.engine import devices, files
from cloud_agents.engine.network import Network
from cloud_agents.jobs import Recipe

log = logging.getLogger(__name__)


def weightless(recipe: Recipe, base: Path | None, device: torch.device) -> Network:
    """Build a network with parameters on the meta device. Buffers are real: few are in a file."""

    def to_meta(module: nn.Module, name: str, parameter: nn.Parameter) -> Any:
        if parameter.is_meta:  # Left as it is, a tied weight stays tied.
            return None
        return nn.Parameter(parameter.to("meta"), parameter.requires_grad)

    with register_module_parameter_registration_hook(to_meta):
        dtype = devices.stored_dtype(recipe, device)
        return Network.build(recipe, base, pretrained=False, dtype=dtype)


def frozen_tensors(network: Network) -> dict[str, Tensor]:
    """Return the parameters and stored buffers that training leaves alone, tied ones once."""
    stored = network.model.state_dict(keep_vars=True)
    first_names = {id(tensor): name for name, tensor in reversed(stored.items())}
    return {name: stored[name] for name in first_names.values() if not stored[name].requires_grad}


def move_buffers(model: nn.Module, device: torch.device) -> None:
    for module in model.modules():
        for name, buffer in module.named_buffers(recurse=False):
            setattr(module, name, buffer.to(device))


class BaseReader:
    """A reader copies single tensors, or some of their rows, out of a base model's files."""

    def __init__(self, recipe: Recipe, base: Path, network: Network) -> None:
        self._recipe, self._base = recipe, base
        self._prefix = f"{network.model.base_model_prefix}."
        self._places: dict[str, Path] = {}
        for path in files.model_files(base, with_code=False):
            if path.suffix == ".safetensors":
                with safe_open(path, "pt") as file:
                    self._places |= dict.fromkeys(file.keys(), path)

    def fill(self, name: str, part: Tensor, first_row: int = 0) -> None:
        """Read a tensor's rows. Its file is opened anew, so that what was read leaves memory."""
        plain = name.removeprefix("base_model.model.").replace(".base_layer", "")
        key = next(
            (k for k in (plain, plain.removeprefix(self._prefix)) if k in self._places), None
        )
        rows = slice(first_row, first_row + len(part)) if part.ndim else ...
        if key is None:
            part.detach().copy_(self._converted[plain][rows])
            return
        with safe_open(self._places[key], "pt") as file:
            part.detach().copy_(file.get_tensor(key)[rows])

    @cached_property
    def _converted(self) -> Mapping[str, Tensor]:
        """Load the whole model, for the tensors that transformers renames or joins."""
        log.info("This model's files need converting, so each rank loads all of it once.")
        plain = self._recipe.but(lora=None, gradient_checkpointing=False)
        return dict(Network.build(plain, self._base, dtype="auto").model.state_dict())
