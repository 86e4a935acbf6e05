"""The life of a term's tensor areas. Space comes back by dropping one whole."""

from contextlib import suppress
from functools import partial

from cloud_agents.config import Settings
from cloud_agents.couchdb_client import CouchDBClient
from cloud_agents.errors import StoreError
from cloud_agents.transport.codecs import for_updates

# A database costs 40 ms to make and drop. A folder costs nothing, and if it goes early its
# pages are used again and never reach the disk.
AREA_BYTES = {"couchdb": 256 * 2**20, "s3": 256 * 2**20, "folder": 16 * 2**20}
AREA_VERSIONS = 100
# So a joiner downloads at most three times the weights.
DELTAS_IN_FULL_STATES = 2


class Areas:
    """A version's weights, and the tokens and results of its jobs, all lie in one area."""

    def __init__(self, client: CouchDBClient, weights: int, config: Settings) -> None:
        self._client = client
        if config.compression == "none":
            each = 4 * weights * (1 + config.jobs_per_step)
            versions = min(AREA_VERSIONS, AREA_BYTES[client.term.tensor_store] // each)
        else:
            versions = int(DELTAS_IN_FULL_STATES * 32 / for_updates(config.compression).bits)
        self._versions_per_area = max(1, versions)
        # The area before has deltas for an agent that lags, and the start of an overlapping round.
        self._kept = 2 if config.compression != "none" or config.overlaps_rounds else 1
        self._room = self._made = 0
        self._live: list[str] = []

    def drop_earlier_terms(self) -> None:
        """Never those of a later term: a leader that wakes late does not know that it is late."""
        pool, tensors = self._client.pool, self._client.tensors
        for area in tensors.areas(f"{pool.name}-"):
            term = pool.term_of_area(area)
            if term is not None and term < self._client.term.term:
                tensors.drop_area(area)

    def for_version(self, *, alone: bool = False) -> str:
        if alone or not self._room:
            self._made += 1
            self._live.append(self._create(str(self._made)))
            self._room = self._versions_per_area
        self._room -= 1
        return self._live[-1]

    def for_base(self) -> str:
        return self._create("base")

    def drop_unused(self, in_use: set[str]) -> None:
        client = self._client
        for area in self._live[: -self._kept]:
            if area not in in_use:
                self._live.remove(area)
                drop = partial(client.tensors.drop_area, area)
                client.clock.spawn("drop", client.patience.halt.guard(drop))

    def close(self) -> None:
        """Keep the last version for whoever asks. If the store is away, the next term tidies."""
        tensors = self._client.impatient().tensors
        with suppress(StoreError):
            for area in tensors.areas(self._name("")):
                if area not in self._live[-1:]:
                    tensors.drop_area(area)

    def _create(self, label: str) -> str:
        self._client.tensors.create_area(area := self._name(label))
        return area

    def _name(self, label: str) -> str:
        term = self._client.term
        return self._client.pool.area(term.run_id, term.term, label)
