"""A run as a series of terms. Each takes the pool and the folder, and resumes from the folder."""

import logging
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack, closing
from typing import NamedTuple

from cloud_agents.checkpoints.folder import TermFolder, last_term
from cloud_agents.checkpoints.state import RunFingerprint, RunState
from cloud_agents.checkpoints.store import CheckpointStore
from cloud_agents.checkpoints.term import Term
from cloud_agents.couchdb_client import CouchDBClient
from cloud_agents.errors import ConfigError, DeposedError, MissingError
from cloud_agents.jobs import Leader
from cloud_agents.leadership.lease import Lease
from cloud_agents.leadership.retention import drop_old_databases
from cloud_agents.pool.retry import RetryPolicy
from cloud_agents.scheduler.scheduler import Scheduler
from cloud_agents.system.clock import Halt
from cloud_agents.training.agent_monitor import AgentMonitor, Launch
from cloud_agents.training.contention import Contention
from cloud_agents.training.events import Events, Listener
from cloud_agents.training.journals import Journals
from cloud_agents.training.plan import Plan, run_document
from cloud_agents.training.saver import Exporter, Saver, Summary, finished_summary
from cloud_agents.training.trainer import Trainer
from cloud_agents.transport.chunks import Chunks

MAX_FOLDER_DISPUTES = 3

log = logging.getLogger(__name__)


class TrainingRun(NamedTuple):
    """This is what all terms of a run share. `reports` gives the listeners that the user sees."""

    plan: Plan
    fingerprint: RunFingerprint
    store: Chunks
    export: Exporter
    launch: Launch
    reports: Callable[[Term, Scheduler, RunState], AbstractContextManager[Sequence[Listener]]]


class _FinishedError(Exception):
    """Another coordinator has finished the run. The argument is its summary."""


def lead(run: TrainingRun, lease: Lease, claim: Leader, halt: Halt, *, alone: bool) -> Summary:
    """Lead the pool until the run is over, and leave the lease for the caller to release.

    `alone` says that a lock keeps out any other leader.
    """
    root, clock, disputes = run.plan.config.output_dir, lease.clock, 0

    def last_unfinished_term() -> int:
        if done := finished_summary(root, CheckpointStore(root).peek(), run.plan, run.fingerprint):
            raise _FinishedError(done)
        return last_term(root)

    while True:
        term_halt, folder = Halt(halt), None
        try:
            leader = lease.acquire(claim, term_halt, last_unfinished_term, alone=alone)
            client = CouchDBClient(lease.pool, RetryPolicy(clock, term_halt), leader, run.store)
            folder = TermFolder(root, leader.term)
            _describe(run, client)
            lease.open(leader, client.database, term_halt)
            run.launch.serve()
            return _train(run, Term(client, folder, clock, term_halt))
        except _FinishedError as finished:
            log.info("Another coordinator has finished the run.")
            return dict(finished.args[0])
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


def _describe(run: TrainingRun, client: CouchDBClient) -> None:
    """Make the term's database, with all that an agent needs before its first job."""
    plan, source = run.plan, run.fingerprint.source
    document = run_document(plan.config, source, plan.workload(source), plan.steps)
    client.create_database(client.database, "jobs")
    client.add(client.database, [document])
    drop_old_databases(client)
    if link := client.pool.link_to_jobs(client.database):
        log.info("The jobs are at %s", link)


def _train(run: TrainingRun, term: Term) -> Summary:
    """Put one term's parts together, and train until the run is over or the term is."""
    config, (client, folder, clock, halt) = run.plan.config, term
    saver = Saver(run.plan, run.fingerprint, term)
    with ExitStack() as stack:
        events = stack.enter_context(closing(Events(term, saver)))
        scheduler = Scheduler(client, clock, halt, config, events.note)
        journals = Journals(folder, saver.state, scheduler.roster, with_answers=config.generates)
        saver.before_saving = stack.enter_context(closing(journals)).sync
        if saver.state.step:
            events.note("resumed")
        reports = stack.enter_context(run.reports(term, scheduler, saver.state))
        events.listeners += [journals, *reports]
        if config.mode != "async":  # There, no step waits for all of its agents.
            events.listeners.append(Contention(scheduler.roster))
        trainer = Trainer(term, saver, scheduler, events, journals)
        areas = stack.enter_context(closing(trainer.publisher.areas))
        stack.enter_context(saver.weights.fitting_threads())
        stack.callback(halt.request, DeposedError("the term is over"))

        areas.drop_earlier_terms()
        scheduler.start(AgentMonitor(run.launch, run.fingerprint.source, term, areas).watch)
        saver.start_replicating()
        trainer.run()
        events.begin("finishing")
        summary = saver.finish(run.export)
        events.begin("finished")
        return summary
