"""What transformers says of a model: its config, its class, and which parts text never reaches."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import nn

from cloud_agents.jobs import Recipe

# Through these, a config could have transformers fetch and run code, or read another file.
UNSAFE_KEYS = ("_implementation", "_implementation_internal", "auto_map", "transformers_weights")
ONLY_WHOLE = ("emu3",)  # Its causal class cannot read the files of the whole model.
QUANTIZATION = "quantization_config"


def config_of(recipe: Recipe, folder: Path | None) -> Any:
    """Return the whole config, with any towers and added tokens, and without quantisation."""
    # These imports take seconds, which a caller with a module of its own need not spend.
    from transformers import CONFIG_MAPPING, AutoConfig

    if recipe.remote_code and folder:
        config = AutoConfig.from_pretrained(folder, trust_remote_code=True)
        if recipe.base_vocabulary:
            set_vocabulary(config, recipe.vocabulary)
    else:
        architecture = _safe(recipe.architecture)
        config = CONFIG_MAPPING[architecture["model_type"]].from_dict(architecture)
    for part in (config, config.get_text_config()):
        vars(part).pop(QUANTIZATION, None)
    return config


def context_of(config: Any) -> int | None:
    """Return the most tokens that the model reads, if it has such a limit."""
    context = getattr(config.get_text_config(), "max_position_embeddings", None)
    return context if context and context > 0 else None


def set_vocabulary(config: Any, size: int) -> None:
    """Resize every table that has a row for each token. Gemma 4 has a second one."""
    text = config.get_text_config()
    old = text.vocab_size
    for key in [key for key in vars(text) if key.startswith("vocab_size")] or ["vocab_size"]:
        if getattr(text, key) == old:
            setattr(text, key, size)


def whole_class(config: Any) -> Any:
    """Return the class that loads the model with its towers."""
    import transformers as library

    sees = type(config) in library.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    return library.AutoModelForImageTextToText if sees else library.AutoModelForCausalLM


def auto_class(config: Any) -> Any:
    """Return the class that loads the model for text, and so the one that its adapters fit."""
    from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoModelForCausalLM

    is_causal = type(config) in MODEL_FOR_CAUSAL_LM_MAPPING and config.model_type not in ONLY_WHOLE
    return AutoModelForCausalLM if is_causal else whole_class(config)


def skeleton(recipe: Recipe, folder: Path | None) -> Any:
    """Return the plain model, with any towers and without weights."""
    config = config_of(recipe, folder)
    with torch.device("meta"):
        return auto_class(config).from_config(config, trust_remote_code=recipe.remote_code)


def towers(model: Any) -> list[str]:
    """Return the modules for images and sound: those beside the decoder and the tokens' tables."""
    decoder = model.get_decoder()
    if model.config.get_text_config() is model.config or decoder is model:
        return []
    text = {decoder, model.get_input_embeddings(), model.get_output_embeddings()}

    def beside(module: nn.Module, path: str) -> Iterator[str]:
        for name, child in module.named_children():
            if text.isdisjoint(child.modules()):
                yield from [path + name] if any(True for _ in child.parameters()) else []
            elif child not in text:
                yield from beside(child, f"{path}{name}.")

    return list(beside(model, ""))


def blocks_of(model: Any) -> nn.ModuleList:
    """Return the list of modules that holds the most weights. Lists of experts lie inside it."""
    lists = [module for module in model.modules() if isinstance(module, nn.ModuleList)]
    return max(lists, key=weights_in, default=nn.ModuleList())


def weights_in(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())


def is_within(name: str, paths: list[str]) -> bool:
    return f"{name}.".startswith(tuple(f"{path}." for path in paths))


def _safe(value: Any) -> Any:
    if isinstance(value, list):
        return [_safe(each) for each in value]
    if not isinstance(value, dict):
        return value
    if value.keys() == {"__float__"}:  # How transformers spells an infinity in JSON.
        return float(value["__float__"])
    return {key: _safe(each) for key, each in value.items() if not key.endswith(UNSAFE_KEYS)}
