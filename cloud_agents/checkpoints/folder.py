"""The output folder, and the fence that keeps a deposed coordinator from changing it."""

import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from cloud_agents.errors import DeposedError, DiskError
from cloud_agents.system.files import TERMS

SUMMARY, FAILURE = "summary.json", "failure.txt"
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


def listing(folder: Path) -> list[Path]:
    """Return what a folder holds. Unlike `glob`, this never takes an unreadable one for empty."""
    try:
        return list(folder.iterdir())
    except (FileNotFoundError, NotADirectoryError):
        return []


def replace_file(root: Path, name: str | Path, content: bytes) -> None:
    """Write a file of the output folder whole or not at all, where no term holds the folder."""
    (root / TERMS).mkdir(exist_ok=True)
    partial = root / TERMS / f"partial-{secrets.token_hex(4)}"
    try:
        partial.write_bytes(content)
        sync(partial)
        partial.replace(root / name)
    finally:
        partial.unlink(missing_ok=True)


def note_failure(root: Path, error: Exception | None) -> None:
    """Keep the reason why the folder's run failed, or with None forget it."""
    with suppress(OSError):
        if error is None:
            (root / FAILURE).unlink()
        else:
            (root / FAILURE).write_text(f"{error}\n", "utf-8", errors="replace")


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
        with self._translated():
            try:
                self._own.mkdir(parents=True)
            except FileExistsError:
                raise DeposedError(f"another coordinator has term {term} in {root}") from None
            self.check()
            for earlier in _terms(root):
                if earlier < term:
                    with suppress(FileNotFoundError):
                        self._remove(root / TERMS / str(earlier))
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
    def writing(self, name: str) -> Iterator[Path]:
        """Yield a path for a file or a folder, which becomes `name` if the block ends well."""
        partial, final = self._own / Path(name).name, self.root / name
        with self._translated():
            try:
                yield partial
                for path in [partial, *partial.rglob("*")]:
                    sync(path)
                self.check()  # A library may have made our folder again after it was moved.
                final.parent.mkdir(exist_ok=True)
                if final.is_dir():
                    self._remove(final)
                partial.replace(final)
                sync(final.parent)
            finally:
                _delete(partial)

    @contextmanager
    def scratch(self) -> Iterator[Path]:
        """Yield a folder on the same disk, for files that go when the block ends."""
        with self._translated():
            (path := self._own / "scratch").mkdir(exist_ok=True)
            try:
                yield path
            finally:
                _delete(path)

    def remove(self, path: Path) -> None:
        with self._translated():
            if path.exists():
                self.check()
                self._remove(path)

    def rename(self, path: Path, name: str) -> None:
        with self._translated():
            self.check()
            path.replace(self._own / name).replace(path.with_name(name))

    def _remove(self, path: Path) -> None:
        _delete(path.rename(self._own / f"removed-{secrets.token_hex(4)}"))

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


def _delete(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)


def sync(path: Path) -> None:
    """Wait until the file or folder is on the disk."""
    if os.name == "nt" and path.is_dir():
        return
    descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
