"""What a device has turned out not to be able to do."""

from dataclasses import dataclass, field
from typing import Literal, Self

import torch
from torch import nn

from cloud_agents.engine import devices
from cloud_agents.engine.logits import WholeLogitsError
from cloud_agents.engine.network import Network

# These keep activations, next to nothing, and a key-value cache. So each fits another batch.
Activity = Literal["training", "evaluation", "generation"]


@dataclass
class Limits:
    """`max_sizes` has the most examples in one pass, for each activity where more did not fit."""

    max_sizes: dict[Activity, int] = field(default_factory=dict)
    deterministic: bool = True

    @classmethod
    def for_network(cls, network: Network, device: torch.device) -> Self:
        """Apple's GPUs add an embedding's gradients in no fixed order, and raise no error."""
        tables = (module for module in network.model.modules() if isinstance(module, nn.Embedding))
        is_trained = any(table.weight.requires_grad for table in tables)
        is_adapted = any("embed" in name or "tokens" in name for name in network.trained())
        return cls(deterministic=device.type != "mps" or not (is_trained or is_adapted))

    def fitting(self, activity: Activity, size: int) -> int:
        return min(size, self.max_sizes.get(activity, size))

    def tighten(self, error: Exception, activity: Activity, size: int) -> bool:
        """Learn from a micro-batch's error, and return whether another try is worthwhile."""
        if isinstance(error, WholeLogitsError):
            return True  # The network has taken note.
        if devices.is_out_of_memory(error) and (size := self.fitting(activity, size)) > 1:
            self.max_sizes[activity] = size // 2
        elif "deterministic implementation" in str(error) and self.deterministic:
            self.deterministic = False
        else:
            return False
        return True

    def inexact(self, device: torch.device, activity: Activity = "training") -> str | None:
        """Return why a device without these limits may get other bits."""
        if activity in self.max_sizes:
            return f"an agent ran out of memory in {activity} and split its micro-batches"
        if not self.deterministic:
            return f"the model needs a kernel that is not deterministic on {device.type}"
        return None
