"""Finds the files or the data set that a source names."""

import difflib
import glob
from collections.abc import Iterable
from pathlib import Path

from cloud_agents.data.files import DOCUMENTS, EXTENSIONS, DataFile, format_of
from cloud_agents.data.hub import HubDataset, find_dataset
from cloud_agents.errors import ConfigError

Input = DataFile | HubDataset

_SPLITS = {"data": ("train",), "eval_data": ("validation", "test")}
_FORMATS = f"Use one of {', '.join(EXTENSIONS)}; text formats may be gzipped."
_PAPERWORK = ("readme", "license", "licence")


def find_inputs(key: str, name: str, notes: list[str], *, with_documents: bool) -> list[Input]:
    """Return, in order, what a source of the setting `key` names. `notes` gets what is left out.

    Without `with_documents`, those that lie beside other files are left out.
    """
    try:
        return _resolve(key, name, notes, with_documents)
    except OSError as error:
        raise ConfigError(f"{key}: {name} cannot be read: {error.strerror}.") from None


def _resolve(key: str, name: str, notes: list[str], with_documents: bool) -> list[Input]:
    path = Path(name)
    if path.is_file():
        if not (file_format := format_of(path)):
            raise ConfigError(f"{key}: the format of {name} is not known. {_FORMATS}")
        return [DataFile(path, file_format)]
    if not format_of(path) and (dataset := find_dataset(name, _SPLITS[key])):
        return [dataset]
    matches = [path] if path.is_dir() else _matches(name)
    if not matches:
        raise _missing(key, path)
    files = [file for match in matches for file in _files_at(match, notes)]
    rows = [file for file in files if file.format not in DOCUMENTS]
    if (
        rows
        and not with_documents
        and (skipped := [f.name for f in files if f.format in DOCUMENTS])
    ):
        notes.append(f"skipped, since this objective needs rows: {', '.join(skipped)}")
        files = rows
    if not files:
        raise ConfigError(f"{key}: {name} holds no data files. {_FORMATS}")
    return list(files)


def _matches(pattern: str) -> list[Path]:
    paths = sorted(map(Path, glob.glob(pattern, recursive=True)))  # noqa: PTH207 (may be absolute)
    # `**` matches a folder and also everything in it.
    return [path for path in paths if not ("**" in pattern and path.is_dir())]


def _files_at(path: Path, notes: list[str]) -> list[DataFile]:
    candidates = sorted(path.rglob("*")) if path.is_dir() else [path]
    files, skipped = [], []
    for candidate in candidates:
        if not candidate.is_file() or _is_hidden(candidate.relative_to(path).parts or [path.name]):
            continue
        file_format = format_of(candidate)
        if file_format and candidate.stem.lower() not in _PAPERWORK:
            files.append(DataFile(candidate, file_format))
        else:
            skipped.append(str(candidate))
    if skipped:
        notes.append(f"skipped, not being data: {', '.join(skipped)}")
    return files


def _is_hidden(parts: Iterable[str]) -> bool:
    """Excel keeps a lock file, ~$name.xlsx, beside each open workbook."""
    return any(part.startswith((".", "~$", "__MACOSX")) for part in parts)


def _missing(key: str, path: Path) -> ConfigError:
    neighbours = [entry.name for entry in path.parent.iterdir()] if path.parent.is_dir() else []
    if path.exists():
        return ConfigError(f"{key}: {path} is a pipe or a device. Save its content in a file.")
    if nearest := difflib.get_close_matches(path.name, neighbours, n=1):
        remedy = f"Did you mean {path.parent / nearest[0]}?"
    else:
        remedy = f"Paths are relative to the working directory, {Path.cwd()}."
    return ConfigError(f"{key}: nothing is found at {path}. {remedy}")
