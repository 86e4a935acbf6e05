"""A holder's folder. Shards are named by their hashes, and have their manifests beside them."""

import hashlib
import logging
import os
import shutil
from contextlib import suppress
from pathlib import Path

from pydantic import ValidationError

from cloud_agents.errors import BadResultError, ConfigError
from cloud_agents.jobs import Manifest, Shard, ShardSet
from cloud_agents.system.files import delete
from cloud_agents.system.locks import take_lock
from cloud_agents.system.ownership import RECORD, OwnFiles
from cloud_agents.transport.chunks import CHUNK_BYTES
from cloud_agents.transport.tensors import OnProgress, Tensors, require_shape

SHARD, MANIFEST, FINISHED = ".safetensors", ".manifest.json", ".finished"

log = logging.getLogger(__name__)


def has_hash(path: Path, sha256: str, progress: OnProgress) -> bool:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(CHUNK_BYTES):
            digest.update(block)
            progress()
    return digest.hexdigest() == sha256


def download(
    tensors: Tensors, source: Manifest, shard: Shard, to: Path, progress: OnProgress
) -> None:
    """Download a shard, and raise unless it is whole."""
    require_shape(source, "uint8", shard.size)
    tensors.get_file(source, to, progress)
    if not has_hash(to, shard.sha256, progress):
        raise BadResultError("the shard has the wrong hash")


class ShardDisk:
    """Keeps a holder's shards, and touches no file but those that it wrote."""

    def __init__(self, root: Path, limit: int | None) -> None:
        self._root, self._limit = root, limit
        in_use = ConfigError(f"--shard-dir: another agent is using {root}")
        try:
            self._lock = take_lock(root / ".lock", in_use).lock
        except OSError as error:
            raise ConfigError(f"--shard-dir: cannot write in {root} ({error.strerror})") from None
        self._own = OwnFiles(root)
        for unfinished in (root / RECORD).glob(".partial-*"):  # A killed holder left it.
            delete(unfinished)
        self.sets: dict[str, ShardSet] = {}
        self._checked: dict[str, tuple[int, int]] = {}
        for path in sorted(root.glob(f"*{MANIFEST}"), key=os.path.getmtime):
            with suppress(OSError, ValidationError):
                found = ShardSet.model_validate_json(path.read_bytes())
                self.sets[found.id] = found

    @property
    def held(self) -> dict[str, int]:
        """Return the size of each shard that was good when it was last read."""
        return {sha256: size for sha256, (size, _) in self._checked.items()}

    def capacity(self) -> int:
        room = shutil.disk_usage(self._root).free + sum(self.held.values())
        return min(room, self._limit or room)

    def path(self, sha256: str) -> Path:
        return self._root / f"{sha256}{SHARD}"

    def add(self, manifest: ShardSet, *, finished: bool) -> None:
        """Keep a manifest. One that is `finished` is its run's last, which `clean` may free."""
        if finished and not (mark := self._root / f"{manifest.id}{FINISHED}").exists():
            self._own.write(mark, b"")
        if manifest.id not in self.sets:
            path = self._root / f"{manifest.id}{MANIFEST}"
            self._own.write(path, manifest.model_dump_json(indent=2).encode())
            self.sets[manifest.id] = manifest

    def receive(
        self, tensors: Tensors, source: Manifest, shard: Shard, progress: OnProgress
    ) -> None:
        with self._own.writing(path := self.path(shard.sha256)) as partial:
            download(tensors, source, shard, partial, progress)
        self._checked[shard.sha256] = _stamp(path)

    def drop(self, id: str) -> None:
        if dropped := self.sets.pop(id, None):
            for sha256 in {shard.sha256 for shard in dropped.shards} - self._named():
                self._checked.pop(sha256, None)
                self._own.remove(self.path(sha256))
            for suffix in (MANIFEST, FINISHED):
                self._own.remove(self._root / f"{id}{suffix}")

    def of_finished_runs(self) -> list[ShardSet]:
        """Return all versions of each run whose newest is its last."""
        newest = {each.run: each for each in sorted(self.sets.values(), key=lambda s: s.version)}
        over = {
            run for run, last in newest.items() if (self._root / f"{last.id}{FINISHED}").exists()
        }
        return [each for each in self.sets.values() if each.run in over]

    def scrub(self, progress: OnProgress, *, thorough: bool) -> None:
        """Read again the shards whose files have changed, or all, and remove the bad ones."""
        for sha256 in self._named():
            self.check(sha256, progress, thorough=thorough)

    def check(self, sha256: str, progress: OnProgress, *, thorough: bool) -> None:
        path = self.path(sha256)
        with suppress(OSError):
            is_known = self._checked.get(sha256) == (stamp := _stamp(path))
            if (is_known and not thorough) or has_hash(path, sha256, progress):
                self._checked[sha256] = stamp
                return
            if self._own.knows(path):
                log.warning("The shard %s is corrupt, and is removed.", path)
                self._own.remove(path, if_damaged=True)
        self._checked.pop(sha256, None)

    def close(self) -> None:
        self._lock.release()

    def _named(self) -> set[str]:
        return {shard.sha256 for each in self.sets.values() for shard in each.shards}


def _stamp(path: Path) -> tuple[int, int]:
    stat = path.stat()
    return stat.st_size, stat.st_mtime_ns
