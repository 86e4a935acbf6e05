"""The output folder, and the fence that keeps a deposed coordinator from changing it."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from cloud_agents.errors import DeposedError, DiskError
from cloud_agents.system.files import TERMS, atomic_write, delete, partial_in, sync, temporary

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
    with atomic_write(root / name, partial_in(root / TERMS), fsync=True) as partial:
        partial.write_bytes(content)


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
                raise DeposedError(f"another coordinator has just started in {root}") from None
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
        with self._translated(), atomic_write(final, partial, fsync=True, rename=self._publish):
            yield partial

    @contextmanager
    def scratch(self) -> Iterator[Path]:
        """Yield a folder on the same disk, for files that go when the block ends."""
        with self._translated(), temporary(self._own / "scratch") as path:
            path.mkdir(exist_ok=True)
            yield path

    def remove(self, path: Path) -> None:
        with self._translated():
            if path.exists():
                self.check()
                self._remove(path)

    def rename(self, path: Path, name: str) -> None:
        with self._translated():
            self.check()
            path.replace(self._own / name).replace(path.with_name(name))

    def _publish(self, partial: Path, final: Path) -> None:
        self.check()  # A library may have made our folder again after it was moved.
        final.parent.mkdir(exist_ok=True)
        if final.is_dir():
            self._remove(final)
        partial.replace(final)
        sync(final.parent)

    def _remove(self, path: Path) -> None:
        delete(path.rename(partial_in(self._own)))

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
