"""Flat arrays of any size, moved chunk by chunk on parallel streams, or mapped where they lie."""

import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from blake3 import blake3

from cloud_agents.errors import BadResultError, MissingError
from cloud_agents.jobs import Manifest
from cloud_agents.pool.retry import RetryPolicy
from cloud_agents.system import machine
from cloud_agents.transport.buffers import reserve_space
from cloud_agents.transport.chunks import CHUNK_BYTES, Blob, Chunks, disk_errors
from cloud_agents.transport.mapped import SHARE_OF_MEMORY, MappedStore, Mapping

STREAMS = 4

OnProgress = Callable[[], None]


class StagingBuffer:
    """This is a buffer of this process's own.

    One that is large for this machine is a file on disk.
    """

    def __init__(self, size: int, idle: dict[int, "StagingBuffer"]) -> None:
        self._idle = idle
        if size <= CHUNK_BYTES or size <= SHARE_OF_MEMORY * machine.memory():
            self.data = np.empty(size, np.uint8).data
            return
        with disk_errors(cache := machine.cache_folder()):
            cache.mkdir(parents=True, exist_ok=True)
            folder = tempfile.TemporaryDirectory(dir=cache, ignore_cleanup_errors=True)
            with folder, reserve_space(Path(folder.name, "staged"), size) as file:
                self.data = np.memmap(file, np.uint8).data

    def done_with(self, span: slice) -> None:
        """Keep the pages, since they are the only copy."""

    def confirm(self) -> None:
        """Nobody else writes here, so what was read holds."""

    def release(self) -> None:
        """Let the next blob have the memory."""
        self._idle[len(self.data)] = self


# A whole blob in the host's memory. Only the thread that computes touches a device.
HostBuffer = Mapping | StagingBuffer


