"""The teacher's pass over a run's rows. In its term, agents hold only the teacher."""

import logging
from contextlib import suppress

from cloud_agents.checkpoints.folder import last_term
from cloud_agents.checkpoints.term import Term
from cloud_agents.inference.batches import PLAIN, BatchQueue, OnProgress
from cloud_agents.jobs import Leader
from cloud_agents.leadership.lease import Lease
from cloud_agents.pool.progress import Phase
from cloud_agents.pool_batches import compute_batches
from cloud_agents.system.clock import Halt
from cloud_agents.training.leader import TrainingRun
from cloud_agents.training.plan import teachers_document
from cloud_agents.training.teacher import FOLDER, locate_teacher
from cloud_agents.training.terms import Work, lead
from cloud_agents.training.workload import teachers_pass
from cloud_agents.work.saved import SavedOutputs

log = logging.getLogger(__name__)


class _DoneError(Exception):
    """Another coordinator has finished the pass."""


def run_teacher(
    run: TrainingRun, lease: Lease, claim: Leader, halt: Halt, tell: OnProgress, *, alone: bool
) -> None:
    """Put on disk all that the run's steps will need of a teacher, and keep the lease."""
    plan, source, config = run.plan, run.fingerprint.source, run.plan.config
    if not plan.teacher:
        return
    root, saved, workload = config.output_dir, plan.teacher.saved, plan.workload(source)
    if workload.teacher_pass:
        locate_teacher(config, source)
    if not (parts := list(plan.objective().teacher_pass())):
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
            compute_batches(plain, teacher, teacher.initial_weights, work, batches, term, phases)

    document = teachers_document(config, teacher, teachers_pass(plan, workload))
    work = Work(document, root, run.store, run.launch, last_term_unless_done)
    with suppress(_DoneError):
        lead(work, serve, lease, claim, halt, alone=alone)
