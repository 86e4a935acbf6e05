"""How a batch is cut into leaves. It follows from the settings and the rows, never the agents."""

import math
from collections.abc import Sequence

import numpy as np

from cloud_agents.config import Settings

LEAST_TOKENS = 300  # A micro-batch of fewer wastes the device.
MOST_TOKENS = 4096  # In one pass, if its prefix cannot be shared after all.
MOST_LEAVES = 256
# Each level of the tree costs an agent a gradient's buffer, and all may have so many weights.
BUFFERED_WEIGHTS = 300_000_000
# Above this, an agent holds no such buffer. Each job is one leaf, and each leaf an upload.
MANY_WEIGHTS, LEAVES_OF_MANY_WEIGHTS = 100_000_000, 4


class LeafRule:
    """A rule says how many leaves a run's batches have. With `are_jobs`, each is a fixed job."""

    def __init__(self, config: Settings, trained_weights: int) -> None:
        self._config = config
        self.are_jobs = config.has_fixed_jobs or trained_weights > MANY_WEIGHTS
        self._most = min(MOST_LEAVES, 1 << min(64, BUFFERED_WEIGHTS // trained_weights))
        if self.are_jobs:
            self._most = max(config.jobs, LEAVES_OF_MANY_WEIGHTS)

    def count(self, micro_batches: int) -> int:
        """Return the leaves of a step that has so many micro-batches."""
        return self._config.jobs if self._config.has_fixed_jobs else min(micro_batches, self._most)

    def levels(self, leaves: int) -> int:
        """Return how many buffers a sum of so many leaves may need."""
        return 0 if self.are_jobs else (leaves - 1).bit_length()

    def cut(self, costs: Sequence[int], prefix: int, *, trains: bool = True) -> tuple[int, int]:
        """Return the number of leaves, and the most examples in one pass.

        `costs` are each example's tokens beyond the `prefix` that all share.
        """
        examples, usual = len(costs), self._config.BATCH_SIZE
        if size := self._config.batch_size:
            count = min(examples, math.ceil(max(examples, self._config.global_batch) / size))
        elif trains:
            count = _by_tokens(costs, prefix)
        else:  # Without gradients a pass needs little memory, and a small one takes as long.
            count = min(examples, max(2, math.ceil(examples / usual)))
        leaves = self.count(count) if trains else min(count, MOST_LEAVES)
        # A leaf of several micro-batches is not shared, so they need not be small.
        return leaves, size or max(math.ceil(examples / count), min(usual, -(-examples // leaves)))


def _by_tokens(costs: Sequence[int], prefix: int) -> int:
    """Return how many micro-batches leave each enough tokens, beside a prefix that each repeats."""
    count = max(2, sum(costs) // max(LEAST_TOKENS, 2 * prefix))
    if count < len(costs):  # Then halves of the tree are halves of the work.
        count = 1 << count.bit_length() - 1
    largest = max(1, MOST_TOKENS // (prefix + max(costs)))
    return min(len(costs), max(count, math.ceil(len(costs) / largest)))


def balance(lengths: np.ndarray, count: int) -> list[list[int]]:
    """Give each part equally many examples, give or take one, and about equally many tokens."""
    longest_first = np.argsort(-lengths, kind="stable")
    parts = [longest_first[start::count].copy() for start in range(min(count, len(lengths)))]
    loads = np.array([lengths[part].sum() for part in parts])
    for _ in lengths:
        ends = [int(loads.argmax()), int(loads.argmin())]
        heavy, light, gap = parts[ends[0]], parts[ends[1]], np.ptp(loads)
        if gap <= loads.max() / 200:
            break
        gaps = np.abs(gap - 2 * np.subtract.outer(lengths[heavy], lengths[light]))
        give, take = np.unravel_index(gaps.argmin(), gaps.shape)
        if gaps[give, take] >= gap:
            break
        heavy[give], light[take] = light[take], heavy[give]
        loads[ends] = lengths[heavy].sum(), lengths[light].sum()
    # Rows of like length then share a micro-batch, and need the least padding.
    return [sorted(part, key=lambda i: (-lengths[i], i)) for part in parts]
