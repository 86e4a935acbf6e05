"""Flat arrays of any size, moved as bounded safetensors chunks on parallel streams."""

import hashlib
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import safetensors.numpy
from safetensors import SafetensorError

from cloud_agents.errors import BadResultError
from cloud_agents.jobs import Manifest
from cloud_agents.store.chunks import Chunks
from cloud_agents.store.patience import Patience

CHUNK_BYTES = 2 * 2**20  # Part of the protocol: the manifest's hash is made of the chunks'.
HEADER_BYTES = 4096
STREAMS = 4

Progress = Callable[[], None]


class Tensors:
    """A broken transfer goes on from the chunk that broke. `progress` hears of each chunk."""

    def __init__(self, chunks: Chunks, patience: Patience) -> None:
        self._chunks = chunks
        self._retry = patience.retry

    def create_area(self, area: str) -> None:
        self._retry(self._chunks.create_area, area)

    def drop_area(self, area: str) -> None:
        self._retry(self._chunks.drop_area, area)

    def areas(self, prefix: str) -> list[str]:
        return self._retry(self._chunks.areas, prefix)

    def put(
        self, area: str, name: str, array: np.ndarray, progress: Progress | None = None
    ) -> Manifest:
        def send(index: int, part: np.ndarray) -> None:
            data = safetensors.numpy.save({"values": part})
            self._retry(self._chunks.put, area, f"{name}-{index}", data)

        sha256 = _each_chunk(array, send, progress)
        shape = {"dtype": array.dtype.name, "length": len(array)}
        return Manifest.model_validate({"area": area, "name": name, "sha256": sha256, **shape})

    def get(self, manifest: Manifest, into: np.ndarray, progress: Progress | None = None) -> None:
        """Fill `into`. The caller sizes it, so a manifest cannot make us hold more."""
        if (manifest.dtype, manifest.length) != (into.dtype.name, len(into)):
            raise BadResultError(
                f"{manifest.name} has the wrong shape: {manifest.length} {manifest.dtype} values "
                f"in place of {len(into)} {into.dtype.name}"
            )

        def receive(index: int, part: np.ndarray) -> None:
            name = f"{manifest.name}-{index}"
            data = self._retry(self._chunks.get, manifest.area, name, part.nbytes + HEADER_BYTES)
            try:
                values = safetensors.numpy.load(data)["values"]
            except (SafetensorError, KeyError, TypeError, ValueError):
                raise BadResultError(f"the chunk {name} is not readable") from None
            if (values.dtype, values.shape) != (part.dtype, part.shape):
                raise BadResultError(f"the chunk {name} has the wrong shape")
            part[:] = values

        if _each_chunk(into, receive, progress) != manifest.sha256:
            raise BadResultError(f"{manifest.name} has the wrong hash")


def _each_chunk(
    array: np.ndarray, move: Callable[[int, np.ndarray], None], progress: Progress | None
) -> str:
    """Move every chunk of the array, and return the SHA-256 of the chunks' SHA-256s."""
    length = CHUNK_BYTES // array.itemsize

    def one(index: int) -> bytes:
        part = array[index * length : (index + 1) * length]
        move(index, part)
        if progress:
            progress()
        return hashlib.sha256(part.data).digest()

    indexes = range(-(-len(array) // length))
    if len(indexes) <= 1:
        return hashlib.sha256(b"".join(map(one, indexes))).hexdigest()
    with ThreadPoolExecutor(STREAMS, "transfer") as streams:
        return hashlib.sha256(b"".join(streams.map(one, indexes))).hexdigest()
