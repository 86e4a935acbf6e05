"""A pretrained model's files: which they are, their hash, and getting them from the Hub."""

import hashlib
import json
import logging
import re
from pathlib import Path

from huggingface_hub import snapshot_download

from cloud_agents.errors import ConfigError
from cloud_agents.system import hub, machine

WEIGHTS = re.compile(r"model[\w.-]*\.safetensors(\.index\.json)?|(generation_)?config\.json")
CODE = re.compile(r"\w+\.py")
INDEX = "model.safetensors.index.json"

log = logging.getLogger(__name__)


def is_model_file(name: str, with_code: bool) -> bool:
    return bool(WEIGHTS.fullmatch(name) or (with_code and CODE.fullmatch(name)))


def model_files(folder: Path, with_code: bool) -> list[Path]:
    return sorted(path for path in folder.iterdir() if is_model_file(path.name, with_code))


def weight_files(folder: Path) -> list[Path]:
    """Return the files that transformers reads the weights from."""
    check_index(folder)
    if (single := folder / "model.safetensors").exists() or not (folder / INDEX).exists():
        return [single]
    shards = json.loads((folder / INDEX).read_bytes())["weight_map"].values()
    return [folder / name for name in sorted(set(shards))]


def folder_sha256(folder: Path, with_code: bool) -> str:
    return files_sha256(model_files(folder, with_code))


def files_sha256(paths: list[Path]) -> str:
    digest = hashlib.sha256()
    for path in paths:
        with path.open("rb") as file:
            digest.update(path.name.encode() + hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()


def check_index(folder: Path) -> None:
    """Refuse an index of shards that would send the loader to other files on this machine."""
    if (folder / INDEX).exists():
        shards = json.loads((folder / INDEX).read_bytes())["weight_map"].values()
        if not all(WEIGHTS.fullmatch(shard) for shard in shards):
            raise ConfigError(f"{folder / INDEX} names a file that is not one of the model's")


def download(hub_id: str, revision: str | None, with_code: bool, *also: str) -> Path:
    """Download the model and return its folder in the Hub's cache, whose name is the commit."""
    patterns = ["*config.json", "model*.safetensors*", *also]
    return download_only(hub_id, revision, *patterns, *(["*.py"] if with_code else []))


def download_only(hub_id: str, revision: str | None, *patterns: str) -> Path:
    def load(only_cached: bool) -> object:
        return snapshot_download(
            hub_id, revision=revision, allow_patterns=list(patterns), local_files_only=only_cached
        )

    try:
        if not hub.is_cached(hub_id, revision):
            log.info("Downloading %s from the Hub.", hub_id)
        return Path(str(hub.fetch(hub_id, revision, load)))
    except Exception as error:  # The Hub's client raises those of its HTTP library too.
        at = f" at the revision {revision}" if revision else ""
        raise ConfigError(
            f'model_id: "{hub_id}" is not a folder, and the Hub did not give it{at}.\n'
            + hub.cause_of(error)
        ) from None


def cached_folder(sha256: str) -> Path:
    return machine.cache_folder() / "models" / sha256
