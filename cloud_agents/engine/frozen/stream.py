"""Bringing layers from their file to the device, each while the one before it computes.

The system keeps as much of the file in the host's memory as fits, and reads the rest from disk.
"""

import mmap
from collections.abc import Callable
from concurrent.futures import Executor, ThreadPoolExecutor

import torch
from torch import Tensor

from cloud_agents.engine.frozen.cache import LayerCache
from cloud_agents.transport.staging import Upload, is_discrete


class LayerTransfer:
    """A transfer is a layer on its way: a thread reads it, and a copy stream takes it to a GPU."""

    def __init__(
        self, cache: LayerCache, layer: int, device: torch.device, reader: Executor
    ) -> None:
        self._device = device
        self._upload: Upload | None = None
        if is_discrete(device):
            pinned = torch.empty(cache.size(layer), dtype=torch.uint8, pin_memory=True)
            self._read = reader.submit(cache.read, layer, pinned)
        else:
            self._read = reader.submit(_paged_in, cache.mapped(layer))

    @property
    def is_sent(self) -> bool:
        return self._upload is not None

    def send(self) -> Upload:
        self._upload = self._upload or Upload(self._read.result(), self._device)
        return self._upload

    def cancel(self) -> None:
        if not self._read.cancel():
            self._read.exception()  # Until its end, a read holds its buffer.


def _paged_in(mapped: Tensor) -> Tensor:
    mapped.numpy()[:: mmap.PAGESIZE].max()
    return mapped


class LayerStream:
    """A stream has the layer in use on the device, and the next one arriving.

    It learns their order from the passes: forward, backward, or round and round as in generation.
    A wrong guess only costs time. `progress` is called for each layer.
    """

    def __init__(
        self, cache: LayerCache, device: torch.device, progress: Callable[[], None]
    ) -> None:
        self._cache, self._device, self._progress = cache, device, progress
        self._reader = ThreadPoolExecutor(1, "layers")
        self._transfers: dict[int, LayerTransfer] = {}
        self._last_two = -1, -1
        self._after: dict[tuple[int, int], int] = {}
        self._in_use: tuple[int, Tensor] | None = None

    def fetch(self, layer: int) -> Tensor:
        """Return the layer's bytes on the device."""
        if not (self._in_use and self._in_use[0] == layer):
            self._in_use = None
            self._progress()
            self._after[self._last_two] = layer
            self._last_two = self._last_two[1], layer
            self._in_use = layer, self._begin(self._expected())
        return self._in_use[1]

    def _expected(self) -> list[int]:
        """Return this layer and the next. For a GPU, the one after that is being read meanwhile."""
        order = list(self._last_two)
        for _ in range(2 if is_discrete(self._device) else 1):
            if (following := self._after.get((order[-2], order[-1]))) is not None:
                order.append(following)
        return order[1:]

    def _begin(self, layers: list[int]) -> Tensor:
        for layer in self._transfers.keys() - layers[:2]:
            if layer not in layers or self._transfers[layer].is_sent:
                self._transfers.pop(layer).cancel()
        for layer in layers:
            if layer not in self._transfers:
                self._transfers[layer] = LayerTransfer(
                    self._cache, layer, self._device, self._reader
                )
        for layer in layers[: 2 if is_discrete(self._device) else 1]:
            self._transfers[layer].send()
        return self._transfers[layers[0]].send().wait()
