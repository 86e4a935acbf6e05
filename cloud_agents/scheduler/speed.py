"""What is known of an agent's speed, from its last jobs."""

import statistics
from collections import defaultdict, deque

from cloud_agents.jobs import JobType

SAMPLES = 3
# A change by this factor is believed at once, if it has lasted for so many seconds.
REAL_CHANGE, LONG_SECONDS = 1.5, 1.0


class MovingMedian:
    """Holds the median of the last samples, so that one hiccup does not move it."""

    def __init__(self) -> None:
        self.value = 0.0
        self._samples: deque[float] = deque(maxlen=SAMPLES)

    def add(self, seconds: float, amount: float = 1) -> None:
        """Take in that this amount of work took so long."""
        expected = self.value * amount
        if max(seconds, expected) > max(LONG_SECONDS, REAL_CHANGE * min(seconds, expected)):
            self._samples.clear()
        self._samples.append(seconds / amount)
        self.value = statistics.median_low(self._samples)


class Speed:
    """These are an agent's seconds: for a token of each kind of job, and for each transfer.

    `fetch` is for a new version and `send` for a gradient. `lag` is for a job's documents.
    """

    def __init__(self) -> None:
        self.paces: dict[JobType, MovingMedian] = defaultdict(MovingMedian)
        self.fetch, self.send, self.lag = MovingMedian(), MovingMedian(), MovingMedian()
        self.byte_down, self.byte_up = MovingMedian(), MovingMedian()  # Only for people to see.

    def pace(self, kind: JobType) -> float | None:
        return estimate.value if (estimate := self.paces.get(kind)) else None
