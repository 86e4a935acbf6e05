"""The one rule for files in a user's folder: we replace or delete only what we wrote.

The folder keeps a record with a mark for each such file. A mark is an empty file whose name has
the hashes of the path and of the content, so a file that the user has changed is the user's. It is
made before its file appears, needs no lock, and holds in a copy of the folder too.
"""

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import BinaryIO

from blake3 import blake3

from cloud_agents.errors import ConfigError
from cloud_agents.system.files import (
    atomic_folder,
    atomic_write,
    delete,
    listing,
    partial_in,
    sync,
    visible,
)
from cloud_agents.system.migration import released_files

RECORD = ".written-by-cloud-agents"
FOLDER = "folder"
BLOCK_BYTES, BLOCKS = 2**20, 64  # A larger file is known by so many blocks from all over it.
START_BYTES = 64  # A file that grows is known by its start.
LOG_START = b"This is a log of cloud-agents.\n"
MOST_NAMED = 5


class OwnFiles:
    """These are the files under `root` that we wrote.

    A folder that is meant to be passed on has its `record` elsewhere. Files come and go by a rename
    through `scratch`, and `check` may forbid that by raising.
    """

    def __init__(
        self,
        root: Path,
        record: Path | None = None,
        scratch: Path | None = None,
        check: Callable[[], None] = lambda: None,
    ) -> None:
        self.root, self._record = root, record or root / RECORD
        self._scratch, self._check = scratch or self._record, check

    def has(self, path: Path) -> bool:
        """Say whether the path holds what we wrote there."""
        while inode := _inode(path):
            if any(_fits(mark, path) for mark in self._marks(path)):
                return True
            if _inode(path) == inode:  # Otherwise a run has just replaced it.
                break
        return False

    def knows(self, path: Path) -> bool:
        """Say whether we wrote a file there, though it may since have been changed or damaged."""
        return bool(self._marks(path))

    def is_foreign(self, path: Path) -> bool:
        """Say whether something is there that is not ours. An empty folder is nobody's."""
        is_vacant = path.is_dir() and not path.suffix and not visible(path)
        return not (is_vacant or self.has(path)) and os.path.lexists(path)

    def require_free(self, paths: Iterable[Path]) -> None:
        if foreign := [path for path in paths if self.is_foreign(path)]:
            raise ConfigError(
                f"{self.root} holds {self.named(foreign)}, which would be replaced. Only what "
                "this run or command wrote, and nobody changed since, ever is. "
                f"Move {'them' if foreign[1:] else 'it'}, or choose another folder."
            )

    def named(self, paths: list[Path]) -> str:
        more = f" and {len(paths) - MOST_NAMED} more" if paths[MOST_NAMED:] else ""
        return ", ".join(str(path.relative_to(self.root)) for path in paths[:MOST_NAMED]) + more

    def free_path(self, path: Path) -> Path:
        """Return the path, or if that is the user's, the first like it that is not."""
        return next(each for each in numbered(path) if not self.is_foreign(each))

    @contextmanager
    def writing(self, path: Path, *, grows: bool = False) -> Iterator[Path]:
        """Yield where to write a file or a folder, which becomes `path` if the block ends well.

        A folder replaces only our files in the one that is there. A file that `grows` stays ours
        while it is appended to, unless it is empty.
        """
        self._open_record()
        partial = partial_in(self._scratch)

        def put(source: Path, target: Path) -> None:
            self._put(source, target, grows)

        with atomic_write(path, partial, fsync=True, rename=put):
            yield partial

    def write(self, path: Path, content: bytes, *, grows: bool = False) -> None:
        with self.writing(path, grows=grows) as partial:
            partial.write_bytes(content)

    def open_log(self, path: Path, *, anew: bool = False) -> BinaryIO:
        """Open a log for appending. Its name may have a number, as in `free_path`."""
        path = self.free_path(path)
        if anew or not (path.exists() and path.stat().st_size):
            self.write(path, LOG_START, grows=True)
        return path.open("ab")

    def claim(self, folder: Path) -> None:
        """Take a whole folder, for servers and locks that write in their own ways."""
        self.require_free([folder])
        if not self.knows(folder):
            self.root.mkdir(parents=True, exist_ok=True)
            self._add([f"{self._key(folder)}_{FOLDER}"])

    def adopt(self, path: Path, *, grows: bool = False) -> None:
        """Record a file that a library has just begun for us, or that a release wrote."""
        self._add([self._mark(path, path, grows=grows)])

    def remove(self, path: Path, *, if_damaged: bool = False) -> None:
        """Remove the file if it is ours, and leave it otherwise."""
        if self.has(path) or (if_damaged and self.knows(path) and path.is_file()):
            self._open_record()
            self._check()
            delete(path.rename(partial_in(self._scratch)))
            self._forget(path, self._marks(path))

    def under(self, folder: Path) -> list[Path]:
        """Return the files in the folder that we wrote, with any that have been changed since."""
        return [path for path in _files(folder) if self.knows(path)]

    def _put(self, source: Path, target: Path, grows: bool) -> None:
        self._check()
        moves = {target / each.relative_to(source): each for each in _files(source)}
        marks = {path: self._mark(path, new, grows=grows) for path, new in moves.items()}
        self.require_free(path for path, mark in marks.items() if not _fits(mark, path))
        earlier = {path: self._marks(path) for path in moves}
        self._add(marks.values())
        target.parent.mkdir(exist_ok=True)
        if source.is_dir() and target.is_dir():
            for outdated in set(self.under(target)) - set(moves):
                self.remove(outdated)
            for path, new in moves.items():
                path.parent.mkdir(parents=True, exist_ok=True)
                new.replace(path)
        else:
            source.replace(target)
        for path, old in earlier.items():
            self._forget(path, set(old) - {marks[path]})
        for folder in {target.parent, *(path.parent for path in moves)}:
            sync(folder)

    def _marks(self, path: Path) -> list[str]:
        if self._record.is_dir():
            start = self._key(path)
            return [each.name for each in listing(self._record) if each.name.startswith(start)]
        released = released_files(self.root)
        return [self._mark(path, path, grows=released[path])] if path in released else []

    def _add(self, marks: Iterable[str]) -> None:
        self._open_record()
        for mark in marks:
            (self._record / mark).touch()
        sync(self._record)

    def _forget(self, path: Path, marks: Iterable[str]) -> None:
        for mark in marks:
            if not _fits(mark, path):  # A successor may have written the same again.
                (self._record / mark).unlink(missing_ok=True)

    def _open_record(self) -> None:
        if not self._record.is_dir():
            self.root.stat()  # A folder that was moved must not be made again.
            with atomic_folder(self._record) as partial:
                for path, grows in released_files(self.root).items():
                    (partial / self._mark(path, path, grows=grows)).touch()

    def _key(self, path: Path) -> str:
        return blake3(os.fsencode(path.relative_to(self.root).as_posix())).hexdigest(8)

    def _mark(self, path: Path, content: Path, *, grows: bool) -> str:
        if content.is_dir():
            return f"{self._key(path)}_{FOLDER}"
        size = content.stat().st_size
        kind, size = ("start", min(size, START_BYTES)) if grows and size else ("whole", size)
        return f"{self._key(path)}_{kind}_{size}_{_digest(content, size)}"


