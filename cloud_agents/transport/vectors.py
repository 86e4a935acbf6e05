"""A vector as buckets of a fixed number of values, each of which travels as one coded chunk."""

import threading

import numpy as np

from cloud_agents.jobs import Manifest
from cloud_agents.tensor_ops import Vector
from cloud_agents.transport.codecs import CODECS, Codec
from cloud_agents.transport.tensors import (
    CHUNK_BYTES,
    OnProgress,
    Tensors,
    hash_chunks,
    require_shape,
)

BUCKET = CHUNK_BYTES // 4

Code = list[np.ndarray]


def spans(length: int) -> list[slice]:
    return [slice(start, min(start + BUCKET, length)) for start in range(0, length, BUCKET)]


def size_of(manifest: Manifest) -> int:
    return CODECS[manifest.codec].size(manifest.length)


def hash_of(vector: Vector) -> str:
    """The hash that its manifest would have, uncoded."""
    parts = spans(len(vector))
    return hash_chunks(len(parts), lambda index: vector.read(parts[index]).cpu().numpy())


def round_trip(codec: Codec, vector: Vector) -> None:
    """Make it what a receiver would get."""
    for span in spans(len(vector)):
        _decode(codec, codec.encode(vector.read(span)), vector, span, add=False)


class Parcel:
    """A vector to send. A bucket is coded when a stream is free for it, so few are in memory."""

    def __init__(self, vector: Vector, codec: Codec, code: Code | None = None) -> None:
        self.size = codec.size(len(vector))
        self._vector, self._codec, self._spans = vector, codec, spans(len(vector))
        self._ready = dict(enumerate(code or []))
        self._uncoded = set(range(len(self._spans))) - self._ready.keys()
        self._lock = threading.Lock()

    def detach(self) -> None:
        """Code all that is left, from any thread, so that the vector may be written over."""
        with self._lock:
            for index in sorted(self._uncoded):
                self._encode(index)

    def send(
        self, tensors: Tensors, area: str, name: str, progress: OnProgress | None = None
    ) -> Manifest:
        try:
            digest = tensors.put_chunks(area, name, len(self._spans), self._take, progress)
        finally:
            self.discard()
        place = Manifest(area=area, name=name, dtype="float32", length=0, hash=digest)
        return place.but(length=len(self._vector), codec=self._codec.name)

    def discard(self) -> None:
        with self._lock:
            self._uncoded.clear()
            self._ready.clear()

    def _take(self, index: int) -> np.ndarray:
        with self._lock:
            if index in self._uncoded:
                self._encode(index)
            return self._ready.pop(index)

    def _encode(self, index: int) -> None:
        self._ready[index] = self._codec.encode(self._vector.read(self._spans[index]))
        self._uncoded.remove(index)


def receive(
    tensors: Tensors,
    manifest: Manifest,
    into: Vector,
    progress: OnProgress | None = None,
    *,
    add: bool = False,
    code: Code | None = None,
) -> None:
    """Decode each bucket as it comes, or from the `code` that `download` gave."""
    require_shape(manifest, "float32", len(into))
    codec, parts = CODECS[manifest.codec], spans(len(into))

    def take(index: int, chunk: np.ndarray) -> None:
        _decode(codec, chunk, into, parts[index], add)

    if code is None:
        tensors.get_chunks(manifest, len(parts), lambda i: _like(codec, parts[i]), take, progress)
    for index, chunk in enumerate(code or []):
        take(index, chunk)


def download(tensors: Tensors, manifest: Manifest, progress: OnProgress | None = None) -> Code:
    codec, parts = CODECS[manifest.codec], spans(manifest.length)
    code = [np.empty(0)] * len(parts)
    tensors.get_chunks(
        manifest, len(parts), lambda i: _like(codec, parts[i]), code.__setitem__, progress
    )
    return code


def _like(codec: Codec, span: slice) -> np.ndarray:
    return codec.empty(span.stop - span.start)


def _decode(codec: Codec, chunk: np.ndarray, into: Vector, span: slice, add: bool) -> None:
    into.write(span, codec.decode(chunk, span.stop - span.start, into.device), add=add)
