"""What a device has turned out not to be able to do."""

from dataclasses import dataclass

import torch

OUT_OF_MEMORY = ("out of memory", "can't allocate memory", "not enough memory")


@dataclass
class Limits:
    """Limits record what a device has turned out not to be able to do.

    `max_size` is the most examples in one pass, once more did not fit.
    """

    max_size: int | None = None
    deterministic: bool = True

    def tighten(self, error: Exception, size: int) -> bool:
        """Learn from a micro-batch's error, and return whether another try is worthwhile."""
        full = isinstance(error, MemoryError) or any(text in str(error) for text in OUT_OF_MEMORY)
        if full and (size := self.max_size or size) > 1:
            self.max_size = size // 2
        elif "deterministic implementation" in str(error) and self.deterministic:
            self.deterministic = False
        else:
            return False
        return True

    def inexact(self, device: torch.device) -> str | None:
        """Return why a device without these limits may get other bits."""
        if self.max_size:
            return "an agent ran out of memory and split its micro-batches"
        if not self.deterministic:
            return f"the model needs a kernel that is not deterministic on {device.type}"
        return None
