"""The mapped store's folder on disk and its twin in memory: making, finding and removing them."""

import hashlib
import os
import re
import shutil
from contextlib import suppress
from pathlib import Path

from cloud_agents.errors import ConfigError
from cloud_agents.system.files import listing
from cloud_agents.transport.chunks import disk_errors

MARKER = ".mapped"  # It holds the twin's path, or nothing where there is no twin.
AREA = re.compile(r".+-term\d+-tensors-\w+|\.dropped-[0-9a-f]{8}")
BUFFERS = ".buffers"
SHARED_MEMORY = Path("/dev/shm")


def create_store(folder: Path, shared_memory: Path = SHARED_MEMORY) -> None:
    """Make the folder a store, or keep it one. What lost its twin to a reboot is emptied."""
    with disk_errors(folder):
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        if any(folder.iterdir()) and not (folder / MARKER).exists():
            raise ConfigError(f"{folder} holds other files. Give the tensors an empty folder.")
        folder.chmod(0o700)
        if tiers_of(folder):
            return
        _drop_areas(folder)
        twin = _folder_in_memory(folder, shared_memory)
        shutil.rmtree(twin, ignore_errors=True)
        marker = b""
        with suppress(OSError):  # There is no such place, or the name is another user's.
            twin.mkdir(mode=0o700)
            (twin / BUFFERS).mkdir()
            marker = os.fsencode(twin)
        (folder / MARKER).write_bytes(marker)


def remove_store(folder: Path, shared_memory: Path = SHARED_MEMORY) -> None:
    """Remove both. The twin is found by its name, since a copied marker names another's twin."""
    shutil.rmtree(_folder_in_memory(folder, shared_memory), ignore_errors=True)
    if (folder / MARKER).exists():
        _drop_areas(folder)
        with suppress(OSError):
            if listing(folder) == [folder / MARKER]:
                (folder / MARKER).unlink()
                folder.rmdir()


def tiers_of(folder: Path) -> list[Path]:
    """Return the twin, if there is one, and the folder. It is empty unless we can use all of it."""
    with suppress(OSError):
        if not (marker := (folder / MARKER).read_bytes()):
            return [folder]
        twin = Path(os.fsdecode(marker))
        if (
            twin == _folder_in_memory(folder, twin.parent)
            and (twin / BUFFERS).stat().st_uid == os.getuid()
        ):
            return [twin, folder]
    return []


def store_id(folder: Path) -> str:
    """Return a name that tells this machine's stores apart, and gives away no path."""
    return hashlib.sha256(os.fsencode(folder.resolve())).hexdigest()[:16]


def _drop_areas(folder: Path) -> None:
    for area in (path for path in listing(folder) if AREA.fullmatch(path.name)):
        shutil.rmtree(area, ignore_errors=True)


def _folder_in_memory(folder: Path, shared_memory: Path) -> Path:
    return shared_memory / f"cloud-agents-{store_id(folder)}"
