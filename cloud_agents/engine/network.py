"""The torch modules that a recipe describes."""

import re
import threading
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, Self

import torch
from torch import Tensor, nn

from cloud_agents.engine import devices, files, nf4
from cloud_agents.engine.adapters import with_lora
from cloud_agents.engine.logits import OutputLayer
from cloud_agents.errors import ConfigError
from cloud_agents.jobs import Recipe

HEADS = "mtp_heads"
# Through these, a config could have transformers fetch and run code, or read another file.
UNSAFE_KEYS = ("_implementation", "_implementation_internal", "auto_map", "transformers_weights")
RANDOM_KEYS = re.compile(r"(?!summary_|classifier_).*(drop|jitter)")
CPU = torch.device("cpu")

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
        device: torch.device = CPU,
    ) -> Self:
        """Build the network. Only a quantised base goes to `device` at once."""
        with GENERATOR, devices.keeping_random_state(device):
            if recipe.lora:
                nf4.import_library()
            torch.default_generator.manual_seed(recipe.seed)
            model = _language_model(recipe, folder, pretrained, dtype, device)
            if recipe.base_vocabulary:
                _grow(model, recipe)
            width = model.get_output_embeddings().weight.shape[-1]
            heads = nn.ModuleList(nn.Linear(width, width) for _ in range(recipe.mtp_heads))
            if recipe.gradient_checkpointing:
                _checkpoint_activations(model)
            return cls(with_lora(model, recipe.lora) if recipe.lora else model, heads)

    @cached_property
    def output_layer(self) -> OutputLayer:
        return OutputLayer(self.model)

    @cached_property
    def draws_at_random(self) -> bool:
        """Say whether training has dropout or noise, in a module or by a key of the config."""
        keys = (key for key, value in self.model.config.to_dict().items() if value)
        dropouts = (module.p for module in self.model.modules() if isinstance(module, nn.Dropout))
        return any(dropouts) or any(map(RANDOM_KEYS.match, keys))

    def set_mode(self, *, train: bool, dropout: bool) -> None:
        """Without dropout only the checkpointed layers are told of training, not their parts."""
        self.model.train(train and dropout)
        for module in self.model.modules():
            module.training |= train and bool(getattr(module, "gradient_checkpointing", False))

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


def _language_model(
    recipe: Recipe, folder: Path | None, pretrained: bool, dtype: Any, device: torch.device
) -> Any:
    # These imports take seconds, which a caller with a module of its own need not spend.
    from transformers import CONFIG_MAPPING, AutoConfig, AutoModelForCausalLM

    if recipe.remote_code and folder:
        config = AutoConfig.from_pretrained(folder, trust_remote_code=True)
    else:
        architecture = _safe(recipe.architecture)
        config = CONFIG_MAPPING[architecture["model_type"]].from_dict(architecture)
    vars(config).pop(nf4.KEY, None)
    options = {"dtype": dtype, "trust_remote_code": recipe.remote_code}
    if folder is None or not pretrained:
        return AutoModelForCausalLM.from_config(config, **options)
    files.check_index(folder)
    if recipe.base_vocabulary:
        config.get_text_config().vocab_size = recipe.base_vocabulary
    try:
        if recipe.quantization == "nf4":
            with torch.device("meta"):
                skeleton = AutoModelForCausalLM.from_config(config, **options)
            return nf4.load(skeleton, folder, dtype, device)
        return AutoModelForCausalLM.from_pretrained(
            folder, config=config, use_safetensors=True, use_kernels=False, **options
        )
    except (MemoryError, ConfigError):
        raise
    except Exception as error:  # safetensors and transformers share no kind of error.
        raise ConfigError(f"cannot load the model in {folder}: {error}") from None


@torch.no_grad()
def _grow(model: Any, recipe: Recipe) -> None:
    """Give a model that has the base's vocabulary the rows of the added tokens."""
    size, old = recipe.vocabulary, model.get_input_embeddings().weight.shape[0]
    if size > old:
        model.resize_token_embeddings(size, mean_resizing=False)
        for table in (model.get_input_embeddings(), model.get_output_embeddings()):
            table.weight.copy_(grown(table.weight[:old], size))


def grown(table: Tensor, rows: int) -> Tensor:
    """Add rows at the mean of the others, so that a new token is at first an unlikely one."""
    if len(table) >= rows:
        return table
    mean = table.mean(0, keepdim=True, dtype=torch.float32).to(table.dtype)
    return torch.cat([table, mean.expand(rows - len(table), *table.shape[1:])])


def _checkpoint_activations(model: Any) -> None:
    """transformers renamed this between the releases that we support."""
    enable = getattr(model, "activation_checkpointing_enable", model.gradient_checkpointing_enable)
    enable({"use_reentrant": False})


def _safe(value: Any) -> Any:
    if isinstance(value, list):
        return [_safe(each) for each in value]
    if not isinstance(value, dict):
        return value
    if value.keys() == {"__float__"}:  # How transformers spells an infinity in JSON.
        return float(value["__float__"])
    return {key: _safe(each) for key, each in value.items() if not key.endswith(UNSAFE_KEYS)}
