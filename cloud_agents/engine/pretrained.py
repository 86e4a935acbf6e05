"""Finding the files of the model that a run starts from, and checking that they are all of it."""

import re
from pathlib import Path
from typing import Any, NamedTuple

from safetensors import SafetensorError
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedConfig
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from cloud_agents.config import Settings
from cloud_agents.engine import files
from cloud_agents.engine.adapters import Adapter, find_adapter
from cloud_agents.engine.loading import BaseReader
from cloud_agents.engine.network import Network, stored_tensors
from cloud_agents.errors import ConfigError
from cloud_agents.jobs import Base, Recipe
from cloud_agents.system.files import atomic_folder

PICKLED_WEIGHTS = "pytorch_model*.bin*"
ADDED = re.compile(r"\.(lora_|modules_to_save|trainable_tokens)")  # PEFT adds these to a model.
NAMED = 3  # Of the weights that a model's files lack.


class Pretrained(NamedTuple):
    """This is the base, and the adapter on it that `model_id` names, if any."""

    base: Base
    folder: Path
    adapter: Adapter | None = None


def locate_pretrained(config: Settings, earlier: Base | None) -> Pretrained | None:
    """Find or download the model. `earlier` keeps a resumed run on its first commit."""
    if config.architecture is not None:
        return None
    is_known = earlier and earlier.hub_id == config.model_id
    if adapter := None if is_known else find_adapter(config):
        config = config.model_copy(
            update={"model_id": adapter.base, "model_revision": adapter.revision}
        )
    commit = earlier.commit if earlier and earlier.hub_id == config.model_id else None
    trusted, hub_id = config.trust_remote_code, None
    folder = Path(config.model_id).resolve()
    if not folder.is_dir():
        hub_id = config.model_id
        folder = files.download(hub_id, commit or config.model_revision, trusted)
    if not (folder / "config.json").is_file():
        raise ConfigError(f"model_id: {config.model_id} has no config.json, so it is not a model")
    with_code = trusted and hasattr(read_config(folder, config), "auto_map")
    if not any(folder.glob("model*.safetensors")):
        if hub_id:
            folder = files.download(hub_id, folder.name, trusted, PICKLED_WEIGHTS)
        folder, hub_id = _as_safetensors(folder, config), None
    sha256 = files.folder_sha256(folder, with_code)
    base = Base(sha256=sha256, hub_id=hub_id, commit=folder.name if hub_id else None)
    return Pretrained(base, folder, adapter)


def require_all_weights(recipe: Recipe, folder: Path, skeleton: Network, name: str) -> None:
    """Refuse files that lack a weight, which transformers would fill at random."""
    try:
        reader, stored = BaseReader(recipe, folder, skeleton), stored_tensors(skeleton.model)
    except (SafetensorError, FileNotFoundError) as error:
        raise ConfigError(
            f"model_id: cannot read the weights of {name}: {error}. Copy them again."
        ) from None
    own = {key: each for key, each in stored.items() if not ADDED.search(key)}
    if all(reader.keys_of(key, each.shape) for key, each in own.items()) or reader.in_nf4:
        return
    # Some models convert their tensors, or do without a few. Only transformers knows.
    loaded: Any = AutoModelForCausalLM.from_pretrained(
        folder,
        trust_remote_code=recipe.remote_code,
        device_map="meta",
        use_kernels=False,
        output_loading_info=True,
    )
    report = loaded[1]
    if missing := sorted(report["missing_keys"]):
        unexpected = sorted(report["unexpected_keys"])
        hint = f' They have others, such as "{unexpected[0]}".' if unexpected else ""
        more = f" and {len(missing) - NAMED} more" if missing[NAMED:] else ""
        raise ConfigError(
            f"model_id: the files of {name} lack the weights {', '.join(missing[:NAMED])}{more}, "
            f"so those would be random.{hint} Save the model again, whole and under its own names."
        )


def _as_safetensors(folder: Path, config: Settings) -> Path:
    """Convert an older model to safetensors, once, since agents load no pickle."""
    pickles = sorted(folder.glob(PICKLED_WEIGHTS))
    if not pickles:
        raise ConfigError(f"model_id: {config.model_id} has no model.safetensors file")
    converted = files.cached_folder(files.files_sha256([folder / "config.json", *pickles]))
    if not converted.is_dir():
        with atomic_folder(converted) as partial:
            AutoModelForCausalLM.from_pretrained(
                folder, trust_remote_code=config.trust_remote_code, use_kernels=False
            ).save_pretrained(partial)
    return converted


def read_config(folder: Path, config: Settings) -> PreTrainedConfig:
    try:
        found: PreTrainedConfig = AutoConfig.from_pretrained(
            folder, trust_remote_code=config.trust_remote_code
        )
    except (OSError, ValueError) as error:
        first_line = str(error).partition("\n")[0]
        raise ConfigError(f"model_id: cannot use {config.model_id}: {first_line}") from None
    if found.model_type not in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES and not config.trust_remote_code:
        raise ConfigError(f"model_id: {config.model_id} is not a causal language model")
    return found