def numbered(path: Path) -> Iterator[Path]:
    """Yield the path, and then the same with -2, -3 and so on."""
    yield path
    yield from (path.with_stem(f"{path.stem}-{number}") for number in count(2))


def _files(path: Path) -> list[Path]:
    return [each for each in [path, *sorted(path.rglob("*"))] if each.is_file()]


def _inode(path: Path) -> tuple[int, int] | None:
    with suppress(FileNotFoundError, NotADirectoryError):
        return (found := path.lstat()).st_ino, found.st_ctime_ns
    return None


def _fits(mark: str, path: Path) -> bool:
    _, kind, *content = mark.split("_")
    if kind == FOLDER:
        return path.is_dir()
    size, digest = content
    with suppress(FileNotFoundError):
        is_plain = path.is_file() and not path.is_symlink()
        if is_plain and (kind == "start" or path.stat().st_size == int(size)):
            return _digest(path, int(size)) == digest
    return False


def _digest(path: Path, size: int) -> str:
    """Hash the first `size` bytes of a file."""
    digest, stride = blake3(), max(BLOCK_BYTES, -(-(size - BLOCK_BYTES) // (BLOCKS - 1)))
    with path.open("rb") as file:
        for start in range(0, size, stride):
            file.seek(start)
            digest.update(file.read(min(BLOCK_BYTES, size - start)))
    return digest.hexdigest(16)
