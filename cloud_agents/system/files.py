"""Writing a file whole or not at all, and reading a JSON file that names its format's version."""

import os
import secrets
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import ClassVar, TypeVar

from pydantic import BaseModel, ValidationError

from cloud_agents.errors import ConfigError

IDENTITY, TERMS = "run.json", ".terms"  # Every run's folder has these two.
ROWS = "data"  # It holds the rows that a program gave.
# These say how a model that sees or hears takes its input.
PROCESSORS = tuple(f"{kind}processor_config.json" for kind in ("", "pre", "video_pre"))
# An exported model or adapter has some of these.
EXPORTED = (
    *("README.md", "config.json", "generation_config.json", "model.safetensors"),
    *("adapter_config.json", "adapter_model.safetensors", "chat_template.jinja"),
    *("tokenizer.json", "tokenizer_config.json", "tokenizer.model", "special_tokens_map.json"),
    *("added_tokens.json", "vocab.json", "vocab.txt", "merges.txt", *PROCESSORS),
)


class VersionedRecord(BaseModel):
    """A record is refused if its format is later than the `newest` that its class knows."""

    newest: ClassVar[int] = 1
    format: int


V = TypeVar("V", bound=VersionedRecord)


def read_versioned(kind: type[V], path: Path, if_malformed: str) -> V | None:
    """Return the file's record, or None without a file. `if_malformed` follows the file's name."""
    try:
        found = kind.model_validate_json(path.read_bytes())
    except FileNotFoundError:
        return None
    except OSError as error:
        raise ConfigError(
            f"cannot read {path}: {error.strerror}. Fix that, and try again."
        ) from None
    except ValidationError:
        raise ConfigError(f"{path} {if_malformed}") from None
    if found.format > kind.newest:
        raise ConfigError(f"{path} has format {found.format}: upgrade cloud-agents")
    return found


@contextmanager
def atomic_write(
    path: Path,
    partial: Path | None = None,
    *,
    fsync: bool,
    rename: Callable[[Path, Path], object] = os.replace,
) -> Iterator[Path]:
    """Yield a path for a file or a folder, which is renamed to `path` if the block ends well.

    By default that is a new name beside `path`. With a fixed `partial`, what killed processes
    leave does not pile up, but only one may write at a time.
    """
    with temporary(partial or partial_in(path.parent)) as written:
        yield written
        if fsync:
            for each in [written, *written.rglob("*")]:
                sync(each)
        rename(written, path)


@contextmanager
def atomic_folder(folder: Path) -> Iterator[Path]:
    """Yield an empty folder that becomes `folder`, unless another process fills that first."""
    with atomic_write(folder, fsync=False, rename=_rename_unless_filled) as partial:
        partial.mkdir(parents=True)
        yield partial


@contextmanager
def atomic_large_file(path: Path) -> Iterator[Path]:
    """Yield where to write. On Linux a kill leaves nothing, as the file has no name till done."""
    with atomic_write(path, fsync=False) as partial:
        try:
            descriptor = os.open(path.parent, os.O_TMPFILE | os.O_RDWR, 0o666)
            unnamed = Path(f"/proc/self/fd/{descriptor}")
        except (AttributeError, OSError):  # This system or this disk has no such files.
            descriptor, unnamed = os.open(partial, os.O_CREAT | os.O_RDWR, 0o666), None
        with os.fdopen(descriptor, "rb"):
            yield unnamed or partial
            os.fsync(descriptor)
            if unnamed:  # Only with a folder's descriptor does Python follow the link.
                os.link(unnamed, partial.absolute(), src_dir_fd=descriptor, follow_symlinks=True)


def write_secret(path: Path, text: str) -> None:
    """Write a file that only this user may read, whole or not at all."""
    with atomic_write(path, fsync=True) as partial:
        descriptor = os.open(partial, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
        with os.fdopen(descriptor, "w", encoding="utf-8") as file:
            file.write(text)


def listing(folder: Path) -> list[Path]:
    """Return what a folder holds. Unlike `glob`, this never takes an unreadable one for empty."""
    try:
        return list(folder.iterdir())
    except (FileNotFoundError, NotADirectoryError):
        return []


def visible(folder: Path) -> list[Path]:
    """Return what a folder holds, less the hidden files that systems leave in an empty one."""
    return sorted(p for p in listing(folder) if p.name != "lost+found" and p.name[0] != ".")


def partial_in(folder: Path) -> Path:
    return folder / f".partial-{secrets.token_hex(8)}"


@contextmanager
def temporary(path: Path) -> Iterator[Path]:
    """Yield the path, and delete whatever is there when the block ends."""
    try:
        yield path
    finally:
        delete(path)


def delete(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)


def sync(path: Path) -> None:
    """Wait until the file or folder is on the disk."""
    if os.name == "nt" and path.is_dir():
        return
    descriptor = os.open(path, os.O_RDWR if os.name == "nt" else os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _rename_unless_filled(partial: Path, folder: Path) -> None:
    try:
        partial.rename(folder)
    except OSError:
        if not folder.is_dir():
            raise
