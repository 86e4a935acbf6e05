"""The mapped store: one file for each blob, which the processes of one machine map.

A file holds the blob's bytes, then a state for each chunk, then the blob's sizes. In memory it is
a buffer with a second name in an area, so it is free for another blob once that area is dropped.
A process that writes in a buffer holds a lock on it, which the system takes back at its death.
"""

import mmap
import os
import secrets
import shutil
import struct
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from cloud_agents.errors import BadResultError, ConflictError, MissingError, UnavailableError
from cloud_agents.system import machine
from cloud_agents.transport.buffers import Buffers, is_free, reserve_space, try_lock
from cloud_agents.transport.chunks import Blob, disk_errors
from cloud_agents.transport.store_folder import BUFFERS, tiers_of

SIZES = struct.Struct("<QQ")
ABSENT, COPIED, MAPPED = b"\0", b"\1", b"\2"
SHARE_OF_MEMORY = 1 / 8
RESIDENT_BYTES = 2**28  # Beyond this and its first, a writer's buffers leave it after each use.
OWN_BUFFERS = 32  # A writer keeps so many mapped for its next blobs, each with two open files.


class StoredFile:
    """This is one blob's open file."""

    def __init__(self, blob: Blob, file: BinaryIO, path: Path) -> None:
        self.blob, self.file, self.path = blob, file, path

    def states(self, first: int, count: int = 1) -> bytes:
        self.file.seek(self.blob.size + first)
        return self.file.read(count)

    def require(self, index: int) -> None:
        if self.states(index) == ABSENT:
            raise MissingError(f"the tensor store has no chunk {index} of {self.blob.name}")

    def write(self, index: int, offset: int, data: bytes | memoryview) -> None:
        """Write part of a chunk, which nobody can read before `commit`."""
        if self.states(index) != ABSENT:
            raise ConflictError("a chunk never changes")
        self.file.seek(self.blob.span(index).start + offset)
        self.file.write(data)

    def commit(self, index: int) -> None:
        self.file.seek(self.blob.size + index)
        self.file.write(COPIED)

    def reset(self, state: bytes) -> None:
        self.file.seek(self.blob.size)
        self.file.write(state * self.blob.chunks + _sizes(self.blob))

    def confirm(self) -> None:
        """Make sure that the file has held this blob all along, which it has while it is named."""
        with suppress(FileNotFoundError):
            if os.path.samestat(self.path.stat(), os.fstat(self.file.fileno())):
                return
        raise MissingError(f"the tensor store has dropped {self.blob.name}")


class Mapping:
    """This is a blob in this process's address space.

    One that was written `in_place` needs no hash.
    """

    def __init__(self, stored: StoredFile, *, writable: bool) -> None:
        # A reader's map is private only because torch wants memory that it could write in.
        access = mmap.ACCESS_WRITE if writable else mmap.ACCESS_COPY
        self._map = mmap.mmap(stored.file.fileno(), 0, access=access)
        self.stored, self.data = stored, memoryview(self._map)[: stored.blob.size]
        self.in_place = stored.states(0) == MAPPED
        self.in_use = self.stays_resident = writable

    def done_with(self, span: slice) -> None:
        """Let these pages leave the process, so that its memory does not grow with the blobs."""
        if not self.stays_resident and hasattr(mmap, "MADV_DONTNEED"):
            start = span.start - span.start % mmap.PAGESIZE
            self._map.madvise(mmap.MADV_DONTNEED, start, span.stop - start)

    def confirm(self) -> None:
        """Raise `MissingError` if what was read may have been written over meanwhile."""
        self.stored.confirm()

    def release(self) -> None:
        self.in_use = False

    def __del__(self) -> None:
        self.stored.file.close()


