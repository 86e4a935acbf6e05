"""The documents that are written only for people to watch. Nothing is decided by them."""

from typing import Literal

from pydantic import Field

from cloud_agents.jobs import Count, Document, Name, Record, Text

PROGRESS_ID = "progress"
QUEUED_PREFIX = "queued-"

Phase = Literal["starting", "training", "evaluating", "scoring", "saving", "finishing", "finished"]


class AgentProgress(Record):
    """`silent` is the seconds since its last heartbeat, and `tokens` what it did in this term.

    `tokens_per_second` is its part of the run's.
    """

    silent: float
    gone: bool
    tokens: Count
    tokens_per_second: float | None
    remark: Text | None = None
    is_working: bool = False


class Wait(Record):
    """The round lacks this job. Its agent has had `seconds`, and the fastest needs `usual`."""

    key: Name
    agent: Name | None
    seconds: float = 0
    usual: float | None = None


class RunProgress(Document):
    phase: Phase
    step: Count
    steps: Count
    loss: float | None = None
    eval_loss: float | None = None
    scores: dict[str, float] = Field(default_factory=dict)
    seconds_left: float | None = None
    speedup: float | None = None
    tokens_per_second: float | None = None
    agents: dict[Name, AgentProgress] = Field(default_factory=dict)
    waits: list[Wait] = Field(default_factory=list)
    updated_at: str | None = None


class Queued(Document):
    """This is a coordinator that waits for the pool. The lowest `ticket` has the next turn."""

    queued: Literal["waiting", "done"] = "waiting"
    ticket: int = 0
    run_id: Name
    run_name: str
    machine: str
    updated_at: str | None = None
