"""From the settings to where a run's model comes from and how it is built."""

import difflib
import json
import math
from pathlib import Path
from typing import Any, NamedTuple

import torch
from pydantic import BaseModel
from transformers import CONFIG_MAPPING, AutoConfig, AutoModelForCausalLM, PreTrainedConfig
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from cloud_agents.config import Settings
from cloud_agents.engine import files
from cloud_agents.engine.layers import layer_of_each
from cloud_agents.engine.loss import Loss
from cloud_agents.engine.network import Network, initial_weights
from cloud_agents.engine.replica import Replica
from cloud_agents.errors import ConfigError
from cloud_agents.jobs import Base, Layout, Recipe
from cloud_agents.tensor_ops import Flat, layout_of

PICKLED_WEIGHTS = "pytorch_model*.bin*"


class ModelSource(BaseModel):
    """A source says how a run's model is built, and what its first weights are.

    `base` and `folder` are the pretrained model, which agents may or may not need.
    """

    recipe: Recipe
    layout: Layout
    layer_of: dict[str, int] = {}
    base: Base | None = None
    folder: Path | None = None
    vocab_size: int
    width: int
    layers: int
    frozen_weights: int

    @property
    def trained_weights(self) -> int:
        return sum(map(math.prod, self.layout.values()))

    def initial_weights(self) -> Flat:
        return initial_weights(self.recipe, self.layout, self.folder)

    def replica(self, device: torch.device, threads: int, loss: Loss) -> Replica:
        """Build the model in this process, as an agent does. Its weights are not yet filled."""
        base = self.folder if self.recipe.base else None
        return Replica.build(self.recipe, base, device, threads, loss)

    def locate(self) -> Path | None:
        """Return the pretrained model's folder, also if the checkpoint has changed machines."""
        if self.base is None or self.folder is None:
            return None
        code = self.recipe.remote_code
        if self.folder.is_dir() and files.folder_sha256(self.folder, code) == self.base.sha256:
            return self.folder
        if self.base.hub_id:
            return files.download(self.base.hub_id, self.base.commit, code)
        raise ConfigError(f"the base model is no longer in {self.folder}. Put it back there.")


class Pretrained(NamedTuple):
    base: Base
    folder: Path


def locate_pretrained(config: Settings, earlier: Base | None) -> Pretrained | None:
    """Find or download the model. `earlier` keeps a resumed run on its first commit."""
    if config.architecture is not None:
        return None
    commit = earlier.commit if earlier and earlier.hub_id == config.model_id else None
    return _pretrained(config, commit or config.model_revision)


def describe(config: Settings, tokenizer: Any, pretrained: Pretrained | None) -> ModelSource:
    base, folder = pretrained or (None, None)
    if folder:
        architecture = _read_config(folder, config)
    else:
        architecture = _from_scratch(config.architecture or {}, config.max_length, tokenizer)
    text = architecture.get_text_config()
    context = getattr(text, "max_position_embeddings", None)
    if context and 0 < context < config.max_length:
        raise ConfigError(
            f"max_length is {config.max_length}, and the model reads at most {context} tokens. "
            f"Set max_length: {context}"
        )
    recipe = _recipe(config, architecture, base)
    with torch.device("meta"):
        network = _skeleton(recipe, folder)
    trained = network.trained()
    frozen = network.frozen_weights()
    return ModelSource(
        recipe=recipe if frozen or recipe.remote_code else recipe.but(base=None),
        layout=layout_of(trained),
        layer_of=layer_of_each(network),
        base=base,
        folder=folder,
        vocab_size=text.vocab_size,
        width=network.model.get_input_embeddings().weight.shape[-1],
        layers=getattr(text, "num_hidden_layers", 1),
        frozen_weights=frozen,
    )


def _skeleton(recipe: Recipe, folder: Path | None) -> Network:
    try:
        return Network.build(recipe, folder, pretrained=False)
    except Exception as error:  # Each model checks itself with errors of its own choice.
        key = "lora" if recipe.lora else "model_id" if folder else "architecture"
        raise ConfigError(f"{key}: cannot build the model: {error}") from None


