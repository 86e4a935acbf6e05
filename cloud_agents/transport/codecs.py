"""Codes for flat fp32 buckets. Each block of values shares a scale, and no code has any state."""

import torch
from torch import Tensor
from torch.nn import functional

from cloud_agents.jobs import CODE_BLOCKS, Coding, code_size

# Far above the subnormal numbers, which some devices take for zero.
SMALLEST_SCALE = 2.0**-100


class Codec:
    """This code changes nothing. `error` is a code's budget, as a share of a gradient's norm."""

    name: Coding = "none"
    bits: float = 32
    error: float = 0.0

    def size(self, length: int) -> int:
        return code_size(self.name, length)

    def encode(self, values: Tensor) -> Tensor:
        """Return the code as `size` bytes, on the values' device."""
        return values.view(torch.uint8)

    def decode(self, code: Tensor, length: int) -> Tensor:
        return code.view(torch.float32)


class BlockCodec(Codec):
    """A block code has the scales as bfloat16, then the values as multiples of them.

    A scale times a multiple is exact in fp32, so every device decodes the same bits.
    """

    def __init__(self, name: Coding, largest: int, error: float) -> None:
        self.name, self.largest, self.error = name, largest, error
        self.block, self.width = CODE_BLOCKS[name]
        self.bits = self.width + 16 / self.block

    def encode(self, values: Tensor) -> Tensor:
        if spare := -len(values) % self.block:
            values = functional.pad(values, (0, spare))
        blocks = values.view(-1, self.block)
        work = blocks.abs()
        peaks = work.amax(1, keepdim=True).mul_(1 / self.largest)
        scales = peaks.clamp_min_(SMALLEST_SCALE).bfloat16()
        multiples = self._narrow(torch.div(blocks, scales.float(), out=work))
        return torch.cat([part.view(-1).view(torch.uint8) for part in (scales, multiples)])

    def decode(self, code: Tensor, length: int) -> Tensor:
        blocks = -(-length // self.block)
        scales, multiples = code.tensor_split([2 * blocks])
        values = self._widen(multiples.view(blocks, -1))
        return values.mul_(scales.view(torch.bfloat16).float()[:, None]).view(-1)[:length]

    def _narrow(self, multiples: Tensor) -> Tensor:
        if self.width == 16:
            return multiples.half()
        whole = multiples.round_().clamp_(-self.largest, self.largest).to(torch.int8)
        if self.width == 8:
            return whole
        low, high = whole.add_(8).view(torch.uint8).chunk(2, dim=1)
        return low.add(high, alpha=16)

    def _widen(self, code: Tensor) -> Tensor:
        if self.width == 4:
            return torch.cat([code & 15, code >> 4], dim=1).float().sub_(8)
        return code.view(torch.float16 if self.width == 16 else torch.int8).float()


CODECS: dict[Coding, Codec] = {
    "none": Codec(),
    "fp16": BlockCodec("fp16", largest=2**14, error=3e-4),
    "int8": BlockCodec("int8", largest=127, error=0.02),
    "int4": BlockCodec("int4", largest=7, error=0.2),
}


def for_updates(compression: Coding) -> Codec:
    """Return the code for updates, which bear fewer bits, since each makes up for the last."""
    return CODECS["int4" if compression == "int8" else compression]
