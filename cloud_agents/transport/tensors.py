"""Flat arrays of any size, moved as bounded safetensors chunks on parallel streams."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import safetensors.numpy
from blake3 import blake3
from safetensors import SafetensorError

from cloud_agents.errors import BadResultError
from cloud_agents.jobs import Manifest
from cloud_agents.pool.retry import RetryPolicy
from cloud_agents.transport.chunks import Chunks

CHUNK_BYTES = 2 * 2**20  # Part of the protocol: the manifest's hash is made of the chunks'.
HEADER_BYTES = 4096
STREAMS = 4

OnProgress = Callable[[], None]
Source = Callable[[int], np.ndarray]


class Tensors:
    """A broken transfer goes on from the chunk that broke. `progress` hears of each chunk."""

    def __init__(self, chunks: Chunks, patience: RetryPolicy) -> None:
        self._chunks = chunks
        self._retry = patience.retry

    def create_area(self, area: str) -> None:
        self._retry(self._chunks.create_area, area)

    def drop_area(self, area: str) -> None:
        self._retry(self._chunks.drop_area, area)

    def areas(self, prefix: str) -> list[str]:
        return self._retry(self._chunks.areas, prefix)

    def put(
        self, area: str, name: str, array: np.ndarray, progress: OnProgress | None = None
    ) -> Manifest:
        parts = _parts(array)
        digest = self.put_chunks(area, name, len(parts), parts.__getitem__, progress)
        shape = {"dtype": array.dtype.name, "length": len(array)}
        return Manifest.model_validate({"area": area, "name": name, "hash": digest, **shape})

    def get(self, manifest: Manifest, into: np.ndarray, progress: OnProgress | None = None) -> None:
        """Fill `into`. The caller sizes it, so a manifest cannot make us hold more."""
        require_shape(manifest, into.dtype.name, len(into))
        parts = _parts(into)

        def take(index: int, values: np.ndarray) -> None:
            parts[index][:] = values

        self.get_chunks(manifest, len(parts), parts.__getitem__, take, progress)

    def put_file(
        self, area: str, name: str, path: Path, progress: OnProgress | None = None
    ) -> Manifest:
        def read(index: int) -> np.ndarray:
            return np.fromfile(path, np.uint8, CHUNK_BYTES, offset=index * CHUNK_BYTES)

        return self.put_bytes(area, name, path.stat().st_size, read, progress)

    def put_bytes(
        self, area: str, name: str, size: int, make: Source, progress: OnProgress | None = None
    ) -> Manifest:
        digest = self.put_chunks(area, name, chunks_in(size), make, progress)
        return Manifest(area=area, name=name, dtype="uint8", length=size, hash=digest)

    def get_file(self, manifest: Manifest, path: Path, progress: OnProgress | None = None) -> None:
        def like(index: int) -> np.ndarray:
            return np.empty(min(CHUNK_BYTES, manifest.length - index * CHUNK_BYTES), np.uint8)

        def write(index: int, values: np.ndarray) -> None:
            with path.open("r+b") as file:
                file.seek(index * CHUNK_BYTES)
                file.write(values.data)

        path.write_bytes(b"")
        self.get_chunks(manifest, chunks_in(manifest.length), like, write, progress)

    def put_chunks(
        self, area: str, name: str, count: int, make: Source, progress: OnProgress | None = None
    ) -> str:
        """Send each chunk as soon as it is made, and return the manifest's hash."""

        def send(index: int) -> np.ndarray:
            data = safetensors.numpy.save({"values": (values := make(index))})
            self._retry(self._chunks.put, area, f"{name}-{index}", data)
            return values

        return hash_chunks(count, send, progress)

    def get_chunks(
        self,
        manifest: Manifest,
        count: int,
        like: Source,
        take: Callable[[int, np.ndarray], None],
        progress: OnProgress | None = None,
    ) -> None:
        """Each chunk must have the shape that `like` gives. Their hash is known only at the end."""

        def receive(index: int) -> np.ndarray:
            name, wanted = f"{manifest.name}-{index}", like(index)
            data = self._retry(self._chunks.get, manifest.area, name, wanted.nbytes + HEADER_BYTES)
            try:
                values = safetensors.numpy.load(data)["values"]
            except (SafetensorError, KeyError, TypeError, ValueError):
                raise BadResultError(f"the chunk {name} is not readable") from None
            if (values.dtype, values.shape) != (wanted.dtype, wanted.shape):
                raise BadResultError(f"the chunk {name} has the wrong shape")
            take(index, values)
            return values

        if hash_chunks(count, receive, progress) != manifest.hash:
            raise BadResultError(f"{manifest.name} has the wrong hash")


def chunks_in(size: int) -> int:
    return -(-size // CHUNK_BYTES)


def require_shape(manifest: Manifest, dtype: str, length: int) -> None:
    if (manifest.dtype, manifest.length) != (dtype, length):
        raise BadResultError(
            f"{manifest.name} has the wrong shape: {manifest.length} {manifest.dtype} values "
            f"in place of {length} {dtype}"
        )


def hash_chunks(count: int, source: Source, progress: OnProgress | None = None) -> str:
    """Draw every chunk, on parallel streams, and return the hash of the chunks' hashes.

    It is BLAKE3, since SHA-256 takes most of a small step's overhead on a processor that has no
    instructions for it.
    """

    def one(index: int) -> bytes:
        values = source(index)
        if progress:
            progress()
        return blake3(values.view(np.uint8).data).digest()

    if count <= 1:
        return blake3(b"".join(map(one, range(count)))).hexdigest()
    with ThreadPoolExecutor(STREAMS, "transfer") as streams:
        return blake3(b"".join(streams.map(one, range(count)))).hexdigest()


def _parts(array: np.ndarray) -> list[np.ndarray]:
    length = CHUNK_BYTES // array.itemsize
    return [array[start : start + length] for start in range(0, len(array), length)]
