"""Waiting for another process of this machine, with a word to the user."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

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
