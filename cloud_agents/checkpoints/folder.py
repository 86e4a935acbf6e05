"""The output folder, and the fence that keeps a deposed coordinator from changing it."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from cloud_agents.errors import ConfigError, DeposedError, DiskError, OtherRunError
from cloud_agents.system.files import (
    TERMS,
    atomic_write,
    delete,
    listing,
    partial_in,
    temporary,
)
from cloud_agents.system.ownership import OwnFiles, numbered

SUMMARY, FAILURE = "summary.json", "failure.txt"
REPORT, PICTURE = "report.html", "metrics.png"
SPARE_BYTES = 32 * 2**20


def cannot_write(place: Path, error: OSError) -> DiskError:
    cause = error.strerror or error
    return DiskError(
        f"cannot write in {place}: {cause}. Fix that, then run the same command again."
    )


def moved_away(root: Path) -> DiskError:
    return DiskError(
        f"{root} was moved or removed while the run used it. To resume from its last "
        "checkpoint, run the same command with output_dir set to where it is now."
    )


def note_failure(root: Path, error: Exception | None) -> None:
    """Keep the reason why the folder's run failed, or with None forget it."""
    with suppress(OSError, ConfigError):
        if error is None:
            OwnFiles(root).remove(root / FAILURE)
        elif not isinstance(error, OtherRunError):  # That says nothing of the folder's own run.
            OwnFiles(root).write(root / FAILURE, f"{error}\n".encode(errors="replace"))


def write_state(root: Path, name: str | Path, content: bytes) -> None:
    """Write one of the files that only we read, whole or not at all."""
    OwnFiles(root).claim(root / TERMS)
    (root / TERMS).mkdir(exist_ok=True)
    with atomic_write(root / name, partial_in(root / TERMS), fsync=True) as partial:
        partial.write_bytes(content)


def last_term(root: Path) -> int:
    return max(_terms(root), default=0)


class TermFolder:
    """Files reach the output folder only by a rename from the folder of a term.

    A successor first moves that folder away, so the renames of an earlier term fail.
    """

    def __init__(self, root: Path, term: int) -> None:
        self.root = root
        self._term = term
        self._own = root / TERMS / str(term)
        # A library may have made our folder again after it was moved, so each write checks.
        self.files = OwnFiles(root, scratch=self._own, check=self.check)
        with self._translated():
            self.files.claim(root / TERMS)
            try:
                self._own.mkdir(parents=True)
            except FileExistsError:
                raise DeposedError(f"another coordinator has just started in {root}") from None
            self.check()
            for earlier in _terms(root):
                if earlier < term:
                    with suppress(FileNotFoundError):
                        delete((root / TERMS / str(earlier)).rename(partial_in(self._own)))
            self.check()

    def check(self) -> None:
        if last_term(self.root) > self._term:
            raise DeposedError(f"another coordinator has taken over {self.root}")

    def require_in_place(self) -> None:
        if not (self.root / TERMS).is_dir():
            raise moved_away(self.root)

    def require_space(self, size: int) -> None:
        with self._translated():
            free = shutil.disk_usage(self.root).free
        if free < size + SPARE_BYTES:
            raise DiskError(
                f"{self.root} has {free / 1e6:,.0f} MB free, and the next save needs "
                f"{(size + SPARE_BYTES) / 1e6:,.0f} MB. Make room, then run the same command again."
            )

    @contextmanager
    def writing(self, name: str, *, grows: bool = False) -> Iterator[Path]:
        """Yield a path for a file or a folder, which becomes `name` if the block ends well."""
        with self._translated(), self.files.writing(self.root / name, grows=grows) as partial:
            yield partial

    @contextmanager
    def scratch(self) -> Iterator[Path]:
        """Yield a folder on the same disk, for files that go when the block ends."""
        with self._translated(), temporary(self._own / "scratch") as path:
            path.mkdir(exist_ok=True)
            yield path

    def remove(self, path: Path) -> None:
        with self._translated():
            self.files.remove(path)

    def set_aside(self, path: Path, suffix: str) -> None:
        """Give the file a name that ends so, and that no other has."""
        names = numbered(path.with_name(path.name + suffix))
        with self._translated():
            self.check()
            free = next(each for each in names if not os.path.lexists(each))
            path.replace(self._own / free.name).replace(free)

    @contextmanager
    def _translated(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            with suppress(OSError):
                self.require_in_place()
                self.check()
            raise cannot_write(self.root, error) from None


def _terms(root: Path) -> list[int]:
    return [int(path.name) for path in listing(root / TERMS) if path.name.isdigit()]
