"""Weights and gradients in the host's memory, coded in buckets of which each is one chunk."""

import math
from collections.abc import Iterator
from typing import Self

import numpy as np
import torch
from torch import Tensor

from cloud_agents.errors import DivergedError
from cloud_agents.jobs import Manifest
from cloud_agents.tensor_ops import Flat, Vector, copy
from cloud_agents.transport.chunks import CHUNK_BYTES, Blob
from cloud_agents.transport.codecs import CODECS, Codec
from cloud_agents.transport.staging import to_device, to_host
from cloud_agents.transport.tensors import (
    HostBuffer,
    OnProgress,
    StagingBuffer,
    Tensors,
    bytes_in,
    hash_chunks,
    require_shape,
)

BUCKET = CHUNK_BYTES // 4
CPU = torch.device("cpu")


def spans(length: int) -> list[slice]:
    return [slice(start, min(start + BUCKET, length)) for start in range(0, length, BUCKET)]


def hash_of(vector: Vector) -> str:
    """Return the hash that its manifest would have, uncoded. Only this thread reads the vector."""
    parts = spans(len(vector))
    return hash_chunks(
        len(parts), lambda index: bytes_in(vector.read(parts[index]).cpu().numpy()), streams=1
    )


def publish(
    tensors: Tensors, area: str, name: str, code: memoryview, length: int, codec: Codec
) -> Manifest:
    """Store a version of the weights or a delta, from the coordinator's own memory."""
    blob = _blob(area, name, length, codec)
    return _manifest(blob, length, codec, tensors.publish(blob, code))


def publish_weights(tensors: Tensors, area: str, name: str, weights: Flat) -> Manifest:
    values = bytes_in(weights.values.numpy())
    return publish(tensors, area, name, values, len(weights), CODECS["none"])


class CodedVector:
    """This is a vector as it travels.

    Its buffer is the mapped store's own, or one that a transfer uses.
    """

    def __init__(self, blob: Blob, length: int, codec: Codec, buffer: HostBuffer) -> None:
        self.length, self.codec, self.buffer, self._blob = length, codec, buffer, blob

    @classmethod
    def empty(cls, length: int, codec: Codec) -> Self:
        """Make one that belongs to no store."""
        blob = _blob("", "", length, codec)
        return cls(blob, length, codec, StagingBuffer(blob.size, {}))

    @classmethod
    def reserve(cls, tensors: Tensors, area: str, name: str, length: int, codec: Codec) -> Self:
        """Make one to `encode` into and then `send`."""
        blob = _blob(area, name, length, codec)
        return cls(blob, length, codec, tensors.reserve(blob))

    @classmethod
    def fetch(
        cls,
        tensors: Tensors,
        manifest: Manifest,
        length: int,
        progress: OnProgress | None = None,
        *,
        must_be_finite: bool = False,
    ) -> Self:
        """Get one whole and checked. The caller gives its length, which no manifest can raise."""
        require_shape(manifest, "float32", length)
        codec, parts = CODECS[manifest.codec], spans(length)

        def require_finite(index: int, chunk: memoryview) -> None:
            values = codec.decode(torch.from_numpy(np.asarray(chunk)), _width(parts[index]))
            if not np.isfinite(values.numpy()).all():
                raise DivergedError("the gradient is not finite")

        blob = _blob(manifest.area, manifest.name, length, codec)
        inspect = require_finite if must_be_finite else None
        return cls(blob, length, codec, tensors.fetch(blob, manifest.hash, progress, inspect))

    def encode(self, vector: Vector) -> Self:
        codes = to_host(self.codec.encode(vector.read(span)) for span in spans(self.length))
        for made, (_, code) in zip(codes, self._chunks(), strict=True):
            copy(made, torch.from_numpy(code))
        return self

    def encode_gap(self, target: Vector, follower: Vector) -> Self:
        """Encode what `follower` lacks of `target`, and move it by just what a receiver gets."""
        for span, code in self._chunks():
            copy(self.codec.encode(target.read(span) - follower.read(span)), torch.from_numpy(code))
            follower.write(span, self._decoded(span, code), add=True)
        return self

    def send(self, tensors: Tensors, progress: OnProgress | None = None) -> Manifest:
        digest = tensors.send(self._blob, self.buffer, progress)
        return _manifest(self._blob, self.length, self.codec, digest)

    def decode_into(self, vector: Vector, *, add: bool = False) -> None:
        for span, code in self._chunks():
            vector.write(span, self._decoded(span, code, vector.device), add=add)
        self.buffer.confirm()

    def items(self) -> Iterator[tuple[int, Tensor]]:
        """Yield the buckets by their numbers, for a sum, and then give the buffer up."""
        yield from enumerate(self._buckets())
        self.buffer.confirm()
        self.buffer.release()

    @property
    def coding_error(self) -> float:
        return self.codec.error

    def norm(self) -> float:
        return math.hypot(*(float(values.norm()) for values in self._buckets()))

    def distance(self, other: Self) -> float:
        pairs = zip(self._buckets(), other._buckets(), strict=True)
        return math.hypot(*(float(torch.dist(*pair)) for pair in pairs))

    def equals(self, other: Self) -> bool:
        pairs = zip(self._buckets(), other._buckets(), strict=True)
        return all(torch.equal(*pair) for pair in pairs)

    def _buckets(self) -> Iterator[Tensor]:
        return (self._decoded(span, code) for span, code in self._chunks())

    def _decoded(self, span: slice, code: np.ndarray, device: torch.device = CPU) -> Tensor:
        return self.codec.decode(to_device(code, device), _width(span))

    def _chunks(self) -> Iterator[tuple[slice, np.ndarray]]:
        for index, span in enumerate(spans(self.length)):
            yield span, np.asarray(self.buffer.data[place := self._blob.span(index)])
            self.buffer.done_with(place)


def _blob(area: str, name: str, length: int, codec: Codec) -> Blob:
    dtype = "float32" if codec.name == "none" else "uint8"
    return Blob(area, name, codec.size(length), codec.size(BUCKET), dtype, recurring=True)


def _manifest(blob: Blob, length: int, codec: Codec, digest: str | None) -> Manifest:
    place = Manifest(area=blob.area, name=blob.name, dtype="float32", length=length, hash=digest)
    return place.replace(codec=codec.name)


def _width(span: slice) -> int:
    return int(span.stop - span.start)
