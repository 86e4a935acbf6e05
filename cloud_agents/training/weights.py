"""The model as the coordinator has it: the masters, and the versions that agents start from."""

import copy
import math
from collections.abc import Iterable

from torch import Tensor

from cloud_agents.checkpoints.checkpoint import Checkpoint
from cloud_agents.engine.masters import Masters
from cloud_agents.errors import JobFailedError
from cloud_agents.tensor_ops import Flat, GradientSum, TensorOps
from cloud_agents.training.inputs import Inputs
from cloud_agents.transport import codecs
from cloud_agents.transport.vectors import Code, spans


class Model:
    """With compression, `current` follows the masters by coded deltas.

    What a delta leaves out stays in the gap between the two, and so goes into the next delta.
    Where rounds overlap, the one that is under way started from `previous`.
    """

    def __init__(self, inputs: Inputs, checkpoint: Checkpoint | None) -> None:
        self._config = config = inputs.config
        self._schedule = inputs.fingerprint.schedule
        self.codec = codecs.for_updates(config.compression)
        self.delta: Code | None = None

        def restored(tensors: dict[str, Tensor]) -> Flat:
            flat = Flat(inputs.source.layout)
            flat.fill(tensors)
            return flat

        def version(name: str) -> Flat:
            return restored(checkpoint.published[name]) if checkpoint else self.weights.clone()

        self.weights = restored(checkpoint.weights) if checkpoint else inputs.initial_weights()
        self.masters = Masters(self.weights, config)
        if checkpoint:
            # A copy lets go of the mapped file, whose space rotation could not otherwise free.
            self.masters.optimizer.torch.load_state_dict(copy.deepcopy(checkpoint.optimizer))
        self.current = self.weights if config.compression == "none" else version("current")
        self.previous = version("previous") if config.overlaps_rounds else None

    def published(self) -> dict[str, dict[str, Tensor]]:
        """What a checkpoint must hold beside the masters."""
        versions = {"current": self.current, "previous": self.previous}
        return {
            name: flat.named
            for name, flat in versions.items()
            if flat is not None and flat is not self.weights
        }

    def direction(
        self, sums: Iterable[tuple[Flat, int]], step: int
    ) -> tuple[dict[str, Tensor], float]:
        """The mean of the jobs' sums for each counted token, and its norm."""
        total, tokens = GradientSum(), 0
        for gradient, count in sums:
            total.add(gradient.named)
            tokens += count
        mean = total.divided_by(tokens)
        if not math.isfinite(norm := TensorOps.norm(mean)):
            raise JobFailedError(f"training diverged at step {step}: lower learning_rate")
        return mean, norm

    def apply(self, mean: dict[str, Tensor], norm: float, step: int) -> None:
        config = self._config
        if self.previous is not None:
            self.previous.values.copy_(self.current.values)
        if config.mode == "local":
            self.masters.optimizer.step(mean, self._outer_rate(step))
        else:
            TensorOps.gradient_clipping(mean, config.max_grad_norm, norm=norm, in_place=True)
            self.masters.optimizer.step(mean, self._schedule.rate_at(step))
        mean.clear()  # Its memory is needed for the delta.
        if self.current is not self.weights:
            self._follow_masters()

    def _outer_rate(self, step: int) -> float:
        """It falls as the inner rate does, to `outer_rate_end` of itself."""
        local, left = self._config.local, self._schedule.share_left(step)
        return local.outer_rate * (left + (1 - left) * local.outer_rate_end)

    def _follow_masters(self) -> None:
        self.delta = []
        for span in spans(len(self.weights)):
            gap = self.weights.read(span) - self.current.read(span)
            self.delta.append(code := self.codec.encode(gap))
            self.current.write(span, self.codec.decode(code, len(gap), gap.device), add=True)
