"""The teacher's pass over a run's rows. In its term, agents hold only the teacher."""

import logging
from contextlib import suppress

from cloud_agents.checkpoints.folder import last_term
from cloud_agents.checkpoints.term import Term
from cloud_agents.inference.batches import PLAIN, BatchQueue, OnProgress
from cloud_agents.pool.progress import Phase
from cloud_agents.pool_inference import compute_batches
from cloud_agents.training.leader import TrainingRun
from cloud_agents.training.plan import teachers_document
from cloud_agents.training.teacher import FOLDER, locate_teacher
from cloud_agents.training.terms import Candidate, TermSetup
from cloud_agents.training.workload import largest_teacher_pass
from cloud_agents.work.saved import SavedOutputs

log = logging.getLogger(__name__)


class _DoneError(Exception):
    """Another coordinator has finished the pass."""


def run_teacher(run: TrainingRun, candidate: Candidate, tell: OnProgress) -> None:
    """Put on disk all that the run's steps will need of a teacher, and keep the lease."""
    plan, source, config = run.plan, run.fingerprint.source, run.plan.config
    if not plan.teacher:
        return
    root, saved, workload = config.output_dir, plan.teacher.saved, plan.workload(source)
    if workload.teacher_pass:
        locate_teacher(config, source)
    if not (parts := list(plan.objective().teacher_requests())):
        return
    teacher = locate_teacher(config, source)
    plain = config.model_copy(update=PLAIN | {"audit_fraction": config.audit_fraction})

    def last_term_unless_done() -> int:
        """Drop the parts that an earlier term, or another coordinator, has done meanwhile."""
        parts[:] = [part for part in parts if not saved.get(part())]
        if not parts:
            raise _DoneError
        return last_term(root)

    def serve(term: Term) -> None:
        log.info("The teacher goes over the rows first, in %d batches.", len(parts))
        with term.folder.scratch() as scratch:
            term.folder.files.claim(root / FOLDER)
            saved.folder.mkdir(parents=True, exist_ok=True)
            kept = SavedOutputs(saved.folder, scratch)
            batches = BatchQueue(len(parts), lambda n: parts[n](), lambda _: None, kept, tell)
            phases: tuple[Phase, Phase] = "teaching", "starting"
            compute_batches(plain, teacher, teacher.initial_weights, setup, batches, term, phases)

    document = teachers_document(config, teacher, largest_teacher_pass(plan, workload))
    setup = TermSetup(document, root, run.store, run.launch, last_term_unless_done)
    with suppress(_DoneError):
        candidate.lead(setup, serve)
