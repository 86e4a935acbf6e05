"""Files in memory that are used again and again, since fresh pages cost more than a copy does."""

import os
import secrets
import sys
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from filelock import FileLock

from cloud_agents.transport.chunks import CHUNK_BYTES

if sys.platform != "win32":  # It has no file system in memory, so it has no buffers to lock.
    import fcntl

LOCK_SECONDS = 1


class Buffers:
    """A folder of buffers that all processes share, and that never holds more than `limit`."""

    def __init__(self, folder: Path, limit: int) -> None:
        self._folder, self._limit = folder, limit

    def take(self, size: int) -> tuple[BinaryIO, Path] | None:
        """Return a locked buffer of that size, old or new, or None if memory has no room for it."""
        # A frozen process may hold this lock, and its timeout is an OSError like a full folder's.
        with suppress(OSError), FileLock(self._folder.with_suffix(".lock"), LOCK_SECONDS):
            if found := self._free_one(size):
                return found
            if sum(path.stat().st_size for path in self._folder.iterdir()) + size <= self._limit:
                new = reserve_space(path := self._folder / secrets.token_hex(8), size)
                try_lock(new)
                return new, path
        return None

    def trim(self) -> None:
        """Give back the memory of all that are free."""
        with suppress(OSError), FileLock(self._folder.with_suffix(".lock"), LOCK_SECONDS):
            self._free_one(None)

    def _free_one(self, size: int | None) -> tuple[BinaryIO, Path] | None:
        """Return a free buffer of that size. If there is none, remove the free ones of others."""
        for path in sorted(self._folder.iterdir(), key=lambda path: path.stat().st_size != size):
            file = path.open("r+b", buffering=0)
            # Even a moment's lock on a buffer in use would turn its writer away.
            if is_free(file) and try_lock(file) and is_free(file):
                if path.stat().st_size == size:
                    return file, path
                path.unlink()
            file.close()
        return None


def reserve_space(path: Path, size: int) -> BinaryIO:
    """Make a file that has all of its space. Writing in a map that lacks it ends the process."""
    file = path.open("x+b", buffering=0)
    try:
        if hasattr(os, "posix_fallocate"):
            os.posix_fallocate(file.fileno(), 0, size)
        else:
            for start in range(0, size, CHUNK_BYTES):
                file.write(bytes(min(CHUNK_BYTES, size - start)))
    except OSError:
        file.close()
        path.unlink(missing_ok=True)
        raise
    return file


def is_free(buffer: BinaryIO) -> bool:
    """Say whether no area names the buffer."""
    return os.fstat(buffer.fileno()).st_nlink == 1


def try_lock(buffer: BinaryIO, *, shared: bool = False) -> bool:
    """Lock the buffer until it is closed. A frozen process keeps its lock, and a dead one not."""
    try:
        fcntl.flock(buffer, fcntl.LOCK_NB | (fcntl.LOCK_SH if shared else fcntl.LOCK_EX))
    except BlockingIOError:
        return False
    return True
