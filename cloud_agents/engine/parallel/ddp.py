"""The `ddp` strategy, for a model that fits on each device."""

import math
from collections import Counter
from collections.abc import Sequence

import torch
import torch.distributed as dist

from cloud_agents.engine.batch import MicroBatch
from cloud_agents.engine.network import Network
from cloud_agents.engine.parallel.rank import ReplicaSpec, all_losses, all_sum, own_share
from cloud_agents.engine.strategy import PassRunner, SingleDevice

BUCKET = 2**23
FP16_TOP = 2**15


class DataParallel(SingleDevice):
    """Every rank has the whole model and some of a job's rows."""

    can_retry = False
    total = staticmethod(all_sum)

    def __init__(self, spec: ReplicaSpec, network: Network, device: torch.device) -> None:
        super().__init__(network, device)
        self._reduce = _all_reduce_in_fp16 if spec.options.reduce_fp16 else dist.all_reduce
        if dist.get_rank() > 0:
            self.parameters.owned = ()

    def run(self, runner: PassRunner, batches: Sequence[MicroBatch]) -> Counter[str]:
        own = super().run(runner, [batch for batch in own_share(runner, batches) if batch])
        if runner.train:
            for bucket in self.parameters.flat_gradients.values.split(BUCKET):
                self._reduce(bucket)
        return all_losses(own)


def _all_reduce_in_fp16(bucket: torch.Tensor) -> None:
    """Sum the bucket in fp16, scaled by a power of two against overflow and underflow."""
    bound = all_sum(float(bucket.abs().max()))
    scale = 2.0 ** min(100, -math.frexp(bound / FP16_TOP)[1])
    dist.all_reduce(halves := bucket.mul_(scale).half())
    bucket.copy_(halves).div_(scale)
