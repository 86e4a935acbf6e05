"""A run's own hold on a base model that another run made, and may make anew."""

import json
import os
import shutil
from pathlib import Path

from cloud_agents.checkpoints.folder import cannot_write
from cloud_agents.checkpoints.store import CheckpointStore
from cloud_agents.config import Settings
from cloud_agents.engine import files
from cloud_agents.engine.source import ModelSource
from cloud_agents.errors import ConfigError
from cloud_agents.system.files import IDENTITY
from cloud_agents.system.ownership import OwnFiles

FOLDER, ORIGIN = "base", ".origin"


def kept_base(root: Path) -> Path | None:
    return root / FOLDER if OwnFiles(root).has(root / FOLDER / ORIGIN) else None


def with_kept_base(config: Settings) -> Settings:
    """Return the settings with the run's own copy in place of the folder that it was made from.

    That is known by its path, and by the text that named it, since both runs may move together.
    """
    kept = kept_base(config.output_dir)
    if not (kept and CheckpointStore(config.output_dir).paths()):
        return config
    origin = set(json.loads((kept / ORIGIN).read_bytes()))
    names = config.model_dump(include={"model_id", "tokenizer"}, exclude_none=True)
    same = [name for name, text in names.items() if {text, str(Path(text).resolve())} & origin]
    return config.model_copy(update=dict.fromkeys(same, str(kept)))


def keep_base(config: Settings, source: ModelSource) -> None:
    """Have the source name a copy in `output_dir`, if its folder is another run's model.

    A run replaces its model's files and never writes in them, so hard links will do.
    """
    folder, kept = source.folder, config.output_dir.resolve() / FOLDER
    if not (folder and source.base and folder != kept and (folder.parent / IDENTITY).exists()):
        return
    own = OwnFiles(kept.parent)
    if not own.has(kept / ORIGIN):
        own.require_free([kept])
    try:
        with own.writing(kept) as partial:
            shutil.copytree(folder, partial, copy_function=_link)
            (partial / ORIGIN).unlink(missing_ok=True)
            (partial / ORIGIN).write_text(json.dumps([str(folder), config.model_id]), "utf-8")
            if files.folder_sha256(partial, source.recipe.remote_code) != source.base.sha256:
                raise ConfigError(
                    f"{folder} changed while it was read. Run the same command again."
                )
    except OSError as error:
        raise cannot_write(kept, error) from None
    source.folder = kept


def _link(source: str, target: str) -> None:
    try:
        os.link(source, target)
    except OSError:  # It lies on another disk, or this one has no links.
        shutil.copy2(source, target)
