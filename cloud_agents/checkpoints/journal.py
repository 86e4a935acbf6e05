"""A JSON Lines file that grows with the run and is cut back to the checkpoint on a resume."""

import json
import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import takewhile
from pathlib import Path
from typing import Any

from cloud_agents.checkpoints.folder import TermFolder
from cloud_agents.errors import DiskError

METRICS = "metrics.jsonl"
LEDGER = "jobs.jsonl"
EVENTS = "events.jsonl"
JOURNALS = (METRICS, LEDGER)  # Those that travel with a checkpoint.

Line = dict[str, Any]


def read_journal(path: Path) -> Iterator[Line]:
    """Yield a journal's whole lines. A crash may have left half of one."""
    return Tail(path).new_lines()


class Tail:
    """Reads a journal as it grows."""

    def __init__(self, path: Path) -> None:
        self._path, self._offset = path, 0

    def new_lines(self) -> Iterator[Line]:
        with suppress(FileNotFoundError), self._path.open("rb") as file:
            file.seek(self._offset)
            for text in takewhile(lambda text: text.endswith(b"\n"), file):
                self._offset += len(text)
                try:
                    line = json.loads(text)
                except ValueError:
                    continue
                if isinstance(line, dict) and isinstance(line.get("step"), int):
                    yield line


class Journal:
    """Appends lines. Each term writes its own file over the last, which shuts an old term out."""

    def __init__(self, folder: TermFolder, name: str, keep: Callable[[Line], bool]) -> None:
        self._path = folder.root / name
        with folder.writing(name) as partial:
            with partial.open("w", encoding="utf-8") as file:
                kept = filter(keep, read_journal(self._path))
                file.writelines(json.dumps(line) + "\n" for line in kept)
            # Windows cannot rename a file that is open, so there the file is opened afterwards.
            early = partial.open("ab", buffering=0) if os.name != "nt" else None
        self._file = early or self._path.open("ab", buffering=0)

    def append(self, line: Line) -> None:
        try:
            self._file.write(json.dumps(line).encode() + b"\n")
        except OSError as error:
            raise DiskError(f"cannot write {self._path}: {error.strerror}") from None

    def sync(self) -> None:
        os.fsync(self._file.fileno())

    def close(self) -> None:
        self._file.close()
