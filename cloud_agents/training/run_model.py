"""A run's model with its settings and its tokenizer, and how a checkpoint gives them back."""

from pathlib import Path
from typing import Any, NamedTuple

from cloud_agents.checkpoints.base import kept_adapter, kept_base
from cloud_agents.checkpoints.checkpoint import Checkpoint, PagedTensors
from cloud_agents.checkpoints.export import Export
from cloud_agents.checkpoints.store import CheckpointStore
from cloud_agents.config import Settings
from cloud_agents.config.criterion import CRITERION_KEYS
from cloud_agents.data import load_tokenizer
from cloud_agents.data.tokenizer import adapt, has_tokenizer
from cloud_agents.engine.adapters import base_named_by
from cloud_agents.engine.files import folder_sha256
from cloud_agents.engine.source import ModelSource
from cloud_agents.errors import ConfigError
from cloud_agents.jobs import Base
from cloud_agents.system.files import IDENTITY


class RunModel(NamedTuple):
    """`config` has the settings that follow from the model too, such as an adapter's."""

    config: Settings
    source: ModelSource
    tokenizer: Any


def open_checkpoint(checkpoint: Checkpoint, config: Settings) -> RunModel:
    """Return its settings, source and tokenizer. The source names the run's own copy of the base.

    Only the user, never the file, can allow a model's code.
    """
    source = checkpoint.fingerprint.source
    if source.recipe.remote_code and not config.trust_remote_code:
        raise ConfigError("this model brings code of its own. Allow it: trust_remote_code=true")
    own = config.model_dump(include={"trust_remote_code", "agent_memory_gb"})
    stored = checkpoint.settings(**own)
    kept, code = kept_base(config.output_dir), source.recipe.remote_code
    if kept and source.base and folder_sha256(kept, code) == source.base.sha256:
        source.folder = kept
    if source.folder and (source.folder.parent / IDENTITY).exists():
        stored = stored.model_copy(update={"model_id": str(source.folder)})
    source.adapter = kept_adapter(config.output_dir, source) or source.adapter
    tokenizer = tokenizer_of(stored, source.base, source.adapter)
    adapt(tokenizer, stored, source.chat_template)
    return RunModel(stored, source, tokenizer)


def export_of(checkpoint: Checkpoint, config: Settings) -> Export:
    stored, _, tokenizer = open_checkpoint(checkpoint, config)
    weights = PagedTensors(checkpoint.weights)
    return Export(stored, checkpoint.fingerprint, checkpoint.state, weights, tokenizer)


def tokenizer_of(config: Settings, base: Base | None, adapter: Path | None) -> Any:
    """Load the one that the settings name, or else the adapter's, or else the base's."""
    name, revision = config.tokenizer, None
    if name is None and config.architecture is not None:
        raise ConfigError(
            "a model from scratch needs a tokenizer. Set tokenizer: bytes, a Hub id or a folder."
        )
    if name is None and adapter and has_tokenizer(adapter):
        name = str(adapter)
    elif name is None:
        name = base_named_by(adapter) if adapter else config.model_id
        revision = (base and base.commit) or (None if adapter else config.model_revision)
    return load_tokenizer(name, revision=revision, trust_remote_code=config.trust_remote_code)


def find_checkpoint(given: Settings, which: str) -> Path:
    """Return its path. Only the run's own criterion has had its best checkpoint kept."""
    store = CheckpointStore(given.output_dir)
    is_asked = given.model_fields_set & CRITERION_KEYS
    newest = store.peek() if which == "best" and is_asked else None
    if newest and (own := newest.settings().criterion) != given.criterion:
        raise ConfigError(
            f"the run kept the checkpoint with {own}, not that with {given.criterion}. "
            "Leave out metric_for_best_model and greater_is_better, or name a step."
        )
    return store.find(which)
