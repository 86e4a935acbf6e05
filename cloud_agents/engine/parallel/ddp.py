"""Every rank has the whole model and some of a job's rows."""

import math
from collections import Counter
from collections.abc import Callable, Sequence

import torch
import torch.distributed as dist

from cloud_agents.engine import devices
from cloud_agents.engine.batch import TokenRow
from cloud_agents.engine.network import Network
from cloud_agents.engine.parallel.rank import Rank

BUCKET = 2**23
FP16_TOP = 2**15


class DataParallel(Rank):
    def _skeleton(self, device: torch.device) -> Network:
        recipe = self._spec.recipe
        return Network.build(recipe, self._spec.base, dtype=devices.stored_dtype(recipe, device))

    def _owns(self, name: str) -> bool:
        return self.rank == 0

    def _run(
        self, batches: list[Sequence[TokenRow]], scale: float, progress: Callable[[], None]
    ) -> Counter[str]:
        own = super()._run([rows for rows in self._own_rows(batches) if rows], scale, progress)
        for bucket in self.gradients.values.split(BUCKET) if self._training else ():
            if self._spec.options.reduce_fp16:
                self._reduce_in_fp16(bucket)
            else:
                dist.all_reduce(bucket)
        return self._total_losses(own)

    def _reduce_in_fp16(self, bucket: torch.Tensor) -> None:
        """Scaled by a power of two, so that the sum neither overflows nor vanishes."""
        (bound,) = self._total(float(bucket.abs().max()))
        scale = 2.0 ** min(100, -math.frexp(bound / FP16_TOP)[1])
        dist.all_reduce(halves := bucket.mul_(scale).half())
        bucket.copy_(halves).div_(scale)