class Tensors:
    """This is a tensor store as a run uses it. A broken transfer goes on from the chunk that broke.

    `progress` hears of each chunk.
    """

    def __init__(self, chunks: Chunks, retry: RetryPolicy) -> None:
        self._chunks, self._retry = chunks, retry.call
        self._mapped = chunks if isinstance(chunks, MappedStore) else None
        self.is_mapped = self._mapped is not None
        self._idle: dict[int, StagingBuffer] = {}

    def create_area(self, area: str) -> None:
        self._retry(self._chunks.create_area, area)

    def drop_area(self, area: str) -> None:
        self._retry(self._chunks.drop_area, area)

    def areas(self, prefix: str) -> list[str]:
        return self._retry(self._chunks.areas, prefix)

    def require_area(self, area: str) -> None:
        if area not in self.areas(area):
            raise MissingError(f"the tensor store has lost {area}")

    def release_buffers(self) -> None:
        """Free the memory kept for the next blobs. An idle process may never collect garbage."""
        self._idle.clear()
        if self._mapped:
            self._mapped.release_buffers()

    # Weights and gradients

    def reserve(self, blob: Blob) -> HostBuffer:
        """Return a buffer to fill and `send`. In the mapped store it is the blob's own place."""
        return self._mapped.map_new(blob) if self._mapped else self._stage(blob.size)

    def send(
        self, blob: Blob, buffer: HostBuffer, progress: OnProgress | None = None
    ) -> str | None:
        """Store a reserved buffer, and return its hash if it has crossed a network."""
        if self._mapped and isinstance(buffer, Mapping):
            self._mapped.publish(buffer)
            return None
        return self._put(blob, lambda index: buffer.data[blob.span(index)], progress)

    def publish(self, blob: Blob, data: memoryview) -> str:
        """Store the caller's own bytes for everyone, and return their hash."""
        if not self._mapped:
            return self._put(blob, lambda index: data[blob.span(index)])
        mapping = self._mapped.map_new(blob)

        def copy(index: int, chunk: memoryview) -> None:
            np.asarray(mapping.data[blob.span(index)])[:] = chunk
            mapping.done_with(blob.span(index))

        digest = hash_chunks(blob.chunks, lambda index: data[blob.span(index)], use=copy)
        self._mapped.publish(mapping)
        mapping.release()
        return digest

    def fetch(
        self,
        blob: Blob,
        digest: str | None,
        progress: OnProgress | None = None,
        inspect: Callable[[int, memoryview], None] | None = None,
    ) -> HostBuffer:
        """Return the whole blob, checked. `inspect` sees each chunk while it is in the cache.

        What a process of this machine wrote in place has crossed no network, and is not read here.
        """
        mapping = self._mapped.map(blob) if self._mapped else None
        if mapping and mapping.in_place:
            return mapping
        buffer = mapping or self._stage(blob.size)

        def receive(index: int) -> memoryview:
            chunk = buffer.data[blob.span(index)]
            if not mapping:
                self._retry(self._chunks.get, blob, index, chunk)
            return chunk

        def finish(index: int, chunk: memoryview) -> None:
            if inspect:
                inspect(index, chunk)
            buffer.done_with(blob.span(index))

        try:
            found = hash_chunks(blob.chunks, receive, progress, use=finish)
            buffer.confirm()
            # A program may download a local agent's gradient, which has no hash.
            if digest or mapping:
                _require_hash(blob, found, digest)
        except Exception:
            buffer.release()
            raise
        return buffer

    # Tokens and files

    def put(self, area: str, name: str, array: np.ndarray) -> Manifest:
        blob, data = Blob(area, name, array.nbytes, dtype=array.dtype.name), bytes_in(array)
        digest = self._put(blob, lambda index: data[blob.span(index)])
        shape = {"dtype": blob.dtype, "length": len(array)}
        return Manifest.model_validate({"area": area, "name": name, "hash": digest, **shape})

    def get(self, manifest: Manifest, into: np.ndarray, progress: OnProgress | None = None) -> None:
        """Fill `into`. The caller sizes it, so a manifest cannot make us hold more."""
        require_shape(manifest, into.dtype.name, len(into))
        blob = Blob(manifest.area, manifest.name, into.nbytes, dtype=manifest.dtype)

        def receive(index: int) -> memoryview:
            self._retry(self._chunks.get, blob, index, chunk := bytes_in(into)[blob.span(index)])
            return chunk

        _require_hash(blob, hash_chunks(blob.chunks, receive, progress), manifest.hash)

    def put_file(
        self, area: str, name: str, path: Path, progress: OnProgress | None = None
    ) -> Manifest:
        def read(index: int) -> np.ndarray:
            return np.fromfile(path, np.uint8, CHUNK_BYTES, offset=index * CHUNK_BYTES)

        return self.put_bytes(area, name, path.stat().st_size, read, progress)

    def put_bytes(
        self,
        area: str,
        name: str,
        size: int,
        make: Callable[[int], np.ndarray],
        progress: OnProgress | None = None,
    ) -> Manifest:
        digest = self._put(Blob(area, name, size), lambda index: make(index).data, progress)
        return Manifest(area=area, name=name, dtype="uint8", length=size, hash=digest)

    def get_file(self, manifest: Manifest, path: Path, progress: OnProgress | None = None) -> None:
        blob = Blob(manifest.area, manifest.name, manifest.length)

        def receive(index: int) -> memoryview:
            chunk = np.empty(blob.length(index), np.uint8).data
            self._retry(self._chunks.get, blob, index, chunk)
            with path.open("r+b") as file:
                file.seek(blob.span(index).start)
                file.write(chunk)
            return chunk

        path.write_bytes(b"")
        _require_hash(blob, hash_chunks(blob.chunks, receive, progress), manifest.hash)

    def _put(
        self, blob: Blob, make: Callable[[int], memoryview], progress: OnProgress | None = None
    ) -> str:
        def send(index: int, chunk: memoryview) -> None:
            self._retry(self._chunks.put, blob, index, chunk)

        return hash_chunks(blob.chunks, make, progress, use=send)

    def _stage(self, size: int) -> StagingBuffer:
        """Return the last buffer of that size, if it is idle, since fresh pages are slow."""
        return self._idle.pop(size, None) or StagingBuffer(size, self._idle)


def bytes_in(array: np.ndarray) -> memoryview:
    return array.view(np.uint8).data


def require_shape(manifest: Manifest, dtype: str, length: int) -> None:
    if (manifest.dtype, manifest.length) != (dtype, length):
        raise BadResultError(
            f"{manifest.name} has the wrong shape: {manifest.length} {manifest.dtype} values "
            f"in place of {length} {dtype}"
        )


def hash_chunks(
    count: int,
    source: Callable[[int], memoryview],
    progress: OnProgress | None = None,
    streams: int = STREAMS,
    use: Callable[[int, memoryview], None] = lambda index, chunk: None,
) -> str:
    """Draw, hash and `use` every chunk, and return the hash of the chunks' hashes.

    It is BLAKE3, since SHA-256 takes most of a small step's overhead on a processor that has no
    instructions for it.
    """

    def hash_one(index: int) -> bytes:
        digest = blake3(chunk := source(index)).digest()
        use(index, chunk)
        if progress:
            progress()
        return digest

    if min(count, streams) <= 1:
        digests = list(map(hash_one, range(count)))
    else:
        with ThreadPoolExecutor(streams, "transfer") as pool:
            digests = list(pool.map(hash_one, range(count)))
    return blake3(b"".join(digests)).hexdigest()


def _require_hash(blob: Blob, found: str, expected: str | None) -> None:
    if found != expected:
        raise BadResultError(f"{blob.name} has the wrong hash")