def _recipe(config: Settings, architecture: PreTrainedConfig, base: Base | None) -> Recipe:
    own_coefficient = getattr(architecture.get_text_config(), "router_aux_loss_coef", None)
    if config.router_aux_loss_coef and own_coefficient is None:
        raise ConfigError(
            f"router_aux_loss_coef: {architecture.model_type} has no auxiliary loss. Remove it."
        )
    coefficient = config.router_aux_loss_coef
    prediction = config.multi_token_prediction
    return Recipe(
        architecture=json.loads(architecture.to_json_string(use_diff=False)),
        base=base,
        remote_code=bool(base and config.trust_remote_code and hasattr(architecture, "auto_map")),
        lora=config.lora.model_dump() if config.lora else None,
        router_aux_loss_coef=(own_coefficient or 0.0) if coefficient is None else coefficient,
        mtp_heads=prediction.heads if prediction else 0,
        mtp_loss_weight=prediction.loss_weight if prediction else 0.0,
        precision=config.precision,
        gradient_checkpointing=config.gradient_checkpointing,
        seed=config.seed,
    )


def _from_scratch(given: dict[str, Any], max_length: int, tokenizer: Any) -> PreTrainedConfig:
    values = dict(given)
    model_type = str(values.pop("model_type"))
    if model_type not in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        raise _unknown("model_type", model_type, list(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES))
    kind = CONFIG_MAPPING[model_type]
    known = [*kind().to_dict(), *kind.attribute_map, "rope_theta", "rope_scaling", "head_dim"]
    for key in values.keys() - known:
        raise _unknown(f"key for {model_type}", key, known)
    defaults = {
        "vocab_size": len(tokenizer),
        "max_position_embeddings": max_length,
        **{f"{n}_token_id": getattr(tokenizer, f"{n}_token_id") for n in ("bos", "eos")},
        "pad_token_id": None,
    }
    merged = {
        kind.attribute_map.get(key, key): value
        for key, value in (*defaults.items(), *values.items())
        if key in known
    }
    try:
        return kind(**merged)
    except Exception as error:  # Configs check themselves with errors of several libraries.
        raise ConfigError(f"architecture: {' '.join(str(error).split())}") from None


def _unknown(what: str, name: str, known: list[str]) -> ConfigError:
    nearest = difflib.get_close_matches(name, known, n=1, cutoff=0.5)
    hint = f' Did you mean "{nearest[0]}"?' if nearest else ""
    return ConfigError(f'architecture: "{name}" is not a known {what}.{hint}')


def _pretrained(config: Settings, revision: str | None) -> Pretrained:
    trusted, hub_id = config.trust_remote_code, None
    folder = Path(config.model_id).resolve()
    if not folder.is_dir():
        hub_id = config.model_id
        folder = files.download(hub_id, revision, trusted)
    if not (folder / "config.json").is_file():
        raise ConfigError(f"model_id: {config.model_id} has no config.json, so it is not a model")
    with_code = trusted and hasattr(_read_config(folder, config), "auto_map")
    if not any(folder.glob("model*.safetensors")):
        if hub_id:
            folder = files.download(hub_id, folder.name, trusted, PICKLED_WEIGHTS)
        folder, hub_id = _as_safetensors(folder, config), None
    sha256 = files.folder_sha256(folder, with_code)
    base = Base(sha256=sha256, hub_id=hub_id, commit=folder.name if hub_id else None)
    return Pretrained(base, folder)


def _as_safetensors(folder: Path, config: Settings) -> Path:
    """Convert an older model to safetensors, once, since agents load no pickle."""
    pickles = sorted(folder.glob(PICKLED_WEIGHTS))
    if not pickles:
        raise ConfigError(f"model_id: {config.model_id} has no model.safetensors file")
    converted = files.cached_folder(files.files_sha256([folder / "config.json", *pickles]))
    if not converted.is_dir():
        with files.filling(converted) as partial:
            AutoModelForCausalLM.from_pretrained(
                folder, trust_remote_code=config.trust_remote_code
            ).save_pretrained(partial)
    return converted


def _read_config(folder: Path, config: Settings) -> PreTrainedConfig:
    try:
        found: PreTrainedConfig = AutoConfig.from_pretrained(
            folder, trust_remote_code=config.trust_remote_code
        )
    except (OSError, ValueError) as error:
        first_line = str(error).partition("\n")[0]
        raise ConfigError(f"model_id: cannot use {config.model_id}: {first_line}") from None
    if hasattr(found, "quantization_config"):
        raise ConfigError(f"model_id: {config.model_id} is quantised. Name the original model.")
    if found.model_type not in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES and not config.trust_remote_code:
        raise ConfigError(f"model_id: {config.model_id} is not a causal language model")
    return found
