"""A training run on a pool: the parts that each of its terms is made of."""

import logging
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack, closing
from functools import partial
from typing import NamedTuple

from cloud_agents.checkpoints.folder import last_term
from cloud_agents.checkpoints.state import RunFingerprint, RunState
from cloud_agents.checkpoints.store import CheckpointStore
from cloud_agents.checkpoints.term import Term
from cloud_agents.errors import DeposedError
from cloud_agents.jobs import Run
from cloud_agents.scheduler.scheduler import Scheduler
from cloud_agents.training.agent_monitor import AgentMonitor, Launch
from cloud_agents.training.contention import Contention
from cloud_agents.training.events import Events, Listener
from cloud_agents.training.journals import Journals
from cloud_agents.training.plan import Plan, run_document
from cloud_agents.training.saver import Exporter, Saver, Summary, finished_summary
from cloud_agents.training.terms import Candidate, TermSetup
from cloud_agents.training.trainer import Trainer
from cloud_agents.transport.chunks import Chunks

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


def lead_run(run: TrainingRun, candidate: Candidate) -> Summary:
    """Lead the pool until the run is over, and leave the lease for the caller to release."""
    plan, source, root = run.plan, run.fingerprint.source, run.plan.config.output_dir
    document = run_document(plan.config, source, plan.workload(source), plan.steps)

    def last_unfinished_term() -> int:
        if done := finished_summary(root, CheckpointStore(root).peek(), plan, run.fingerprint):
            raise _FinishedError(done)
        return last_term(root)

    setup = TermSetup(document, root, run.store, run.launch, last_unfinished_term)
    try:
        return candidate.lead(setup, partial(_train, run, document))
    except _FinishedError as finished:
        log.info("Another coordinator has finished the run.")
        return dict(finished.args[0])


def _train(run: TrainingRun, document: Run, term: Term) -> Summary:
    """Put one term's parts together, and train until the run is over or the term is."""
    config, (client, folder, clock, halt) = run.plan.config, term
    saver = Saver(run.plan, run.fingerprint, term)
    with ExitStack() as stack:
        events = stack.enter_context(closing(Events(term, saver)))
        scheduler = Scheduler(client, clock, halt, config, events.note)
        journals = Journals(folder, saver.state, scheduler.roster, config)
        saver.before_saving = stack.enter_context(closing(journals)).sync
        if saver.state.step:
            events.note("resumed")
        reports = stack.enter_context(run.reports(term, scheduler, saver.state))
        events.listeners += [journals, *reports]
        if config.mode != "async":  # There, no step waits for all of its agents.
            events.listeners.append(Contention(scheduler.roster))
        trainer = Trainer(term, document, saver, scheduler, events, journals)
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
