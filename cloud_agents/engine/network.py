"""The torch modules that a recipe describes, and the weights that they start from."""

import hashlib
import math
import threading
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Self

import torch
from torch import Tensor, nn

from cloud_agents.engine import files
from cloud_agents.errors import ConfigError
from cloud_agents.jobs import Layout, Recipe
from cloud_agents.tensor_ops import Flat

HEADS = "mtp_heads"
# Through these, a config could have transformers fetch and run code, or read another file.
UNSAFE_KEYS = ("_implementation", "_implementation_internal", "auto_map", "transformers_weights")

# torch has one random generator for a whole process, which may hold several agents.
GENERATOR = threading.RLock()


@dataclass
class Network:
    """A network is a causal language model, with an extra head for each further token ahead."""

    model: Any
    heads: nn.ModuleList

    @classmethod
    def build(
        cls,
        recipe: Recipe,
        folder: Path | None,
        *,
        pretrained: bool = True,
        dtype: torch.dtype | Literal["auto"] = torch.float32,
    ) -> Self:
        with GENERATOR:
            torch.manual_seed(recipe.seed)
            model = _language_model(recipe, folder, pretrained, dtype)
            width = model.get_output_embeddings().weight.shape[-1]
            heads = nn.ModuleList(nn.Linear(width, width) for _ in range(recipe.mtp_heads))
            if recipe.gradient_checkpointing:
                model.activation_checkpointing_enable({"use_reentrant": False})
            return cls(_with_lora(model, recipe.lora) if recipe.lora else model, heads)

    def trained(self) -> dict[str, nn.Parameter]:
        """Return the trained tensors by name. Tied ones appear once."""
        named = [*self.model.named_parameters(), *self.heads.named_parameters(HEADS)]
        return {name: parameter for name, parameter in named if parameter.requires_grad}

    def hidden_matrices(self) -> set[str]:
        """Return the names of the trained matrices, other than embeddings and the output layer."""
        tables = [module for module in self.model.modules() if isinstance(module, nn.Embedding)]
        ends = {id(module.weight) for module in (*tables, self.model.get_output_embeddings())}
        return {name for name, p in self.trained().items() if p.ndim == 2 and id(p) not in ends}

    def frozen_weights(self) -> int:
        """Count the stored values that training leaves alone, buffers included."""
        stored = self.model.state_dict(keep_vars=True).values()
        return sum(t.numel() for t in {id(t): t for t in stored if not t.requires_grad}.values())


def initial_weights(recipe: Recipe, layout: Layout, folder: Path | None) -> Flat:
    """Return the trained weights before the first step.

    An adapter is filled from the seed and each tensor's name, with no base model in memory.
    """
    weights = Flat(layout)
    if recipe.lora is None:
        weights.fill(Network.build(recipe, folder).trained())
    for name, tensor in weights.named.items():
        if name.startswith(HEADS):
            tensor.zero_()
        elif ".lora_A." in name or ".lora_embedding_B." in name:
            _draw(tensor, f"{recipe.seed}:{name}")
    return weights


def _draw(tensor: Tensor, key: str) -> None:
    seed = int.from_bytes(hashlib.sha256(key.encode()).digest()[:4])
    bound = 1 / math.sqrt(tensor.shape[-1])
    tensor.uniform_(-bound, bound, generator=torch.Generator().manual_seed(seed))


def _language_model(
    recipe: Recipe, folder: Path | None, pretrained: bool, dtype: torch.dtype | str
) -> Any:
    # These imports take seconds, which a caller with a module of its own need not spend.
    from transformers import CONFIG_MAPPING, AutoConfig, AutoModelForCausalLM

    if recipe.remote_code and folder:
        config = AutoConfig.from_pretrained(folder, trust_remote_code=True)
    else:
        architecture = _safe(recipe.architecture)
        config = CONFIG_MAPPING[architecture["model_type"]].from_dict(architecture)
    options = {"dtype": dtype, "trust_remote_code": recipe.remote_code}
    if folder is None or not pretrained:
        return AutoModelForCausalLM.from_config(config, **options)
    files.check_index(folder)
    try:
        return AutoModelForCausalLM.from_pretrained(
            folder, config=config, use_safetensors=True, **options
        )
    except MemoryError:
        raise
    except Exception as error:  # safetensors and transformers share no kind of error.
        raise ConfigError(f"cannot load the model in {folder}: {error}") from None


def _safe(value: Any) -> Any:
    if isinstance(value, list):
        return [_safe(each) for each in value]
    if not isinstance(value, dict):
        return value
    if value.keys() == {"__float__"}:  # How transformers spells an infinity in JSON.
        return float(value["__float__"])
    return {key: _safe(each) for key, each in value.items() if not key.endswith(UNSAFE_KEYS)}


def _with_lora(model: Any, lora: dict[str, Any]) -> Any:
    from peft import LoraConfig, get_peft_model
    from transformers.pytorch_utils import Conv1D

    ends = [model.get_input_embeddings(), model.get_output_embeddings()]
    tied = ends[0].weight is ends[1].weight
    config = LoraConfig(
        task_type="CAUSAL_LM",
        r=lora["r"],
        lora_alpha=lora["alpha"],
        lora_dropout=lora["dropout"],
        target_modules=lora["target_modules"],
        fan_in_fan_out=any(isinstance(module, Conv1D) for module in model.modules()),
    )
    adapted = get_peft_model(model, config)
    if tied and ends != [model.get_input_embeddings(), model.get_output_embeddings()]:
        raise ValueError(
            "its embeddings are tied, and merging an adapter into one would change the other. "
            "Take them out of target_modules."
        )
    return adapted
