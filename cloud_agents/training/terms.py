"""Leading a pool as a series of terms. Each takes the pool and a folder, and resumes from it."""

import logging
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple, TypeVar

from cloud_agents.checkpoints.folder import TermFolder
from cloud_agents.checkpoints.term import Term
from cloud_agents.couchdb_client import CouchDBClient
from cloud_agents.errors import ConfigError, DeposedError, MissingError
from cloud_agents.jobs import Leader, Run
from cloud_agents.leadership.lease import Lease
from cloud_agents.leadership.retention import drop_old_databases
from cloud_agents.pool.retry import RetryPolicy
from cloud_agents.system.clock import Halt
from cloud_agents.training.agent_monitor import Launch
from cloud_agents.transport.chunks import Chunks

MAX_FOLDER_DISPUTES = 3

T = TypeVar("T")
log = logging.getLogger(__name__)


class TermSetup(NamedTuple):
    """This is what the pool is wanted for. `last_term` may raise to give up the turn."""

    run: Run
    folder: Path
    store: Chunks
    launch: Launch
    last_term: Callable[[], int]


class Candidate(NamedTuple):
    """A candidate wants to lead a pool. It is `alone` if a lock keeps out all other leaders."""

    lease: Lease
    claim: Leader
    halt: Halt
    alone: bool

    def lead(self, setup: TermSetup, serve: Callable[[Term], T]) -> T:
        """Serve term after term until one returns, and keep the lease."""
        lease, root, clock, disputes = self.lease, setup.folder, self.lease.clock, 0
        while True:
            term_halt, folder = Halt(self.halt), None
            try:
                leader = lease.acquire(self.claim, term_halt, setup.last_term, alone=self.alone)
                client = CouchDBClient(
                    lease.pool, RetryPolicy(clock, term_halt), leader, setup.store
                )
                folder = TermFolder(root, leader.term)
                _describe(setup.run, client)
                lease.open(leader, client.database, term_halt)
                setup.launch.serve()
                return serve(Term(client, folder, clock, term_halt))
            except DeposedError as error:
                log.warning("This coordinator no longer leads the run: %s.", error)
                # If we lost the folder but not the pool, its taker is not one of this pool's.
                disputes += lease.release()
            except MissingError as error:
                if folder:
                    folder.require_in_place()
                log.warning("The database has lost this run, and gets it anew (%s).", error)
                clock.sleep(1)
            finally:
                term_halt.request(DeposedError("the term is over"))
            if disputes >= MAX_FOLDER_DISPUTES:
                raise ConfigError(
                    f"a coordinator of another pool also writes to {root}. "
                    "Stop one of the two, or give each its own output_dir."
                )


def _describe(run: Run, client: CouchDBClient) -> None:
    """Make the term's database, with all that an agent needs before its first job."""
    client.create_database(client.database, "jobs")
    client.add(client.database, [run])
    drop_old_databases(client)
    if link := client.pool.link_to_jobs(client.database):
        log.info("The jobs are at %s", link)
