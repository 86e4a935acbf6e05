"""A piece of work, and the attempts at it. However many finish, one result counts."""

from collections import deque
from dataclasses import dataclass, field

from cloud_agents.errors import BadResultError
from cloud_agents.jobs import Job, JobType, Outcome, Params


@dataclass(eq=False)
class Work:
    """Work is what a job asks for, whoever does it. Once it is submitted, it is the scheduler's.

    `cost` is in tokens trained on. Agents in `barred` have had their say on it. Work that is
    `eager` goes to any agent with room for it, and waits for no faster one.
    """

    key: str
    job_type: JobType
    params: Params
    cost: float
    result_bytes: int = 0
    eager: bool = False
    is_done: bool = False
    issued: int = 0
    attempts: list["Attempt"] = field(default_factory=list)
    completed: deque[Job] = field(default_factory=deque)
    deaths: int = 0
    timeouts: int = 0
    errors: int = 0
    failed_at: float = 0.0
    failed_by: set[str] = field(default_factory=set)
    barred: set[str] = field(default_factory=set)

    def next_job(self, agent: str | None) -> Job:
        self.issued += 1
        return Job(
            id=f"{self.key}-attempt-{self.issued}",
            job_type=self.job_type,
            key=self.key,
            attempt=self.issued,
            offered_to=agent,
            params=self.params,
        )

    def outcome_of(self, job: Job) -> Outcome:
        """Return what a completed attempt found, if it is an answer to this very work."""
        params, result = self.params, job.result
        if result is None or result.outcome is None:
            raise BadResultError("the result is empty")
        if result.weights_hash != params.weights_hash:
            raise BadResultError(f"the result is not of version {params.version} of the weights")
        if (tokens := result.outcome.tokens) != params.tokens:
            raise BadResultError(f"the result counts {tokens} tokens in place of {params.tokens}")
        return result.outcome


@dataclass(eq=False)
class Attempt:
    """An attempt is an open job document. It has no agent if none was there when it was written."""

    id: str
    work: Work
    agent: str | None
    offered_at: float
    running: bool = False
