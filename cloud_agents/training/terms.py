"""A run as a series of terms. Each takes the pool and the folder, and resumes from the folder."""

import logging
import socket
from collections.abc import Callable
from contextlib import AbstractContextManager, closing, nullcontext
from dataclasses import dataclass

from cloud_agents.checkpoints.folder import TermFolder, last_term
from cloud_agents.checkpoints.shards.files import run_key
from cloud_agents.checkpoints.shards.replicator import Replicator
from cloud_agents.checkpoints.shards.restore import Restorer
from cloud_agents.checkpoints.store import CheckpointStore
from cloud_agents.clock import Clock, Halt
from cloud_agents.couchdb_client import CouchDBClient
from cloud_agents.errors import ConfigError, DeposedError, MissingError
from cloud_agents.jobs import LEADER_ID, RUN_ID, Leader, Run
from cloud_agents.pool.lease import Lease
from cloud_agents.pool.pool import Pool
from cloud_agents.pool.retry import RetryPolicy
from cloud_agents.training.agent_monitor import Staffing
from cloud_agents.training.inputs import Inputs
from cloud_agents.training.metrics import Summary
from cloud_agents.training.records import Records, finished_summary
from cloud_agents.training.trainer import Trainer, Watcher

MAX_FOLDER_DISPUTES = 3

log = logging.getLogger(__name__)


@dataclass
class Terms:
    inputs: Inputs
    run_id: str
    pool: Pool
    clock: Clock
    halt: Halt
    watcher: Watcher
    staffing: Staffing
    painter: Callable[[TermFolder], AbstractContextManager[object]] = nullcontext
    _disputes: int = 0

    def run(self, *, alone: bool) -> Summary:
        """`alone` says that a lock keeps any other coordinator from this pool."""
        while True:
            try:
                return self._term(alone)
            except DeposedError as error:
                log.warning("This term is over: %s.", error)
            except MissingError as error:
                log.warning("The database has lost this run, and gets it anew (%s).", error)
                self.clock.sleep(1)

    def _term(self, alone: bool) -> Summary:
        root, halt = self.inputs.config.output_dir, Halt(self.halt)
        client = CouchDBClient(self.pool, patience=RetryPolicy(self.clock, halt))
        lease = Lease.acquire(client, self._claim(), lambda: last_term(root), alone=alone)
        deposed = False
        try:
            if summary := finished_summary(self.inputs):
                log.info("Another coordinator has finished the run.")
                return summary
            folder = TermFolder(root, lease.leader.term)
            client = CouchDBClient(self.pool, term=lease.leader, patience=client.patience)
            self._open(client, lease)
            records = self._resume(client, folder)
            with closing(records), self.painter(folder), records.model.masters.fitting_threads():
                return Trainer(self.inputs, client, records, self.staffing, self.watcher).run()
        except DeposedError:
            deposed = True
            raise
        finally:
            halt.request(DeposedError("the term is over"))
            if lease.release() and deposed:
                self._note_dispute()

    def _open(self, client: CouchDBClient, lease: Lease) -> None:
        source = self.inputs.source
        client.patience.retry(self.pool.documents.create_database, client.database, "jobs")
        run = Run(
            id=RUN_ID,
            recipe=source.recipe,
            layout=source.layout,
            frozen_weights=source.frozen_weights,
            codec=self.inputs.config.compression,
            inner=self.inputs.inner,
        )
        client.add(client.database, [run])
        lease.open(client.database)
        if link := self.pool.link_to_jobs(client.database):
            log.info("The jobs are at %s", link)

    def _resume(self, client: CouchDBClient, folder: TermFolder) -> Records:
        """A folder without a checkpoint first gets the holders' newest, if they have one."""
        config, fingerprint = self.inputs.config, self.inputs.fingerprint
        checkpoint, replicator = CheckpointStore(folder.root).newest(folder), None
        if config.checkpoint_replicas:
            if checkpoint is None:
                Restorer(client, config, fingerprint, folder).restore()
                checkpoint = CheckpointStore(folder.root).newest(folder)
            replicator = Replicator(client, config, run_key(config.name, fingerprint))
        return Records(self.inputs, folder, self.clock, checkpoint, replicator)

    def _claim(self) -> Leader:
        return Leader(
            id=LEADER_ID,
            term=0,
            holder=self.clock.nonce(),
            run_id=self.run_id,
            run_name=self.inputs.config.name,
            machine=socket.gethostname(),
            lease_seconds=self.inputs.config.lease_seconds,
            tensor_store=self.pool.tensor_store,
        )

    def _note_dispute(self) -> None:
        """We lost the folder but not the pool, so its taker is not one of this pool's."""
        self._disputes += 1
        if self._disputes >= MAX_FOLDER_DISPUTES:
            raise ConfigError(
                f"a coordinator of another pool also writes to {self.inputs.config.output_dir}. "
                "Stop one of the two, or give each its own output_dir."
            )
