"""A pretrained model's files: which they are, their hash, and getting them from the Hub."""

import hashlib
import json
import logging
import re
from collections import Counter
from pathlib import Path

from huggingface_hub import constants, snapshot_download, try_to_load_from_cache

from cloud_agents.errors import ConfigError, DiskError
from cloud_agents.system import hub, machine
from cloud_agents.system.units import size

WEIGHTS = re.compile(r"model[\w.-]*\.safetensors(\.index\.json)?|(generation_)?config\.json")
CODE = re.compile(r"\w+\.py")
PICKLED_WEIGHTS = "pytorch_model*.bin*"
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


def hub_folder(hub_id: str, commit: str | None) -> Path | None:
    """Return the model's folder in the Hub's cache, if at least its config is there."""
    config = try_to_load_from_cache(hub_id, "config.json", revision=commit)
    return Path(config).parent if isinstance(config, str) else None


def missing_bytes(folder: Path | None, whole: int) -> int:
    """Return how much a folder lacks of a model whose files take about `whole` bytes."""
    if folder is None or not folder.is_dir():
        return whole
    if any(folder.glob(PICKLED_WEIGHTS)) or all(map(Path.exists, weight_files(folder))):
        return 0
    return max(1, whole - sum(path.stat().st_size for path in folder.glob("*.safetensors")))


def require_disk(from_the_hub: int, in_our_cache: int) -> None:
    """Refuse so many bytes more in the two caches, which may share a disk."""
    needs = [
        ("HF_HOME", machine.nearest_folder(Path(constants.HF_HUB_CACHE)), from_the_hub),
        ("CLOUD_AGENTS_CACHE", machine.nearest_folder(machine.cache_folder()), in_our_cache),
    ]
    totals: Counter[int] = Counter()
    for _, folder, count in needs:
        totals[folder.stat().st_dev] += count
    for setting, folder, count in needs:
        if count and (total := totals[folder.stat().st_dev]) > (free := machine.free_disk(folder)):
            raise DiskError(
                f"the base model needs {size(total)} on the disk of {folder}, which has "
                f"{size(free)} free. Make room, or point {setting} at a larger disk."
            )


def cached_folder(sha256: str) -> Path:
    return machine.cache_folder() / "models" / sha256
