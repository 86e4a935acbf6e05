"""The torch modules that a recipe describes."""

import re
import threading
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from cloud_agents.engine import architecture, devices, files, nf4
from cloud_agents.engine.adapters import with_lora
from cloud_agents.engine.base_reader import BaseReader, grown
from cloud_agents.engine.logits import OutputLayer
from cloud_agents.errors import ConfigError
from cloud_agents.jobs import Recipe
from cloud_agents.system import machine

HEADS = "mtp_heads"
RANDOM_KEYS = re.compile(r"(?!summary_|classifier_).*(drop|jitter)")
BLOCKS_A_TRIM = 4
CPU = torch.device("cpu")

# torch has one random generator for a whole process, which may hold several agents.
GENERATOR = threading.RLock()


@dataclass
class Network:
    """A network is a causal language model, with an extra head for each further token ahead."""

    model: Any
    heads: nn.ModuleList
    is_checkpointed: bool = False

    @classmethod
    def build(
        cls,
        recipe: Recipe,
        folder: Path | None,
        *,
        pretrained: bool = True,
        dtype: torch.dtype = torch.float32,
    ) -> Self:
        with GENERATOR, devices.keeping_random_state(CPU):
            if recipe.lora:
                nf4.import_library()
            torch.default_generator.manual_seed(recipe.seed)
            model = _language_model(recipe, folder, pretrained, dtype)
            for path in recipe.left_out:
                _leave_out(model, path)
            width = model.get_output_embeddings().weight.shape[-1]
            heads = nn.ModuleList(nn.Linear(width, width) for _ in range(recipe.mtp_heads))
            model = with_lora(model, recipe.lora, recipe.left_out) if recipe.lora else model
        network = cls(model, heads)
        if recipe.gradient_checkpointing:
            network.checkpoint_activations()
        return network

    def checkpoint_activations(self) -> None:
        """Have each block keep only its inputs, and run again for its gradient. No bit changes.

        transformers' own switch lacks some families, and works only where dropout does too.
        """
        from transformers import GradientCheckpointingLayer

        marked = [m for m in self.model.modules() if isinstance(m, GradientCheckpointingLayer)]
        for block in () if self.is_checkpointed else marked or architecture.blocks_of(self.model):
            block.forward = partial(_checkpointed, block.forward)
        self.is_checkpointed = True

    def trim_heap_between_blocks(self) -> None:
        """On a CPU, give back the holes between kept inputs. They would double a pass's memory."""

        def trim(_: Any, __: Any, output: Any) -> None:
            hidden = output[0] if isinstance(output, tuple) else output
            if torch.is_tensor(hidden) and hidden.requires_grad:
                machine.release_freed_memory()
                hidden.register_hook(lambda _: machine.release_freed_memory())

        for block in architecture.blocks_of(self.model)[::BLOCKS_A_TRIM]:
            block.register_forward_hook(trim)

    @cached_property
    def output_layer(self) -> OutputLayer:
        return OutputLayer(self.model)

    @cached_property
    def draws_at_random(self) -> bool:
        """Say whether training has dropout or noise, in a module or by a key of the config."""
        keys = (
            key for key, value in self.model.config.get_text_config().to_dict().items() if value
        )
        dropouts = (module.p for module in self.model.modules() if isinstance(module, nn.Dropout))
        return any(dropouts) or any(map(RANDOM_KEYS.match, keys))

    def trained(self) -> dict[str, nn.Parameter]:
        """Return the trained tensors by name. Tied ones appear once."""
        named = [*self.model.named_parameters(), *self.heads.named_parameters(HEADS)]
        return {name: parameter for name, parameter in named if parameter.requires_grad}

    def hidden_matrices(self) -> set[str]:
        """Return the names of the trained matrices, other than embeddings and the output layer."""
        tables = [module for module in self.model.modules() if isinstance(module, nn.Embedding)]
        ends = {id(module.weight) for module in (*tables, self.model.get_output_embeddings())}
        return {name for name, p in self.trained().items() if p.ndim == 2 and id(p) not in ends}

    def frozen(self) -> dict[str, Tensor]:
        """Return the parameters and stored buffers that training leaves alone, tied ones once."""
        return {name: t for name, t in stored_tensors(self.model).items() if not t.requires_grad}


def stored_tensors(model: nn.Module) -> dict[str, Tensor]:
    """Return the parameters and the stored buffers. A tied one has the first of its names."""
    found: dict[int, tuple[str, Tensor]] = {}
    for name, tensor in model.state_dict(keep_vars=True).items():
        found.setdefault(id(tensor), (name, tensor))
    return dict(found.values())


def base_reader(recipe: Recipe, folder: Path) -> BaseReader:
    with GENERATOR:
        return BaseReader(architecture.skeleton(recipe, folder), folder, recipe.base_vocabulary)


def _language_model(
    recipe: Recipe, folder: Path | None, pretrained: bool, dtype: torch.dtype
) -> Any:
    config = architecture.config_of(recipe, folder)
    auto = architecture.auto_class(config)
    options = {"dtype": dtype, "trust_remote_code": recipe.remote_code}
    if folder is None or not pretrained:
        return auto.from_config(config, **options)
    files.check_index(folder)
    if recipe.base_vocabulary:
        architecture.set_vocabulary(config, recipe.base_vocabulary)
    try:
        model = auto.from_pretrained(
            folder, config=config, use_safetensors=True, use_kernels=False, **options
        )
    except MemoryError:
        raise
    except Exception as error:  # safetensors and transformers share no kind of error.
        raise ConfigError(f"cannot load the model in {folder}: {error}") from None
    if recipe.base_vocabulary:
        _grow(model, recipe.vocabulary)
    return model


@torch.no_grad()
def _grow(model: Any, size: int) -> None:
    """Give a model that has the base's vocabulary the rows of the added tokens."""
    before = {name: each.shape for name, each in model.named_parameters()}
    model.resize_token_embeddings(size, mean_resizing=False)
    for name, table in model.named_parameters():
        if table.shape != before[name]:
            table.copy_(grown(table[: before[name][0]], len(table)))


def _leave_out(model: Any, path: str) -> None:
    """Freeze a module. A tower, which is a model of its own, is not even kept in memory."""
    module = model.get_submodule(path).requires_grad_(False)
    if hasattr(module, "from_pretrained"):
        parent, _, name = path.rpartition(".")
        setattr(model.get_submodule(parent), name, None)


def _checkpointed(forward: Any, *args: Any, **kwargs: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    # Among its arguments, `checkpoint` finds the device whose random state it must restore.
    given = (*args, *kwargs.values())
    return checkpoint(lambda *_: forward(*args, **kwargs), *given, use_reentrant=False)
