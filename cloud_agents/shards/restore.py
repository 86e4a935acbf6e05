"""Getting a run back from the holders, into an output folder that has no checkpoint."""

import logging
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from cloud_agents.checkpoints import shelf
from cloud_agents.checkpoints.checkpoint import storable
from cloud_agents.checkpoints.folder import TermFolder
from cloud_agents.checkpoints.journal import JOURNALS
from cloud_agents.checkpoints.state import Course
from cloud_agents.config import Settings
from cloud_agents.couchdb_client import CouchDBClient
from cloud_agents.errors import BadResultError, DiskError, MissingError, ShardError
from cloud_agents.jobs import SHARDS_ID, Manifest, Shard, ShardOrders, ShardRequest, ShardSet
from cloud_agents.shards.census import Census, Lookout, name_of
from cloud_agents.shards.disk import download
from cloud_agents.shards.files import assemble, run_key

# An agent that waits for a pool looks only now and then, whatever the lease.
GRACE_SECONDS = 2.0

log = logging.getLogger(__name__)


class Restorer:
    def __init__(self, client: CouchDBClient, config: Settings, course: Course, folder: TermFolder):
        self._client, self._config, self._course, self._folder = client, config, course, folder
        self._lookout, self._now = Lookout(client), client.clock.now
        self._run = run_key(config.name, course)
        self._area = client.pool.area(client.term.run_id, client.term.term, "restore")
        self._orders = ShardOrders(id=SHARDS_ID, replicas=config.checkpoint_replicas)
        self._failed: set[tuple[str, str]] = set()

    def restore(self) -> None:
        """The newest version that can be had whole. If the holders know of none, nothing."""
        log.info("Asking the holders whether they have this run.")
        census, faults = self._listen(), []
        census.require_readable(self._run)
        for manifest in census.sets(self._run):
            try:
                self._fetch(manifest, census)
                return
            except (ShardError, BadResultError, DiskError) as error:
                faults.append(f"step {manifest.version}: {error}")
                log.warning("Cannot restore %s.", faults[-1])
        if faults:
            raise ShardError(
                f"the holders have no whole checkpoint of this run ({'; '.join(faults)})."
                "\nStart the missing holders and try again, or set another run_name to start anew."
            )

    def _listen(self) -> Census:
        """For a lease of unbroken watching, and then until its holders have checked their files."""
        lease, listened = self._config.lease_seconds, 0.0
        while True:
            began, census = self._now(), self._lookout.look()
            took = self._now() - began
            listened = listened + took if took < lease + GRACE_SECONDS else 0.0
            checking = [
                id
                for id, holding in census.holdings.items()
                if holding.checking
                and any(each.run == self._run for each in holding.sets)
                and self._now() - self._lookout.moved[id] < self._config.job_timeout
            ]
            if listened > lease + GRACE_SECONDS and not checking:
                return census

    def _fetch(self, manifest: ShardSet, census: Census) -> None:
        if missing := [name_of(s, manifest) for s in manifest.shards if not census.holders(s)]:
            raise ShardError(f"no holder has {', '.join(missing)}")
        self._folder.require_space(2 * sum(shard.size for shard in manifest.shards))
        with self._folder.scratch() as scratch:
            paths = [self._fetch_shard(shard, manifest, scratch) for shard in manifest.shards]
            checkpoint, journals = assemble(paths, self._course.origin.layout)
            self._course.require_continues(checkpoint.course, "the pool")
            # Paths and the model's code are this machine's to name, never a holder's.
            course = checkpoint.course.model_copy(update={"origin": self._course.origin})
            checkpoint = replace(checkpoint, course=course, config=storable(self._config))
            for name in JOURNALS:
                with self._folder.writing(name) as partial:
                    partial.write_bytes(journals.get(name, b""))
            shelf.save(self._folder, checkpoint, ends_epoch=False, limit=1)
        log.info("Restored step %d from the holders.", manifest.version)

    def _fetch_shard(self, shard: Shard, of: ShardSet, scratch: Path) -> Path:
        tensors, path = self._client.tensors, scratch / shard.sha256
        while holder := self._best_holder(shard, self._lookout.look()):
            tensors.create_area(self._area)
            try:
                with suppress(BadResultError, MissingError):
                    if source := self._ask(holder, shard):
                        download(tensors, source, shard, path, self._client.patience.halt.check)
                        return path
            finally:
                tensors.drop_area(self._area)
            log.warning("%s did not send a good %s.", holder, name_of(shard, of))
            self._failed.add((holder, shard.sha256))
        raise ShardError(f"no holder has a good copy of {name_of(shard, of)}")

    def _best_holder(self, shard: Shard, census: Census) -> str | None:
        """By the newest version, then the lowest load, then the latest heartbeat."""

        def merit(holder: str) -> tuple[int, int, float]:
            holding = census.holdings[holder]
            newest = max((s.version for s in holding.sets if s.run == self._run), default=0)
            return newest, -holding.load, self._lookout.heard[holder]

        untried = [h for h in census.holders(shard) if (h, shard.sha256) not in self._failed]
        return max(untried, key=merit, default=None)

    def _ask(self, holder: str, shard: Shard) -> Manifest | None:
        client, asked = self._client, self._now()
        id = f"shard-{client.clock.nonce()}"
        request = ShardRequest(id=id, agent=holder, sha256=shard.sha256, area=self._area)
        self._orders = client.overwrite(client.database, self._orders.but(request=request))
        while holding := self._lookout.look().holdings.get(holder):
            if id in holding.sent:
                return (sent := holding.sent[id]) and sent.but(area=self._area)
            if self._now() - max(asked, self._lookout.moved[holder]) > self._config.job_timeout:
                break
        return None
