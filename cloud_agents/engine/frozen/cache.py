"""A file of a base's layers as the device takes them: converted, cast and quantised, once."""

import json
import logging
import math
import mmap
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from io import FileIO
from itertools import accumulate
from pathlib import Path
from typing import Self

import torch
from blake3 import blake3
from pydantic import BaseModel
from torch import Tensor

from cloud_agents.engine.frozen.tensor import Parts
from cloud_agents.errors import DiskError
from cloud_agents.system import machine
from cloud_agents.system.files import atomic_large_file
from cloud_agents.system.locks import waiting_for
from cloud_agents.tensor_ops import bytes_of

FOLDER, SUFFIX = "layers-v1", ".layers"
# A kernel's last bits may depend on an address. Allocators give multiples of this or of less.
TENSOR_ALIGNMENT = 512
LAYER_ALIGNMENT = 2**16  # Every system can map a file from there.
LENGTH_BYTES, HASH_BYTES, READ_BYTES = 8, 32, 2**22
READERS = 4  # One thread copies from the system's file cache more slowly than PCIe carries.

log = logging.getLogger(__name__)


class TensorEntry(BaseModel):
    """An entry says where a tensor begins within its layer."""

    start: int
    dtype: str
    shape: tuple[int, ...]

    def within(self, layer: Tensor) -> Tensor:
        dtype = getattr(torch, self.dtype)
        end = self.start + dtype.itemsize * math.prod(self.shape)
        return layer[self.start : end].view(dtype).view(self.shape)


class LayerSpan(BaseModel):
    """A span says where a layer lies in the file, and has each part of each of its weights."""

    start: int
    size: int = 0
    weights: dict[str, dict[str, TensorEntry]] = {}


class LayerCache:
    """The file has the layers, their spans as JSON, its length, and the hash of all that.

    It stays open, so deleting or replacing it does not disturb a run.
    """

    def __init__(self, path: Path, spans: list[LayerSpan]) -> None:
        self._files = [path.open("rb", buffering=0) for _ in range(READERS)]
        self._readers = ThreadPoolExecutor(READERS, "layers")
        self._spans, self._reading = spans, threading.Lock()
        for file in self._files:
            weakref.finalize(self, file.close)

    @classmethod
    def open(
        cls,
        path: Path,
        layers: Iterable[Iterable[tuple[str, Parts]]],
        progress: Callable[[], None],
    ) -> Self:
        """Open the file, and write it first from `layers` unless it is there and whole."""
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            with waiting_for(path.with_suffix(".lock"), "prepares the same base"):
                if (spans := _spans_if_whole(path, progress)) is None:
                    again = " again, since it is damaged" if path.exists() else ""
                    log.info("Writing the base's layers to %s%s.", path.parent, again)
                    path.unlink(missing_ok=True)
                    spans = _write(path, layers, progress)
                return cls(path, spans)
        except OSError as error:
            raise DiskError(
                f"cannot keep the base's layers in {path.parent}: {error.strerror or error}. "
                "Fix that, or set CLOUD_AGENTS_CACHE to another folder."
            ) from None

    def size(self, layer: int) -> int:
        return self._spans[layer].size

    def mapped(self, layer: int) -> Tensor:
        """Return a layer's bytes. They take memory only once read, and until the tensor is gone."""
        span, file = self._spans[layer], self._files[0]
        view = mmap.mmap(file.fileno(), span.size, access=mmap.ACCESS_COPY, offset=span.start)
        return torch.frombuffer(view, dtype=torch.uint8)

    def read(self, layer: int, into: Tensor) -> Tensor:
        """Fill a buffer of the host with a layer's bytes."""
        start, parts = self._spans[layer].start, into.tensor_split(READERS)
        starts = accumulate(map(len, parts), initial=start)
        with self._reading:
            list(self._readers.map(_fill, parts, self._files, starts))
        return into

    def parts(self, layer: int, name: str, data: Tensor) -> Parts:
        """Return a weight as views of its layer's bytes, wherever those are."""
        return {part: each.within(data) for part, each in self._spans[layer].weights[name].items()}


def _fill(buffer: Tensor, file: FileIO, start: int) -> None:
    rest = buffer.numpy().data
    file.seek(start)
    while rest:
        if not (count := file.readinto(rest)):
            raise DiskError(f"{file.name} was cut short. Start the agent again.")
        rest = rest[count:]


def cache_path(identity: Mapping[str, object]) -> Path:
    key = blake3(json.dumps(identity, sort_keys=True).encode()).hexdigest(16)
    return machine.cache_folder() / FOLDER / f"{key}{SUFFIX}"


def cached_files() -> Iterator[Path]:
    return iter(sorted((machine.cache_folder() / FOLDER).glob(f"{'[0-9a-f]' * 32}{SUFFIX}")))


def _write(
    path: Path, layers: Iterable[Iterable[tuple[str, Parts]]], progress: Callable[[], None]
) -> list[LayerSpan]:
    spans, digest = [], blake3()
    with atomic_large_file(path) as partial, partial.open("wb") as file:

        def append(data: bytes | memoryview, alignment: int = 1) -> int:
            for each in (bytes(-file.tell() % alignment), data):
                digest.update(each)
                file.write(each)
            return file.tell() - len(data)

        for layer in layers:
            spans.append(span := LayerSpan(start=append(b"", LAYER_ALIGNMENT)))
            for name, parts in layer:
                span.weights[name] = {
                    part: TensorEntry(
                        start=append(bytes_of(tensor), TENSOR_ALIGNMENT) - span.start,
                        dtype=str(tensor.dtype).removeprefix("torch."),
                        shape=tuple(tensor.shape),
                    )
                    for part, tensor in parts.items()
                }
                del parts  # The next weight needs its memory.
            span.size = append(b"", TENSOR_ALIGNMENT) - span.start
            machine.release_freed_memory()
            progress()
        append(index := json.dumps([span.model_dump() for span in spans]).encode())
        append(len(index).to_bytes(LENGTH_BYTES, "little"))
        file.write(digest.digest())
    return spans


def _spans_if_whole(path: Path, progress: Callable[[], None]) -> list[LayerSpan] | None:
    with suppress(FileNotFoundError), path.open("rb") as file:
        digest, end = blake3(), path.stat().st_size - HASH_BYTES
        for start in range(0, end, READ_BYTES):
            digest.update(file.read(min(READ_BYTES, end - start)))
            progress()
        if file.read() == digest.digest():
            file.seek(end - LENGTH_BYTES)
            length = int.from_bytes(file.read(LENGTH_BYTES), "little")
            file.seek(end - LENGTH_BYTES - length)
            return list(map(LayerSpan.model_validate, json.loads(file.read(length))))
    return None
