"""A run's own hold on a model or an adapter that another run made, and may make anew."""

import json
import os
import shutil
from collections.abc import Callable
from pathlib import Path

from cloud_agents.checkpoints.folder import cannot_write
from cloud_agents.config import Settings
from cloud_agents.engine import files
from cloud_agents.engine.source import ModelSource
from cloud_agents.errors import ConfigError
from cloud_agents.system import machine
from cloud_agents.system.files import IDENTITY
from cloud_agents.system.ownership import OwnFiles

BASE, ADAPTER, ORIGIN = "base", "base-adapter", ".origin"


def starts_folder() -> Path:
    """Return where the checkpoints that runs go on from are exported."""
    return machine.cache_folder().resolve() / "starts"


def kept_base(root: Path) -> Path | None:
    return _if_kept(root, root / BASE)


def kept_adapter(root: Path, source: ModelSource) -> Path | None:
    return source.adapter and _if_kept(root, root / ADAPTER / source.adapter.name)


def own_copy(root: Path, began: ModelSource | None, name: str, revision: str | None = None) -> str:
    """Return the run's copy of what this name stood for when it `began`, or else the name.

    That is known by its path, and by the text that named it, since both runs may move together.
    """
    names = {*_spellings(name), *_spellings(name, revision or "last")}
    for kept in filter(None, (kept_adapter(root, began), kept_base(root)) if began else ()):
        if names & set(json.loads((kept / ORIGIN).read_bytes())):
            return str(kept)
    return name


def keep_base(config: Settings, source: ModelSource) -> None:
    """Have the source name copies in `output_dir`, of the folders that another run has made.

    A run replaces its model's files and never writes in them, so hard links will do.
    """
    root, (base, folder) = config.output_dir.resolve(), (source.base, source.folder)
    if not (base and folder):
        return
    is_of_a_checkpoint = starts_folder() in (source.adapter or folder).parents
    revision = (config.model_revision or "last") if is_of_a_checkpoint else None
    names = _spellings(config.model_id, revision)

    def is_whole(copy: Path) -> bool:
        return files.folder_sha256(copy, source.recipe.remote_code) == base.sha256

    source.folder = _keep(root, folder, root / BASE, [] if source.adapter else names, is_whole)
    if adapter := source.adapter:
        source.adapter = _keep(root, adapter, root / ADAPTER / adapter.name, names, lambda _: True)


def _keep(
    root: Path, folder: Path, kept: Path, names: list[str], is_whole: Callable[[Path], bool]
) -> Path:
    is_a_runs = (folder.parent / IDENTITY).exists() or starts_folder() in folder.parents
    if folder == kept or not is_a_runs:
        return folder
    own = OwnFiles(root)
    if not own.has(kept / ORIGIN):
        own.require_free([kept])
    try:
        with own.writing(kept) as partial:
            shutil.copytree(folder, partial, copy_function=_link)
            (partial / ORIGIN).unlink(missing_ok=True)
            (partial / ORIGIN).write_text(json.dumps([str(folder), *names]), "utf-8")
            if not is_whole(partial):
                raise ConfigError(
                    f"{folder} changed while it was read. Run the same command again."
                )
    except OSError as error:
        raise cannot_write(kept, error) from None
    return kept


def _if_kept(root: Path, folder: Path) -> Path | None:
    return folder if OwnFiles(root).has(folder / ORIGIN) else None


def _spellings(name: str, revision: str | None = None) -> list[str]:
    return [
        each + (f"@{revision}" if revision else "") for each in (name, str(Path(name).resolve()))
    ]


def _link(source: str, target: str) -> None:
    try:
        os.link(source, target)
    except OSError:  # It lies on another disk, or this one has no links.
        shutil.copy2(source, target)
