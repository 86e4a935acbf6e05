"""Muon: a matrix moves along its momentum, with all of its singular values made about 1.

torch's own works in bfloat16 and one matrix at a time, which is slow on most CPUs.
"""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from cloud_agents.work.rows import in_parts

NEWTON_SCHULZ, ITERATIONS = (3.4445, -4.775, 2.0315), 5
ADAMS_RMS = 0.2  # So that Adam's learning rates hold for Muon too.
VALUES_AT_ONCE = 2**24


class Muon:
    """This optimizer stacks the matrices of each shape, so that one product serves them all."""

    def __init__(self, matrices: Mapping[str, Tensor], beta: float, decay: float) -> None:
        alike = defaultdict(list)
        for name, matrix in matrices.items():
            alike[matrix.shape].append(name)
        self._matrices, self._beta, self._decay = matrices, beta, decay
        self._stacks: list[tuple[Sequence[str], Tensor]] = []
        for shape, names in alike.items():
            for group in in_parts(names, max(1, VALUES_AT_ONCE // shape.numel())):
                self._stacks.append((group, matrices[names[0]].new_zeros(len(group), *shape)))

    def step(self, gradients: Mapping[str, Tensor], rate: float) -> None:
        for names, momentum in self._stacks:
            momentum.lerp_(torch.stack([gradients[name] for name in names]), 1 - self._beta)
            size = ADAMS_RMS * math.sqrt(max(momentum.shape[1:]))
            for name, direction in zip(names, orthogonal(momentum), strict=True):
                self._matrices[name].mul_(1 - rate * self._decay).sub_(direction, alpha=rate * size)


def orthogonal(stack: Tensor) -> Tensor:
    tall, (a, b, c) = stack.shape[1] > stack.shape[2], NEWTON_SCHULZ
    norms = stack.norm(dim=(1, 2), keepdim=True).clamp_min(1e-12)
    x: Tensor = (stack.mT if tall else stack) / norms
    for _ in range(ITERATIONS):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x.mT if tall else x
