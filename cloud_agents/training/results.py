"""Waiting for a request's jobs, having them checked and audited, and adding them up."""

from functools import cached_property
from typing import NamedTuple

from cloud_agents.checkpoints.state import RunState
from cloud_agents.checkpoints.term import Term
from cloud_agents.config import Settings
from cloud_agents.engine.replica import Replica
from cloud_agents.engine.source import ModelSource
from cloud_agents.engine.tree_sum import RoundedGradient, TreeSum
from cloud_agents.errors import BadResultError, MissingError
from cloud_agents.jobs import Job, JobType, Run
from cloud_agents.objectives import loss_of
from cloud_agents.objectives.objective import TEST
from cloud_agents.scheduler.future import Future
from cloud_agents.scheduler.scheduler import Scheduler
from cloud_agents.training.audit import Auditor
from cloud_agents.training.checks import CheckedResult, OutputRows, check
from cloud_agents.training.local_model import local_replica, local_teacher
from cloud_agents.transport.codecs import CODECS
from cloud_agents.transport.follower import Follower
from cloud_agents.transport.vectors import CPU, CodedVector
from cloud_agents.work.kinds import KINDS
from cloud_agents.work.request import Output

COORDINATOR = "coordinator"


class Share(NamedTuple):
    """This is a job that has counted: who did how much, and computed for how long."""

    agent: str
    job_type: JobType
    leaves: int
    cost: float
    seconds: float
    tokens: int = 0


class ResultReader:
    """A reader counts only results that have passed their checks, and any audit."""

    def __init__(
        self,
        config: Settings,
        source: ModelSource,
        run: Run,
        state: RunState,
        term: Term,
        scheduler: Scheduler,
    ) -> None:
        self.tree = TreeSum(source.layout, CODECS[config.compression])
        self._config, self._source, self._run = config, source, run
        self._client, self._scheduler, self._state = term.client, scheduler, state
        self._auditor = Auditor(
            config.audit_fraction, term.clock, scheduler.roster.set_aside, state.end_exactness
        )
        self._shares: list[Share] = []

    def read(self, future: Future) -> Output:
        """Wait for the request's jobs, and return their sum. Its gradient must be used at once."""
        jobs, counted = dict(future.result()), list[Job]()

        def given(node: range) -> Output | None:
            if not (checked := self._checked(future, node, jobs)):
                return None
            if isinstance(checked.values, CodedVector) or checked.values.rows:
                checked = self._audited(future, node, checked)
            agent, outcome, values, job = checked
            counted.extend(filter(None, [job]))
            seconds = job.result.seconds.compute if job and job.result else 0.0
            kind, cost = future.request.job_type, future.cost(node)
            self._shares.append(Share(agent, kind, len(node), cost, seconds, outcome.tokens))
            if outcome.profile.parallel and node not in future.group_nodes:
                outcome = outcome.replace(inexact="a group of devices finished another's job")
            if isinstance(values, OutputRows):
                return Output(outcome, values.rows)
            return Output(outcome, gradient=values)

        output = self.tree.add_up(future.node, given)
        self._scheduler.close(future, counted)
        # An evaluation bears on the weights only if it may stop the run.
        if not future.request.name.startswith(TEST) or self._config.early_stopping_patience:
            self._state.note_profile(output.outcome.profile, output.outcome.inexact)
        return output

    def take_shares(self) -> list[Share]:
        """Return the jobs that have counted since the last call."""
        shares, self._shares = self._shares, []
        return shares

    def _checked(self, future: Future, node: range, jobs: dict[range, Job]) -> CheckedResult | None:
        """Return the result of the job for this node. None if its halves have been done instead."""
        while job := jobs.pop(node, None):
            try:
                if not self._scheduler.roster.trusts(job.agent):
                    raise BadResultError("its agent is set aside")
                return check(future, job, self._client.tensors, self._run, self._source.vocab_size)
            except (BadResultError, MissingError) as error:
                jobs |= (future := self._scheduler.reject(future, job, error)).result()
        return None

    def _audited(self, future: Future, node: range, first: CheckedResult) -> CheckedResult:
        asked: set[str] = set()

        def second_opinion(barring: str) -> CheckedResult | None:
            asked.add(barring)
            audit = self._scheduler.audit(future, node, frozenset(asked))
            if checked := self._checked(audit, node, dict(audit.result())):
                return checked
            # A dispute between two agents must be settled, whatever that costs.
            on_a_cpu = first.outcome.profile.hardware.startswith("cpu")
            is_cheap = on_a_cpu and not self._run.recipe.lora
            return self._computed_here(future, node) if is_cheap or len(asked) > 1 else None

        sort = future.request.job_type, len(node)
        return self._auditor.review(future.request.key(node), sort, first, second_opinion)

    def _computed_here(self, future: Future, node: range) -> CheckedResult:
        is_teachers = self._run.teacher and KINDS[future.request.job_type].weights == "teacher"
        replica = self._teacher if is_teachers else self._replica
        Follower(replica.weights).reach(
            future.params, self._client.tensors, self._client.get_version
        )
        tree = TreeSum(self._source.layout, self.tree.codec)
        outcome, rows, total = tree.compute(replica, future.request, node, lambda: None)
        if not isinstance(total, RoundedGradient):
            return CheckedResult(COORDINATOR, outcome, OutputRows(rows))
        coded = CodedVector.empty(len(total.vector), total.codec).encode(total.vector)
        return CheckedResult(COORDINATOR, outcome, coded)

    @cached_property
    def _replica(self) -> Replica:
        config, loss = self._config, loss_of(self._run)
        threads = config.agent_threads or 1
        return local_replica(config, self._source, self._run.workload, CPU, threads, loss)

    @cached_property
    def _teacher(self) -> Replica:
        assert self._run.workload.teacher_pass
        place = CPU, self._config.agent_threads or 1, loss_of(self._run)
        return local_teacher(self._config, self._source, self._run.workload.teacher_pass, *place)
