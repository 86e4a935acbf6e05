"""Getting a run back from the holders, into an output folder that has no checkpoint."""

import logging
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from cloud_agents.checkpoints.checkpoint import storable
from cloud_agents.checkpoints.journal import JOURNALS
from cloud_agents.checkpoints.shards.disk import download
from cloud_agents.checkpoints.shards.files import assemble, run_key
from cloud_agents.checkpoints.shards.holders import HolderIndex, HolderWatcher, name_of
from cloud_agents.checkpoints.state import RunFingerprint
from cloud_agents.checkpoints.store import CheckpointStore
from cloud_agents.checkpoints.term import Term
from cloud_agents.config import Settings
from cloud_agents.errors import BadResultError, ConfigError, DamagedError, MissingError, ShardError
from cloud_agents.jobs import SHARDS_ID, Manifest, Shard, ShardOrders, ShardRequest, ShardSet

# An agent that waits for a pool looks only now and then, whatever the lease.
GRACE_SECONDS = 2.0

log = logging.getLogger(__name__)


class Restorer:
    """Asks the holders for a run's shards, and makes a checkpoint of them."""

    def __init__(self, term: Term, config: Settings, fingerprint: RunFingerprint) -> None:
        client, self._folder, self._clock, self._halt = term
        self._client, self._config, self._fingerprint = client, config, fingerprint
        self._watcher, self._now = HolderWatcher(term), term.clock.now
        self._run = run_key(config.name, fingerprint)
        self._area = client.pool.area(client.term.run_id, client.term.term, "restore")
        self._orders = ShardOrders(id=SHARDS_ID, replicas=config.checkpoint_replicas)
        self._failed: set[tuple[str, str]] = set()

    def restore(self, into: CheckpointStore) -> None:
        """Restore the newest version that can be had whole, unless the holders know of none."""
        log.info("Asking the holders whether they have this run.")
        holders, faults = self._listen(), []
        holders.require_readable(self._run)
        for manifest in holders.sets(self._run):
            try:
                self._fetch(manifest, holders, into)
                return
            except (ShardError, BadResultError, DamagedError) as error:
                faults.append(f"step {manifest.version}: {error}")
                log.warning("Cannot restore %s.", faults[-1])
        if faults:
            raise ShardError(
                f"the holders have no whole checkpoint of this run ({'; '.join(faults)})."
                "\nStart or resume the missing holders and try again, "
                "or set another run_name to start anew."
            )

    def _listen(self) -> HolderIndex:
        """Watch for an unbroken lease, and until the run's holders have checked their files."""
        lease, listened = self._config.lease_seconds, 0.0
        while True:
            began, holders = self._now(), self._watcher.look()
            took = self._now() - began
            listened = listened + took if took < lease + GRACE_SECONDS else 0.0
            checking = [
                id
                for id, holding in holders.holdings.items()
                if holding.checking
                and any(each.run == self._run for each in holding.sets)
                and self._now() - self._watcher.moved[id] < self._config.job_timeout
            ]
            if listened > lease + GRACE_SECONDS and not checking:
                return holders

    def _fetch(self, manifest: ShardSet, holders: HolderIndex, into: CheckpointStore) -> None:
        if missing := [name_of(s, manifest) for s in manifest.shards if not holders.holders_of(s)]:
            raise ShardError(f"no holder has {', '.join(missing)}")
        self._folder.require_space(2 * sum(shard.size for shard in manifest.shards))
        with self._folder.scratch() as scratch:
            paths = [self._fetch_shard(shard, manifest, scratch) for shard in manifest.shards]
            checkpoint, journals = assemble(paths)
            self._fingerprint.require_continues(checkpoint.fingerprint, "the pool", "run_name")
            # Paths and the model's code are this machine's to name, never a holder's.
            ours, theirs = self._fingerprint.source, checkpoint.fingerprint.source
            recipe = ours.recipe.replace(left_out=theirs.recipe.left_out)
            source = ours.model_copy(update={"recipe": recipe, "layout": theirs.layout})
            fingerprint = checkpoint.fingerprint.model_copy(update={"source": source})
            checkpoint = replace(checkpoint, fingerprint=fingerprint, config=storable(self._config))
            for name in JOURNALS:
                with self._folder.writing(name) as partial:
                    partial.write_bytes(journals.get(name, b""))
            into.save(self._folder, checkpoint, self._config, ends_epoch=False)
        log.info("Restored step %d from the holders.", manifest.version)
        if source != ours:
            raise ConfigError(
                "the restored run is of an earlier release, and trains other modules than a new "
                "one would. Run the same command again to go on with those."
            )

    def _fetch_shard(self, shard: Shard, of: ShardSet, scratch: Path) -> Path:
        tensors, path = self._client.tensors, scratch / shard.sha256
        while holder := self._best_holder(shard, self._watcher.look()):
            tensors.create_area(self._area)
            try:
                with suppress(BadResultError, MissingError):
                    if source := self._ask(holder, shard):
                        download(tensors, source, shard, path, self._halt.check)
                        return path
            finally:
                tensors.drop_area(self._area)
            log.warning("%s did not send a good %s.", holder, name_of(shard, of))
            self._failed.add((holder, shard.sha256))
        raise ShardError(f"no holder has a good copy of {name_of(shard, of)}")

    def _best_holder(self, shard: Shard, holders: HolderIndex) -> str | None:
        """Choose by the newest version, then the lowest load, then the latest heartbeat."""

        def sort_key(holder: str) -> tuple[int, int, float]:
            holding = holders.holdings[holder]
            newest = max((s.version for s in holding.sets if s.run == self._run), default=0)
            return newest, -holding.load, -self._watcher.liveness.silence(holder)

        untried = [h for h in holders.holders_of(shard) if (h, shard.sha256) not in self._failed]
        return max(untried, key=sort_key, default=None)

    def _ask(self, holder: str, shard: Shard) -> Manifest | None:
        client, asked = self._client, self._now()
        id = f"shard-{self._clock.nonce()}"
        request = ShardRequest(id=id, agent=holder, sha256=shard.sha256, area=self._area)
        self._orders = client.overwrite(client.database, self._orders.replace(request=request))
        while holding := self._watcher.look().holdings.get(holder):
            if id in holding.sent:
                return (sent := holding.sent[id]) and sent.replace(area=self._area)
            if self._now() - max(asked, self._watcher.moved[holder]) > self._config.job_timeout:
                break
        return None
