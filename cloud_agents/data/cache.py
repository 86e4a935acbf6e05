"""The token cache. An entry is a folder that appears whole, by a rename, or not at all."""

import hashlib
import json
import re
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from pydantic import BaseModel

from cloud_agents.data.packed import PackedExamples
from cloud_agents.errors import DiskError
from cloud_agents.system import machine
from cloud_agents.system.files import atomic_write
from cloud_agents.system.locks import idle, waiting_for

VERSION = 5
"""Raised whenever the same input would give other tokens, masks or notes, or another layout."""

_MANIFEST = "manifest.json"
_ENTRY = re.compile(r"[0-9a-f]{64}(\.partial)?")


class InputReport(BaseModel):
    rows: int
    is_stream: bool
    highest_token: int
    notes: list[str]
    newly_read: dict[str, int]
    has_named_columns: bool | None  # A file without rows has no say.


class CacheManifest(BaseModel):
    examples: int
    tokens: int
    sha256: str
    inputs: list[InputReport]
    lengths: dict[int, int]  # How many rows need each number of tokens.


class CacheEntry(NamedTuple):
    examples: PackedExamples
    manifest: CacheManifest


def cached(key: object, build: Callable[[Path], CacheManifest]) -> CacheEntry:
    """Return the entry for `key`, which is JSON. Without one, `build` fills an empty folder."""
    name = hashlib.sha256(json.dumps(key, sort_keys=True).encode()).hexdigest()
    folder = machine.cache_folder() / f"tokens-v{VERSION}" / name
    try:
        if entry := _open_if_whole(folder):
            return entry
        folder.parent.mkdir(parents=True, exist_ok=True)
        with waiting_for(folder.with_suffix(".lock"), "tokenises the same data"):
            return _open_if_whole(folder) or _create(folder, build)
    except OSError as error:
        raise DiskError(
            f"The token cache in {folder.parent} cannot be used: {error.strerror}. "
            "Fix that, or set CLOUD_AGENTS_CACHE to another folder."
        ) from error


def idle_entries() -> Iterator[Path]:
    """Yield, under its lock, each folder of any version that no process fills or has open.

    A run whose entry is gone makes it again from its data.
    """
    mapped = machine.mapped_files()
    yield from idle(
        folder
        for folder in sorted(machine.cache_folder().resolve().glob("tokens-v*/*/"))
        if _ENTRY.fullmatch(folder.name) and folder.is_dir() and not mapped & set(folder.iterdir())
    )


def _open(folder: Path) -> CacheEntry:
    manifest = CacheManifest.model_validate_json((folder / _MANIFEST).read_bytes())
    return CacheEntry(PackedExamples(folder, manifest.examples, manifest.tokens), manifest)


def _open_if_whole(folder: Path) -> CacheEntry | None:
    try:
        return _open(folder)
    except (FileNotFoundError, NotADirectoryError, ValueError):
        return None


def _create(folder: Path, build: Callable[[Path], CacheManifest]) -> CacheEntry:
    with atomic_write(folder, folder.with_suffix(".partial"), fsync=True) as partial:
        partial.mkdir(exist_ok=True)
        (partial / _MANIFEST).write_text(build(partial).model_dump_json(), encoding="utf-8")
        shutil.rmtree(folder, ignore_errors=True)
    return _open(folder)
