"""The learning rate of each step."""

import math
from dataclasses import dataclass
from typing import Self

from cloud_agents.config import Settings


@dataclass(frozen=True)
class Schedule:
    """The rate rises to `peak` at step `warmup`, and falls to `floor` just after step `end`."""

    shape: str
    peak: float
    floor: float
    warmup: int
    end: int

    @classmethod
    def from_settings(cls, config: Settings, steps: int) -> Self:
        warmup = config.warmup_steps or math.ceil(config.warmup_ratio * steps)
        end = config.lr_decay_steps or steps
        return cls(config.lr_scheduler, config.peak_learning_rate, config.min_lr, warmup, end)

    def rate_at(self, step: int) -> float:
        """Return the learning rate of a step. Steps count from 1."""
        if step <= self.warmup:
            return self.peak * step / self.warmup
        if self.shape == "constant":
            return self.peak
        return self.floor + (self.peak - self.floor) * self.share_left(step)

    def share_left(self, step: int) -> float:
        """Return how much of the fall is left: 1 until it begins, and 0 at its end."""
        if step <= self.warmup or self.shape == "constant":
            return 1.0
        done = min(1.0, (step - 1 - self.warmup) / max(1, self.end - self.warmup))
        return 1 - done if self.shape == "linear" else (1 + math.cos(math.pi * done)) / 2
