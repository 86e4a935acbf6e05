"""Lock files, which keep this machine's processes apart: one waits, or is refused."""

import logging
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import AcquireReturnProxy, FileLock, Timeout

from cloud_agents.errors import ConfigError

QUIET_SECONDS = 2

log = logging.getLogger(__name__)


@contextmanager
def waiting_for(path: Path, work: str) -> Iterator[None]:
    """Hold the lock file. `work` completes "another process, which ..."."""
    lock = FileLock(path)
    try:
        lock.acquire(QUIET_SECONDS)
    except Timeout:
        log.info("Waiting for another process, which %s, to finish or be ended (%s).", work, path)
        lock.acquire()
    try:
        yield
    finally:
        lock.release()


def idle(folders: Iterable[Path]) -> Iterator[Path]:
    """Yield, under its lock, each folder whose lock file, which lies beside it, is free."""
    for folder in folders:
        with suppress(Timeout), FileLock(folder.with_suffix(".lock"), timeout=0):
            yield folder


def take_lock(path: Path, refusal: Exception, seconds: float = 0) -> "AcquireReturnProxy[FileLock]":
    """Take the lock file of a private folder, or raise `refusal`. A `with` on it frees the lock."""
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    if path.is_symlink() or (path.is_file() and path.stat().st_size):  # Locking would empty it.
        raise ConfigError(f"{path} is in the way of a lock file. Move it.")
    try:
        return FileLock(path, thread_local=False).acquire(seconds)
    except Timeout:
        raise refusal from None
