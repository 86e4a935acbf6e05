"""The output folder, and the fence that keeps a deposed coordinator from changing it."""

import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from pydantic import BaseModel, ValidationError

from cloud_agents.errors import ConfigError, DeposedError, DiskError
from cloud_agents.jobs import Name

FORMAT = 1
IDENTITY = "run.json"
SUMMARY = "summary.json"
TERMS = ".terms"
SPARE_BYTES = 32 * 2**20


class Identity(BaseModel):
    """What is settled once, when a folder gets its run."""

    format: int = FORMAT
    run_id: Name
    agent_threads: int


def read_identity(root: Path) -> Identity | None:
    path = root / IDENTITY
    try:
        identity = Identity.model_validate_json(path.read_bytes())
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (OSError, ValidationError):
        raise ConfigError(f"{path} is not a run's. Choose another output_dir.") from None
    if identity.format > FORMAT:
        raise ConfigError(f"{path} has format {identity.format}: upgrade cloud-agents")
    return identity


def establish(root: Path, new: Identity) -> Identity:
    """Return the folder's identity.

    Of two coordinators that find none, the same one wins for both.
    """
    if found := read_identity(root):
        return found
    for name in ("model", "adapter", "checkpoints", "metrics.jsonl", SUMMARY):
        if (root / name).exists() and not (root / TERMS).exists():
            raise ConfigError(
                f"output_dir: {root} holds a {name} that no run made, and a run would replace it. "
                "Choose an empty folder."
            )
    try:
        (root / TERMS).mkdir(parents=True, exist_ok=True)
        partial = root / TERMS / f"identity-{secrets.token_hex(4)}"
        partial.write_text(new.model_dump_json(), "utf-8")
        _sync(partial)
        try:
            os.link(partial, root / IDENTITY)
        except OSError:  # The other won, or this file system has no links.
            if not (root / IDENTITY).exists():
                partial.replace(root / IDENTITY)
        partial.unlink(missing_ok=True)
    except OSError as error:
        raise ConfigError(f"output_dir: cannot write in {root} ({error.strerror})") from None
    return read_identity(root) or new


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

    def require_space(self, size: int) -> None:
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
                    _sync(path)
                self.check()  # A library may have made our folder again after it was moved.
                final.parent.mkdir(exist_ok=True)
                if final.is_dir():
                    self._remove(final)
                partial.replace(final)
                _sync(final.parent)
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
            self.check()
            raise DiskError(f"cannot write in {self.root}: {error.strerror or error}") from None


def _terms(root: Path) -> list[int]:
    return [int(path.name) for path in (root / TERMS).glob("*") if path.name.isdigit()]


def _delete(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)


def _sync(path: Path) -> None:
    if os.name == "nt" and path.is_dir():
        return
    descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
