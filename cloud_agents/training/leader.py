"""A run as a series of terms. Each takes the pool and the folder, and resumes from the folder."""

import logging

from cloud_agents.checkpoints.folder import TermFolder, last_term
from cloud_agents.checkpoints.store import CheckpointStore
from cloud_agents.couchdb_client import CouchDBClient
from cloud_agents.errors import ConfigError, DeposedError, MissingError
from cloud_agents.jobs import Leader
from cloud_agents.leadership.lease import Lease
from cloud_agents.pool.pool import Pool
from cloud_agents.pool.retry import RetryPolicy
from cloud_agents.system.clock import Clock, Halt
from cloud_agents.training.saver import Summary, finished_summary
from cloud_agents.training.term import Term, TermRunner

MAX_FOLDER_DISPUTES = 3

log = logging.getLogger(__name__)


def lead(
    runner: TermRunner, pool: Pool, claim: Leader, clock: Clock, halt: Halt, *, alone: bool
) -> Summary:
    """Lead the pool until the run is over. `alone` says that a lock keeps out any other leader."""
    root, disputes = runner.config.output_dir, 0
    while True:
        term_halt = Halt(halt)
        retry = RetryPolicy(clock, term_halt)
        lease = Lease(
            CouchDBClient(pool, retry), clock, term_halt, claim.replace(holder=clock.nonce())
        )
        deposed, folder = False, None
        try:
            lease.acquire(lambda: last_term(root), alone=alone)
            if summary := finished_summary(
                root, CheckpointStore(root).peek(), runner.plan, runner.fingerprint
            ):
                log.info("Another coordinator has finished the run.")
                return summary
            client = CouchDBClient(pool, retry, lease.leader)
            folder = TermFolder(root, lease.leader.term)
            runner.describe(client)
            lease.open(client.database)
            runner.launch.serve()
            return runner.run(Term(client, folder, clock, term_halt))
        except DeposedError as error:
            log.warning("This term is over: %s.", error)
            deposed = True
        except MissingError as error:
            if folder:
                folder.require_in_place()
            log.warning("The database has lost this run, and gets it anew (%s).", error)
        finally:
            term_halt.request(DeposedError("the term is over"))
            was_ours = lease.release()
        # If we lost the folder but not the pool, its taker is not one of this pool's.
        disputes += deposed and was_ours
        if disputes >= MAX_FOLDER_DISPUTES:
            raise ConfigError(
                f"a coordinator of another pool also writes to {root}. "
                "Stop one of the two, or give each its own output_dir."
            )
        if not deposed:
            clock.sleep(1)
