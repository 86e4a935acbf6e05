"""By which figure of an evaluation one model is better than another."""

import math
from collections.abc import Mapping
from typing import NamedTuple

LOSS = "eval_loss"
CRITERION_KEYS = {"metric_for_best_model", "greater_is_better"}


class Criterion(NamedTuple):
    metric: str = LOSS
    greater_is_better: bool = False

    def value(self, loss: float | None, scores: Mapping[str, float]) -> float | None:
        return loss if self.metric == LOSS else scores.get(self.metric)

    def sort_key(self, loss: float | None, scores: Mapping[str, float]) -> tuple[float, float]:
        """Return what is greater for a better model. Of equal scores, the lower loss wins."""
        if loss is None or (value := self.value(loss, scores)) is None:
            return -math.inf, -math.inf
        return value if self.greater_is_better else -value, -loss

    def __str__(self) -> str:
        return f"the {'highest' if self.greater_is_better else 'lowest'} {self.metric}"
