"""How fast a run goes, by its recent steps."""

from collections import deque
from collections.abc import Mapping
from itertools import pairwise
from statistics import fmean, median
from typing import Any

RECENT_STEPS = 64


class Pace:
    """Times a run's recent steps. One thread may tell it metrics while another asks."""

    def __init__(self) -> None:
        self._recent: deque[tuple[float, int]] = deque(maxlen=RECENT_STEPS)

    def update(self, line: Mapping[str, Any]) -> None:
        if "loss" in line or not self._recent:  # The first evaluation's end starts the clock.
            self._recent.append((line["elapsed"], line.get("tokens", 0)))

    @property
    def step_seconds(self) -> float:
        """Return the median, which one wait for agents does not move. It is 0 until it is known."""
        times = [later - earlier for (earlier, _), (later, _) in pairwise(list(self._recent))]
        return median(times or [0.0])

    @property
    def tokens_per_second(self) -> float:
        """Return the rate of the tokens that count in the loss, or 0 until it is known."""
        return self.step_tokens / seconds if (seconds := self.step_seconds) else 0.0

    @property
    def step_tokens(self) -> float:
        return fmean([tokens for _, tokens in list(self._recent)[1:]] or [0])
