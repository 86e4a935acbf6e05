"""How an agent's owner wants its devices used."""

from dataclasses import dataclass
from typing import Literal

StrategyName = Literal["ddp", "fsdp", "pipeline"]


@dataclass(frozen=True)
class GroupOptions:
    """These options set up a group. With `micro_batches="auto"`, a pipeline follows its advice."""

    devices: int = 1
    parallel: StrategyName | Literal["auto"] = "auto"
    reduce_fp16: bool = False
    offload: bool = False
    micro_batches: int | Literal["auto"] | None = None

    @property
    def is_group(self) -> bool:
        return self.devices > 1 or self.parallel != "auto" or self.offload

    def __str__(self) -> str:
        """Name the strategy, with those of its options that change a gradient's bits."""
        if self.parallel == "ddp" and self.reduce_fp16:
            return "ddp in fp16"
        if self.parallel == "pipeline" and self.micro_batches:
            return f"pipeline of {self.micro_batches} micro-batches"
        return f"{self.parallel} with offload" if self.offload else self.parallel
