"""Giving a model that has no weights its frozen base, one tensor at a time."""

import logging
import math
from collections.abc import Callable, Iterator
from functools import cached_property, partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from cloud_agents.engine import devices, nf4
from cloud_agents.engine.base_reader import BaseReader
from cloud_agents.engine.frozen.cache import LayerCache, cache_path
from cloud_agents.engine.frozen.layers import Layer, Weight, layers_of, weights_of
from cloud_agents.engine.frozen.stream import LayerStream
from cloud_agents.engine.frozen.tensor import FrozenTensor, Parts, WeightSource
from cloud_agents.errors import DiskError
from cloud_agents.jobs import Recipe
from cloud_agents.system import machine

log = logging.getLogger(__name__)


class FrozenBase:
    """The first `kept` of its layers lie on the device, and the others are streamed.

    A base in NF4 or a streamed one comes from the layer cache, and any other from its own files.
    `progress` is called for each layer that is written or streamed.
    """

    def __init__(
        self, model: Any, recipe: Recipe, reader: BaseReader, device: torch.device
    ) -> None:
        self._recipe, self._reader, self._device = recipe, reader, device
        self.progress: Callable[[], None] = lambda: None
        if recipe.quantised:
            nf4.require_kernels(device)
        weights = weights_of(model, recipe.quantised, devices.stored_dtype(recipe, device))
        stored = [each for each in weights if each.is_streamable and reader.has(each.name)]
        self.layers, self.kept = layers_of(model, stored, recipe), 0
        self._uses_cache, self._has_disk = bool(recipe.quantised), True
        streamable = set(map(id, stored))
        for weight in weights:
            if id(weight) not in streamable:
                weight.put(self._unstreamable(weight))

    @property
    def can_shrink(self) -> bool:
        return self.kept > 0 and self._has_disk

    def shrink(self) -> None:
        """Keep fewer layers, unless the disk has no room for their cache."""
        try:
            self.keep(self._fewer_than(self.kept))
        except DiskError as error:
            log.warning("%s", error)
            self._has_disk = False

    def keep(self, count: int | None = None) -> None:
        """Have so many layers on the device, by default all, or fewer if it runs out of memory."""
        count = len(self.layers) if count is None else min(count, len(self.layers))
        with machine.keeping_no_large_blocks():
            while not self._try_to_keep(count):
                count = max(self.kept, self._fewer_than(count))
        self.kept = count
        machine.release_freed_memory()

    def _fewer_than(self, count: int) -> int:
        return max(0, count - math.ceil(len(self.layers) / 8))

    def _try_to_keep(self, count: int) -> bool:
        if count < len(self.layers):
            self._stream(range(count, len(self.layers)))
        try:  # The largest come first, while there is still room to convert them.
            for index in sorted(range(self.kept, count), key=lambda n: -self.layers[n].size):
                self._load(index)
        except RuntimeError as error:
            if not devices.is_out_of_memory(error):
                raise
            return False
        return True

    def _stream(self, indices: range) -> None:
        cache, self._uses_cache = self._cache, True
        stream = LayerStream(cache, self._device, lambda: self.progress())

        def fetched(index: int, name: str) -> Parts:
            return cache.parts(index, name, stream.fetch(index))

        def on_host(index: int, name: str) -> Tensor:
            return cache.parts(index, name, cache.mapped(index))["values"]

        for index in indices:
            for weight in self.layers[index].weights:
                place = index, weight.name
                weight.put(self._frozen(weight, partial(fetched, *place), partial(on_host, *place)))

    def _load(self, index: int) -> None:
        layer = self.layers[index]
        if not self._uses_cache:
            for weight in layer.weights:
                weight.put(nn.Parameter(self._read(weight), requires_grad=False))
            return
        data = self._cache.mapped(index).to(self._device)
        for weight in layer.weights:
            parts = self._cache.parts(index, weight.name, data)
            if weight.in_nf4:
                weight.put(self._frozen(weight, partial(dict, parts)))
            else:  # Without `data`, autograd would take a write to one view for a write to all.
                weight.put(nn.Parameter(parts["values"].data, requires_grad=False))

    def _frozen(
        self, weight: Weight, parts: Callable[[], Parts], table: Callable[[], Tensor] | None = None
    ) -> FrozenTensor:
        turned = weight.in_nf4 and nf4.is_transposed(self._reader.model, weight.name)
        shape = weight.shape[::-1] if turned else weight.shape
        outline = torch.empty(shape, dtype=weight.dtype, device="meta")
        source = WeightSource(shape, weight.in_nf4, parts, table)
        return FrozenTensor(source, outline.T if turned else outline, self._device)

    def _unstreamable(self, weight: Weight) -> Tensor:
        """Return a small tensor on the device. A trained one gets its memory from the strategy."""
        own = weight.tensor
        if own.requires_grad:
            return nn.Parameter(torch.zeros((), device=self._device).expand(weight.shape))
        if self._reader.has(weight.name):
            values = self._read(weight)
        else:
            values = torch.zeros(weight.shape, dtype=own.dtype) if own.is_meta else own
            values = values.to(self._device)
        is_parameter = isinstance(own, nn.Parameter)
        return nn.Parameter(values, requires_grad=False) if is_parameter else values

    def _read(self, weight: Weight) -> Tensor:
        values = self._reader.find(weight.name).read().contiguous()
        return values.to(self._device, weight.dtype, copy=True)

    @cached_property
    def _cache(self) -> LayerCache:
        def converted(layer: Layer) -> Iterator[tuple[str, Parts]]:
            for weight in layer.weights:
                if weight.in_nf4:
                    yield weight.name, self._reader.code(weight.name)
                else:
                    stored = self._reader.find(weight.name)
                    yield weight.name, {"values": stored.read().to(weight.dtype)}

        path, threads = path_of(self._recipe, self.layers), torch.get_num_threads()
        torch.set_num_threads(machine.cores())  # They change no bit of a code.
        try:
            return LayerCache.open(path, map(converted, self.layers), self.progress)
        finally:
            torch.set_num_threads(threads)


def path_of(recipe: Recipe, layers: list[Layer]) -> Path:
    """Return the cache's file. Its name follows from all that decides its bytes."""
    assert recipe.base
    weights = [[(w.name, w.shape, str(w.dtype), w.in_nf4) for w in each.weights] for each in layers]
    libraries = ["transformers", *(["bitsandbytes"] if recipe.quantization == "nf4" else [])]
    versions = {name: version(name) for name in libraries}
    return cache_path({"base": recipe.base.sha256, "weights": weights, **versions})
