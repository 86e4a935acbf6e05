"""Going on from another run: its checkpoint becomes the model, or the adapter, to start from."""

import hashlib
import json
import logging
from pathlib import Path

from cloud_agents.checkpoints.base import own_copy, starts_folder
from cloud_agents.checkpoints.checkpoint import Checkpoint
from cloud_agents.checkpoints.export import export_dtype
from cloud_agents.checkpoints.runs import Ranking, find_runs, read_run
from cloud_agents.checkpoints.store import CheckpointStore
from cloud_agents.config import Settings
from cloud_agents.config.schema import listed
from cloud_agents.engine.adapters import CONFIG
from cloud_agents.engine.source import ModelSource
from cloud_agents.errors import ConfigError, DiskError
from cloud_agents.system.files import atomic_folder
from cloud_agents.training.run_model import export_of

LABELS = ".labels"
TOKEN_SETTINGS = ("special_tokens", "chat_template")

log = logging.getLogger(__name__)


def starting_point(config: Settings, began: ModelSource | None) -> Settings:
    """Return the settings with folders that load, in place of any run that they name."""
    root, name = config.output_dir, config.model_id
    model = own_copy(root, began, name, config.model_revision)
    if model == name and config.architecture is None and (run := _run_in(config)):
        model = str(_exported(run, config))
    changes = {} if model == name else {"model_id": model, "model_revision": None}
    tokenizer = config.tokenizer and own_copy(root, began, config.tokenizer)
    return config.model_copy(update=changes | {"tokenizer": tokenizer})


def labels_taught(source: ModelSource) -> list[str]:
    """Return the labels of the run that this one goes on from."""
    folder = source.adapter or source.folder
    return (
        json.loads((folder / LABELS).read_bytes()) if folder and (folder / LABELS).exists() else []
    )


def _run_in(config: Settings) -> Path | None:
    """Return the run that `model_id` names. Of a sweep's, that is the best."""
    folder, own = Path(config.model_id), config.output_dir.resolve()
    if not folder.is_dir() or any((folder / name).exists() for name in ("config.json", CONFIG)):
        return None
    if folder.resolve() == own:
        raise ConfigError(f"model_id and output_dir are both {folder}. Give the new run its own.")
    runs = [root for root in find_runs(folder, depth=1) if root.resolve() != own]
    if not runs or runs[0] == folder:
        return next(iter(runs), None)
    ranking = Ranking([read_run(root) for root in runs])
    if config.model_revision != "best" or ranking.best is None:
        why = ranking.warning or "Set model_revision=best for the best that has been evaluated."
        raise ConfigError(f"model_id: {folder} holds {len(runs)} run(s). {why} Or name one.")
    return ranking.best.output_dir


def _exported(run: Path, config: Settings) -> Path:
    try:
        path = CheckpointStore(run).find(config.model_revision or "last")
    except ConfigError as error:
        raise ConfigError(f"model_id and model_revision: {error}") from None
    checkpoint = Checkpoint.read(path, frugal=True)
    export = export_of(checkpoint, config.model_copy(update={"output_dir": run}))
    stored, source, state = export.settings, checkpoint.fingerprint.source, checkpoint.state
    kind = "adapter" if _keeps_the_adapter(stored, config) else "model"
    log.info("Going on from the %s of step %d of %s.", kind, state.step, run)
    # An adapter's folder names its base by its path, and a run knows it by its own name.
    place = hashlib.sha256(checkpoint.fingerprint.model_dump_json().encode()).hexdigest()[:16]
    folder = starts_folder() / place / f"{kind}-step-{state.step}-{export.sha256[:16]}"
    try:
        if not folder.is_dir():
            with atomic_folder(folder) as partial:
                if kind == "adapter":
                    export.write_adapter(partial)
                else:
                    export.write_model(partial, export_dtype(source.recipe, None))
                (partial / LABELS).write_text(json.dumps(listed(stored.labels)), "utf-8")
    except OSError as error:
        raise DiskError(
            f"cannot write the model to go on from in {starts_folder()}: "
            f"{error.strerror or error}. Fix that, or set CLOUD_AGENTS_CACHE to another folder."
        ) from None
    return folder


def _keeps_the_adapter(stored: Settings, config: Settings) -> bool:
    """Say whether the new settings can train the same adapter. Otherwise it is merged."""
    if not stored.lora or (not config.lora and "lora" in config.model_fields_set):
        return False
    given = config.lora.model_dump(exclude_unset=True, exclude={"dropout"}) if config.lora else {}
    tokens = (getattr(config, name) in (None, getattr(stored, name)) for name in TOKEN_SETTINGS)
    return all(tokens) and stored.lora.model_copy(update=given).stated() == stored.lora.stated()
