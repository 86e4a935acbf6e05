"""Adding up a node of the tree. An agent and the coordinator both do it with this one class."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from cloud_agents.engine.replica import Engine
from cloud_agents.jobs import Layout
from cloud_agents.tensor_ops import Flat, TensorOps, Vector
from cloud_agents.transport.codecs import Codec
from cloud_agents.transport.vectors import CPU, spans
from cloud_agents.work.kinds import KINDS, Progress
from cloud_agents.work.request import Output, Request
from cloud_agents.work.tree import halves


class RoundedGradient(NamedTuple):
    """This gradient has not travelled, and is read as if it had: through its codec, once."""

    vector: Vector
    codec: Codec

    def items(self) -> Iterator[tuple[int, Tensor]]:
        for index, span in enumerate(spans(len(self.vector))):
            values = self.vector.read(span)
            yield index, self.codec.decode(self.codec.encode(values), len(values))


class TreeSum:
    """A tree sum holds one buffer for each level that it has needed, and uses it again."""

    def __init__(self, layout: Layout, codec: Codec, device: torch.device = CPU) -> None:
        self.codec, self._layout, self._device = codec, layout, device
        self._buffers: dict[int, Flat] = {}

    def buffer(self, level: int = 0) -> Flat:
        if level not in self._buffers:
            self._buffers[level] = Flat(self._layout, self._device)
        return self._buffers[level]

    def add_up(
        self, node: range, given: Callable[[range], Output | None], level: int = 0
    ) -> Output:
        """Return a node's output. `given` returns that of any node which is not to be split."""
        if output := given(node):
            return output
        total: dict[int, Tensor] = {}
        outputs = []
        for side, half in enumerate(halves(node)):
            outputs.append(output := self.add_up(half, given, level + side))
            if output.gradient:
                TensorOps.accumulate(total, output.gradient, buckets_of(self.buffer(level)))
        left, right = outputs
        gradient = RoundedGradient(self.buffer(level), self.codec) if total else None
        return Output(left.outcome + right.outcome, [*left.rows, *right.rows], gradient)

    def compute(self, engine: Engine, request: Request, node: range, progress: Progress) -> Output:
        """Compute a node leaf by leaf. A group of devices takes it whole, and sums in its way."""

        def computed(part: range) -> Output | None:
            if len(part) > 1 and not engine.profile.parallel:
                return None
            output = engine.perform(request.merged(part), progress)
            if KINDS[request.job_type].has_gradient:
                return output._replace(gradient=RoundedGradient(engine.gradients, self.codec))
            return output

        return self.add_up(node, computed)


def buckets_of(flat: Flat) -> dict[int, Tensor]:
    return dict(enumerate(map(flat.read, spans(len(flat)))))
