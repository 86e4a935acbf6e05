"""A JSON Lines file that grows with the run and is cut back to the checkpoint on a resume."""

import io
import json
import os
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import compress, takewhile
from pathlib import Path
from typing import Any, BinaryIO

from cloud_agents.checkpoints.folder import TermFolder, cannot_write

METRICS = "metrics.jsonl"
LEDGER = "jobs.jsonl"
EVENTS = "events.jsonl"
ANSWERS = "answers.jsonl"
JOURNALS = (METRICS, LEDGER)  # Those that travel with a checkpoint.
ANSWERS_SHOWN, MISTAKES_SHOWN = 8, 12
NO_FIGURES = ("step", "elapsed", "scores", "sources", "confusion")

Line = dict[str, Any]


def read_journal(path: Path) -> Iterator[Line]:
    """Yield a journal's whole lines. A crash may have left half of one."""
    return Tail(path).new_lines()


def figures(line: Line) -> dict[str, float]:
    """Return the numbers to draw of a line of `metrics.jsonl`. A score's name begins `eval_`."""
    scores = {f"eval_{name}": value for name, value in line.get("scores", {}).items()}
    return scores | {key: line[key] for key in line if key not in NO_FIGURES}


def in_proportion(answers: Sequence[Line]) -> list[Line]:
    """Return a few lines of `answers.jsonl`, in order, whose scores are spread as all are."""

    def score(index: int) -> float:
        return float(sum(filter(None, answers[index]["scores"].values())))

    ranked, count = sorted(range(len(answers)), key=score), min(len(answers), ANSWERS_SHOWN)
    chosen = (ranked[int((n + 0.5) * len(ranked) / count)] for n in range(count))
    return [answers[index] for index in sorted(chosen)]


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
    """Appends lines. Each term writes its own file over the last, which shuts an old term out.

    Only the lines to `keep` stay, but the others go at the first write: a start may yet fail.
    """

    def __init__(self, folder: TermFolder, name: str, keep: Callable[[Line], bool]) -> None:
        self._folder, self._name, self._path = folder, name, folder.root / name
        self._file: BinaryIO = io.BytesIO()
        self._kept: list[bool] | None = [keep(line) for line in read_journal(self._path)]
        with self._replacing() as file, suppress(FileNotFoundError), self._path.open("rb") as old:
            shutil.copyfileobj(old, file)

    def cut_back(self) -> None:
        if self._kept is not None:
            with self._replacing() as file:
                lines = compress(read_journal(self._path), self._kept)
                file.writelines(json.dumps(line).encode() + b"\n" for line in lines)
            self._kept = None

    def append(self, line: Line) -> None:
        text = json.dumps(line).encode() + b"\n"
        with self._appending():
            if self._file.tell():
                self._file.write(text)
                return
            with self._replacing() as file:  # It is known as ours by its first line.
                file.write(text)

    def sync(self) -> None:
        with self._appending():
            os.fsync(self._file.fileno())

    def close(self) -> None:
        self._file.close()

    @contextmanager
    def _replacing(self) -> Iterator[BinaryIO]:
        self._file.close()
        with self._folder.writing(self._name, grows=True) as partial:
            with partial.open("wb") as file:
                yield file
            # Windows cannot rename a file that is open, so there the file is opened afterwards.
            early = partial.open("ab", buffering=0) if os.name != "nt" else None
        self._file = early or self._path.open("ab", buffering=0)

    @contextmanager
    def _appending(self) -> Iterator[None]:
        self.cut_back()
        try:
            yield
        except OSError as error:
            raise cannot_write(self._path, error) from None