class MappedStore:
    """Recurring blobs lie in memory, up to `memory_bytes` in all. The rest lie on disk."""

    def __init__(self, folder: Path, memory_bytes: int | None = None) -> None:
        self.folder, self._tiers = folder, tiers_of(folder)
        if not self._tiers:
            raise MissingError(f"{folder} is no tensor store")
        limit = int(SHARE_OF_MEMORY * machine.memory()) if memory_bytes is None else memory_bytes
        self._buffers = Buffers(self._tiers[0] / BUFFERS, limit) if self._tiers[1:] else None
        self._own: list[Mapping] = []
        self._lock = threading.Lock()

    def create_area(self, area: str) -> None:
        with disk_errors(self.folder):
            for tier in self._tiers:
                (tier / area).mkdir(exist_ok=True)

    def drop_area(self, area: str) -> None:
        for tier in self._tiers:
            with suppress(OSError):  # Renamed first, so that no late writer adds to it.
                dropped = (tier / area).rename(tier / f".dropped-{secrets.token_hex(4)}")
                shutil.rmtree(dropped)

    def areas(self, prefix: str) -> list[str]:
        with disk_errors(self.folder):
            names = (path.name for path in self.folder.iterdir())
            return sorted(name for name in names if name.startswith(prefix) and name[0] != ".")

    def trim(self) -> None:
        if self._buffers:
            self._buffers.trim()

    def bytes_of(self, prefix: str) -> int:
        """Return the space that the blobs take whose names begin so."""
        total = 0
        for path in (path for tier in self._tiers for path in tier.glob(f"[!.]*/{prefix}*")):
            with suppress(FileNotFoundError):
                total += max(path.stat().st_size, mmap.PAGESIZE)
        return total

    # Chunk by chunk, as the gateway does it

    def put(self, blob: Blob, index: int, data: memoryview) -> None:
        self.allocate(blob)
        with suppress(ConflictError), self.writing(blob) as stored:
            stored.write(index, 0, data)
            stored.commit(index)

    def get(self, blob: Blob, index: int, into: memoryview) -> None:
        stored = self.open(blob)
        with disk_errors(self.folder), stored.file as file:
            stored.require(index)
            file.seek(blob.span(index).start)
            file.readinto(into)  # type: ignore[attr-defined]
            stored.confirm()

    def has(self, blob: Blob) -> bool:
        return any((tier / blob.area / blob.name).exists() for tier in self._tiers)

    def allocate(self, blob: Blob) -> None:
        """Make sure that the blob has a file, with all of its space reserved."""
        with self._lock, disk_errors(self.folder):
            if not self.has(blob):
                stored = self._new_file(blob)
                with stored.file:
                    if stored.path.parent.name == BUFFERS:  # Its chunks' writers may come at once.
                        try_lock(stored.file, shared=True)
                    self._enter(stored, ABSENT)

    def open(self, blob: Blob, mode: str = "rb") -> StoredFile:
        """Open the blob's file, which the caller closes."""
        for path in (tier / blob.area / blob.name for tier in self._tiers):
            with suppress(MissingError), disk_errors(self.folder):
                stored = StoredFile(blob, path.open(mode, buffering=0), path)  # type: ignore[arg-type]
                if stored.states(blob.chunks, SIZES.size + 1) == _sizes(blob):
                    return stored
                with stored.file:
                    stored.confirm()
                raise BadResultError(f"{blob.name} has the wrong shape")
        raise MissingError(f"the tensor store has no {blob.name} in {blob.area}")

    @contextmanager
    def writing(self, blob: Blob) -> Iterator[StoredFile]:
        """Open the file for writing chunks. No other blob gets its buffer meanwhile."""
        stored = self.open(blob, "r+b")
        with stored.file:
            if stored.path.parents[1] != self.folder and not try_lock(stored.file, shared=True):
                if stored.states(0) == MAPPED:
                    raise ConflictError("a chunk never changes")
                raise UnavailableError(f"another process has the buffer of {blob.name} just now")
            stored.confirm()
            yield stored

    # Mapped, as the coordinator and the agents of this machine do it

    def map_new(self, blob: Blob) -> Mapping:
        """Return a buffer to write the blob in. Nobody can read it before `publish`."""
        with self._lock, disk_errors(self.folder):
            idle = [each for each in self._own if not each.in_use and is_free(each.stored.file)]
            for mapping in idle:
                if _sizes(mapping.stored.blob) == _sizes(blob):
                    mapping.stored.blob, mapping.in_use = blob, True
                    return mapping
            self._own = [each for each in self._own if each not in idle]
            mapping = Mapping(self._new_file(blob), writable=True)
            in_memory = mapping.stored.path.parent.name == BUFFERS
            held = sum(len(each.data) for each in self._own if each.stays_resident)
            mapping.stays_resident = in_memory and (not held or held + blob.size < RESIDENT_BYTES)
            if in_memory and len(self._own) < OWN_BUFFERS:
                self._own.append(mapping)
            return mapping

    def release_buffers(self) -> None:
        """Give up the buffers kept for the next blobs, so that others can use or remove them."""
        with self._lock:
            self._own = []

    def publish(self, mapping: Mapping) -> None:
        with disk_errors(self.folder), suppress(FileExistsError):
            self._enter(mapping.stored, MAPPED)

    def map(self, blob: Blob) -> Mapping:
        """Map a whole blob for reading. `confirm` says afterwards whether the reading holds."""
        with disk_errors(self.folder):
            mapping = Mapping(self.open(blob), writable=False)
            if (absent := mapping.stored.states(0, blob.chunks).find(ABSENT)) >= 0:
                mapping.stored.require(absent)
            return mapping

    def _new_file(self, blob: Blob) -> StoredFile:
        size = blob.size + blob.chunks + SIZES.size
        if blob.recurring and self._buffers and (found := self._buffers.take(size)):
            return StoredFile(blob, *found)
        path = self.folder / blob.area / f".{secrets.token_hex(8)}"
        return StoredFile(blob, reserve_space(path, size), path)

    def _enter(self, stored: StoredFile, state: bytes) -> None:
        """Give a new file the blob's name."""
        stored.reset(state)
        if stored.path.parent.name == BUFFERS:
            (self._tiers[0] / stored.blob.area / stored.blob.name).hardlink_to(stored.path)
        else:
            stored.path.replace(stored.path.with_name(stored.blob.name))


def _sizes(blob: Blob) -> bytes:
    return SIZES.pack(blob.size, blob.chunk_bytes)
