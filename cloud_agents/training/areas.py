"""The life of a term's tensor areas. Space comes back by dropping one whole."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial

from cloud_agents.checkpoints.term import Term
from cloud_agents.config import Settings
from cloud_agents.errors import StoreError
from cloud_agents.transport.codecs import for_updates

# A database costs 40 ms to make and drop. A folder costs nothing, and if it goes early its
# pages are used again and never reach the disk.
AREA_BYTES = dict.fromkeys(["couchdb", "s3"], 256 * 2**20)
AREA_BYTES |= dict.fromkeys(["mapped", "gateway", "folder"], 16 * 2**20)
LEAST_BYTES = 2**20  # Small blobs count as this, since the gateway lists an area at each upload.
# So a joiner downloads at most three times the weights.
DELTAS_IN_FULL_STATES = 2


class Areas:
    """A version's weights, and the rows and results of its jobs, all lie in one area."""

    def __init__(
        self, term: Term, config: Settings, weights: int, in_use: Callable[[], set[str]]
    ) -> None:
        client, self._clock, self._halt = term.client, term.clock, term.halt
        self._tensors, self._pool, self._term = client.tensors, client.pool, client.term
        self._tensors_without_retries, self._in_use = client.without_retries().tensors, in_use
        if config.compression == "none":
            each = max(LEAST_BYTES, 4 * weights) * (1 + config.jobs)
            versions = AREA_BYTES[self._term.tensor_store] // each
        else:
            versions = int(DELTAS_IN_FULL_STATES * 32 / for_updates(config.compression).bits)
        self._versions_per_area = max(1, versions)
        # The area before has deltas for an agent that lags, and the start of an overlapping round.
        self._kept = 2 if config.compression != "none" or config.overlaps_rounds else 1
        self._room = self._made = 0
        self._live: list[str] = []

    def drop_earlier_terms(self) -> None:
        """Drop their areas, but never a later term's: a leader does not know when it is late."""
        for area in self._tensors.areas(f"{self._pool.name}-"):
            term = self._pool.term_of_area(area)
            if term is not None and term < self._term.term:
                self._tensors.drop_area(area)

    def for_version(self, *, alone: bool = False) -> str:
        """Return the next version's area. Those not in use go first, to lend it their buffers."""
        if alone or not self._room:
            self._made += 1
            self._live.append(self.create(str(self._made)))
            self._room = self._versions_per_area
        self._room -= 1
        if old := self._live[: -self._kept]:
            for area in sorted(set(old) - self._in_use()):
                self._drop(area)
        return self._live[-1]

    def create(self, label: str) -> str:
        self._tensors.create_area(area := self._name(label))
        return area

    def close(self) -> None:
        """Keep the last version for whoever asks. If the store is away, the next term tidies."""
        self._tensors.release_buffers()
        with suppress(StoreError):
            for area in self._tensors_without_retries.areas(self._name("")):
                if area not in self._live[-1:]:
                    self._tensors_without_retries.drop_area(area)

    def _drop(self, area: str) -> None:
        self._live.remove(area)
        if self._tensors.is_mapped:
            self._tensors.drop_area(area)
        else:  # The step need not wait for a round trip.
            self._clock.spawn("drop", self._halt.guard(partial(self._tensors.drop_area, area)))

    def _name(self, label: str) -> str:
        return self._pool.area(self._term.run_id, self._term.term, label)
