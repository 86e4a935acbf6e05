"""The commands that train on this machine just now, so that `stop` and `runs` can find them."""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from cloud_agents.errors import ConfigError
from cloud_agents.system import machine
from cloud_agents.system.files import read_versioned, write_secret
from cloud_agents.system.processes import ProcessRecord


class CommandRecord(ProcessRecord):
    """`folder` is the command's `output_dir`, and `run` that of the run which it has begun.

    A user's own program, such as a notebook, is no command, and `stop` does not end it.
    """

    folder: str
    run: str | None = None
    is_command: bool = True
    home: str | None = None

    def has(self, root: Path) -> bool:
        return _name(root) in (self.folder, self.run)


def running() -> list[CommandRecord]:
    found = []
    for path in _folder().glob("[0-9]*-[0-9]*.json"):
        with suppress(ConfigError, OSError):
            if (record := read_versioned(CommandRecord, path, "is damaged")) and record.process():
                found.append(record)
            else:
                path.unlink(missing_ok=True)
    return found


def running_here() -> list[CommandRecord]:
    """Return those of this CLOUD_AGENTS_HOME, which a command that names no run may mean."""
    return [each for each in running() if each.home == _name(machine.home_folder())]


@contextmanager
def announced(folder: Path, *, is_command: bool = True) -> Iterator[Callable[[Path], None]]:
    """Name this process for the length of the block. Yield what to call as each run begins."""
    path = _folder() / f"{os.getpid()}-{threading.get_native_id()}.json"

    def write(run: Path | None) -> None:
        record = CommandRecord.of_this_process(
            folder=_name(folder),
            run=run and _name(run),
            is_command=is_command,
            home=_name(machine.home_folder()),
        )
        with suppress(OSError):  # The run does not depend on it.
            path.parent.mkdir(parents=True, exist_ok=True)
            write_secret(path, record.model_dump_json())

    write(None)
    try:
        yield write
    finally:
        with suppress(OSError):
            path.unlink()


def _folder() -> Path:
    return machine.cache_folder() / "running"


def _name(folder: Path) -> str:
    return os.fsencode(folder.resolve()).decode(errors="backslashreplace")
