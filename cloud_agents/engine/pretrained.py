"""Finding the files of the model that a run starts from, and checking that they are all of it."""

import re
import shutil
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from safetensors import SafetensorError
from transformers import AutoConfig, PreTrainedConfig

from cloud_agents.config import Settings
from cloud_agents.engine import files
from cloud_agents.engine.adapters import Adapter, find_adapter
from cloud_agents.engine.architecture import auto_class, whole_class
from cloud_agents.engine.base_reader import BaseReader
from cloud_agents.engine.files import PICKLED_WEIGHTS
from cloud_agents.engine.network import base_reader, stored_tensors
from cloud_agents.errors import ConfigError
from cloud_agents.jobs import Base, Recipe
from cloud_agents.system.files import PROCESSORS, atomic_folder

UNREAD = "0" * 64  # The hash of a base until its weights have been fetched.
NAMED = 3  # Of the weights that a model's files lack.


class Pretrained(NamedTuple):
    """This is the base, and the adapter on it that `model_id` names, if any."""

    base: Base
    folder: Path
    adapter: Adapter | None = None


def locate_pretrained(
    config: Settings, earlier: Base | None, own_copy: Callable[[str], str]
) -> Pretrained | None:
    """Find or download the model's config.

    `earlier` keeps a resumed run on its first commit, and `own_copy` on its adapter's first base.
    """
    if config.architecture is not None:
        return None
    is_known = earlier and earlier.hub_id == config.model_id
    if adapter := None if is_known else find_adapter(config):
        config = config.model_copy(
            update={"model_id": own_copy(adapter.base), "model_revision": adapter.revision}
        )
    commit = earlier.commit if earlier and earlier.hub_id == config.model_id else None
    folder, hub_id = Path(config.model_id).resolve(), None
    if not folder.is_dir():
        hub_id, code = config.model_id, ["*.py"] if config.trust_remote_code else []
        folder = files.download_only(hub_id, commit or config.model_revision, "*config.json", *code)
    if not (folder / "config.json").is_file():
        raise ConfigError(f"model_id: {config.model_id} has no config.json, so it is not a model")
    base = Base(sha256=UNREAD, hub_id=hub_id, commit=folder.name if hub_id else None)
    return Pretrained(base, folder, adapter)


def fetch_weights(base: Base, folder: Path, recipe: Recipe) -> tuple[Base, Path]:
    """Return the base with its hash, and the folder that has its weights as safetensors."""
    code = recipe.remote_code
    if base.hub_id:
        folder = files.download(base.hub_id, base.commit, code)
    if not any(folder.glob("model*.safetensors")):
        if base.hub_id:
            folder = files.download(base.hub_id, base.commit, code, PICKLED_WEIGHTS)
        folder, base = _as_safetensors(folder, code, base.hub_id), Base(sha256=UNREAD)
    return base.replace(sha256=files.folder_sha256(folder, code)), folder


def require_all_weights(recipe: Recipe, folder: Path, name: str) -> BaseReader:
    """Refuse files that lack a weight, which transformers would fill at random."""
    try:
        reader = base_reader(recipe, folder)
    except (SafetensorError, FileNotFoundError) as error:
        raise ConfigError(
            f"model_id: cannot read the weights of {name}: {error}. Copy them again."
        ) from None
    optional = reader.model._keys_to_ignore_on_load_missing or ()
    missing = []
    for key, own in stored_tensors(reader.model).items():
        if not reader.stored_as(key):
            missing += [] if any(re.search(pattern, key) for pattern in optional) else [key]
        elif (shape := reader.find(key).shape) != own.shape:
            raise ConfigError(
                f"model_id: in the files of {name}, {key} has the shape {list(shape)}, and its "
                f"config.json says {list(own.shape)}. Copy the model again, whole."
            )
    _require_none_missing(missing, reader.unused, name)
    return reader


def _require_none_missing(missing: list[str], unused: list[str], name: str) -> None:
    if missing:
        hint = f' They have others, such as "{unused[0]}".' if unused else ""
        more = f" and {len(missing) - NAMED} more" if missing[NAMED:] else ""
        raise ConfigError(
            f"model_id: the files of {name} lack the weights {', '.join(missing[:NAMED])}{more}, "
            f"so those would be random.{hint} Save the model again, whole and under its own names."
        )


def _as_safetensors(folder: Path, with_code: bool, hub_id: str | None) -> Path:
    """Convert an older model to safetensors, once, since agents load no pickle."""
    pickles = sorted(folder.glob(PICKLED_WEIGHTS))
    if not pickles:
        raise ConfigError(f"model_id: {hub_id or folder} has no model.safetensors file")
    converted = files.cached_folder(files.files_sha256([folder / "config.json", *pickles]))
    if not converted.is_dir():
        kind = whole_class(AutoConfig.from_pretrained(folder, trust_remote_code=with_code))
        model, report = kind.from_pretrained(
            folder, trust_remote_code=with_code, use_kernels=False, output_loading_info=True
        )
        _require_none_missing(sorted(report["missing_keys"]), [], hub_id or str(folder))
        with atomic_folder(converted) as partial:
            model.save_pretrained(partial)
            for path in filter(Path.exists, map(folder.joinpath, PROCESSORS)):
                shutil.copyfile(path, partial / path.name)
    return converted


def read_config(folder: Path, config: Settings) -> PreTrainedConfig:
    try:
        found: PreTrainedConfig = AutoConfig.from_pretrained(
            folder, trust_remote_code=config.trust_remote_code
        )
    except (OSError, ValueError) as error:
        first_line = str(error).partition("\n")[0]
        raise ConfigError(f"model_id: cannot use {config.model_id}: {first_line}") from None
    is_known = type(found) in auto_class(found)._model_mapping or config.trust_remote_code
    with suppress(ValueError):  # It has several texts.
        if is_known and hasattr(found.get_text_config(), "vocab_size"):
            return found
    raise ConfigError(f"model_id: {config.model_id} is not a causal language model")
