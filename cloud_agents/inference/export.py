"""From a run's checkpoint to a model, an adapter or a GGUF file in a folder of the user's."""

import hashlib
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import torch

from cloud_agents.checkpoints.checkpoint import Checkpoint
from cloud_agents.checkpoints.export import export_dtype
from cloud_agents.checkpoints.shards.files import run_key
from cloud_agents.config import Settings
from cloud_agents.engine.devices import DTYPES
from cloud_agents.errors import ConfigError, DiskError
from cloud_agents.system import machine
from cloud_agents.system.files import EXPORTED, listing, visible
from cloud_agents.system.migration import released_gguf
from cloud_agents.system.ownership import OwnFiles, numbered
from cloud_agents.training.run_model import export_of, find_checkpoint

GGUF_TYPES = ("f16", "q8_0", "q4_0")
GGUF_FILES = ("model.gguf", "Modelfile")


class ExportResult(NamedTuple):
    step: int
    folder: Path
    files: list[Path]


def export_checkpoint(
    config: Settings, which: str, to: str | Path | None, *, adapter: bool, gguf: str | None
) -> ExportResult:
    _check(adapter=adapter, gguf=gguf)
    checkpoint = Checkpoint.read(find_checkpoint(config, which), frugal=True)
    recipe = checkpoint.fingerprint.source.recipe
    if adapter and recipe.lora is None:
        raise ConfigError("this run trained every weight, so it has no adapter. Drop --adapter.")
    export, state = export_of(checkpoint, config), checkpoint.state
    dtype = export_dtype(recipe, config.export_dtype or export.settings.export_dtype)
    kind = f"gguf-{gguf}" if gguf else "adapter" if adapter else "model"
    if kind == "model" and dtype != torch.float32:
        kind += "-" + next(name for name, each in DTYPES.items() if each == dtype)
    name = f"{kind}-step-{state.step}-{export.sha256[:8]}"
    # A GGUF file gives way to any later one of its run, and a model only to itself.
    owner = run_key("", checkpoint.fingerprint) if gguf else name
    own = _target(to, config.output_dir / "exports" / name, owner, gguf and config.name)
    try:
        with _created(own.root):
            if gguf:
                from cloud_agents.checkpoints.gguf.writer import write_gguf

                write_gguf(export, gguf, config.name, own)
            else:
                with own.writing(own.root) as partial:  # It may be a mount point, or `.`.
                    if adapter:
                        export.write_adapter(partial)
                    else:
                        export.write_model(partial, dtype)
    except OSError as error:
        raise DiskError(f"cannot write {own.root}: {error.strerror or error}") from None
    return ExportResult(state.step, own.root, own.under(own.root))


def refuse_dtype(dtype: str | None, *, adapter: bool, gguf: str | None) -> None:
    """Refuse a type that was asked for and would not apply. The setting alone is no such wish."""
    if dtype and (gguf or adapter):
        raise ConfigError(
            "--dtype is for a merged folder. An adapter is fp32, and --gguf takes a type."
        )


def _check(*, adapter: bool, gguf: str | None) -> None:
    if gguf and gguf not in GGUF_TYPES:
        raise ConfigError(f"--gguf takes {', '.join(GGUF_TYPES)}, not {gguf}")
    if gguf and adapter:
        raise ConfigError("a GGUF file has the adapter merged in. Drop --adapter, or --gguf.")
    if gguf and not find_spec("gguf"):
        raise ConfigError("--gguf needs the gguf package. Run: pip install 'cloud-agents[gguf]'")


def _target(to: str | Path | None, default: Path, owner: str, gguf_name: str | None) -> OwnFiles:
    """Return the folder, which is empty or holds the owner's earlier export."""

    def checked(folder: Path) -> OwnFiles:
        key = hashlib.sha256(owner.encode() + os.fsencode(folder.resolve())).hexdigest()
        own = OwnFiles(folder, record=machine.cache_folder() / "exports" / key, scratch=folder)
        paths = [folder / name for name in (GGUF_FILES if gguf_name else EXPORTED)]
        if folder.is_file():
            raise ConfigError(f"--to: {folder} is a file. Name a new folder.")
        for path in released_gguf(folder, gguf_name) if gguf_name else ():
            own.adopt(path)
        own.require_free(paths)
        if (others := visible(folder)) and not any(map(own.has, paths)):
            raise ConfigError(
                f"--to: {folder} is not an empty folder: it holds {own.named(others)}. "
                "Name a new one."
            )
        return own

    if not to:
        for folder in numbered(default):
            with suppress(ConfigError):
                return checked(folder)
    return checked(Path(to or default).expanduser())


@contextmanager
def _created(folder: Path) -> Iterator[None]:
    """Make the folder, and take it back if nothing comes of the block."""
    is_new = not folder.exists()
    folder.mkdir(parents=True, exist_ok=True)
    try:
        yield
    finally:
        if is_new and not listing(folder):
            folder.rmdir()
