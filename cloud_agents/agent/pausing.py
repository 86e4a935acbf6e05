"""The owner's pause of this machine's agents. It is a file, so it outlasts a restart."""

import os
import re
import secrets
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock

from cloud_agents.jobs import Pause
from cloud_agents.system import machine
from cloud_agents.system.files import VersionedRecord, atomic_write, listing, read_versioned
from cloud_agents.system.locks import idle

PAUSED, WORKING = "paused.json", "working"
LOCK = re.compile(r"[0-9]+-[0-9a-f]{8}\.lock")


class _PauseRecord(VersionedRecord):
    format: int = 1
    until: float | None


def current_pause() -> Pause | None:
    found = _stored()
    if found is None or (found.until and found.until <= time.time()):
        return None
    return Pause(why="owner", until=found.until)


def pause(seconds: float | None = None) -> Pause:
    """Pause for so many seconds, or until `resume`."""
    _stored()  # A file that is not ours is refused.
    new, path = Pause(why="owner", until=seconds and time.time() + seconds), _path()
    path.parent.mkdir(parents=True, exist_ok=True)
    with atomic_write(path, fsync=True) as partial:
        partial.write_text(_PauseRecord(until=new.until).model_dump_json(), "utf-8")
        partial.chmod(0o644)  # The agent may be a service's, and the owner root.
    return new


def resume() -> bool:
    """Say whether there was a pause to end."""
    was_paused = current_pause() is not None
    _path().unlink(missing_ok=True)
    return was_paused


@contextmanager
def working() -> Iterator[None]:
    """Count as an agent that has its device. One whose home is read-only works uncounted."""
    with ExitStack() as stack:
        with suppress(OSError):
            agents_at_work()
            path = machine.home_folder() / WORKING / f"{os.getpid()}-{secrets.token_hex(4)}.lock"
            stack.enter_context(FileLock(path))
        yield


def agents_at_work() -> int:
    """Count the locks that are held, and remove the others."""
    for path in idle(_locks()):
        path.unlink(missing_ok=True)
    return len(_locks())


def process_ids() -> list[int]:
    """Return those of the agents at work, and perhaps of some that have ended."""
    return [int(path.name.partition("-")[0]) for path in _locks()]


def _locks() -> list[Path]:
    with suppress(PermissionError):
        return [p for p in listing(machine.home_folder() / WORKING) if LOCK.fullmatch(p.name)]
    return []


def _stored() -> _PauseRecord | None:
    if not os.path.lexists(_path()):  # So a home folder that is closed to us has no pause.
        return None
    return read_versioned(_PauseRecord, _path(), "is damaged, or is not ours. Move it away.")


def _path() -> Path:
    return machine.home_folder() / PAUSED
