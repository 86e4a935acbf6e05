"""The documents that are written only for people to watch. Nothing is decided by them."""

from typing import Literal

from pydantic import Field

from cloud_agents.jobs import Count, Document, Name, Record, Text

PROGRESS_ID = "progress"
CURVES_ID = "curves"
QUEUED_PREFIX, RECORD_PREFIX = "queued-", "record-"

Phase = Literal[
    "starting", "teaching", "training", "evaluating", "scoring", "saving", "finishing", "finished"
]


class AgentProgress(Record):
    """`silent` is the seconds since its last heartbeat, and `tokens` what it did in this term.

    `tokens_per_second` is its part of the run's. Its last transfers went at so many Mbit/s.
    """

    silent: float
    gone: bool
    tokens: Count
    tokens_per_second: float | None
    remark: Text | None = None
    is_working: bool = False
    mbits_down: float | None = None
    mbits_up: float | None = None


class AwaitedJob(Record):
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
    waits: list[AwaitedJob] = Field(default_factory=list)
    updated_at: str | None = None


class Sample(Record):
    prompt: Text
    answer: Text
    scores: dict[str, float | None]


class Curves(Document):
    """`charts` has the points of each labelled line of each chart.

    Agents may read it, so the `answers` lack their references, which no job has shown them.
    """

    step: Count
    charts: dict[str, dict[str, list[tuple[float, float]]]]
    answers: list[Sample]


class Credit(Record):
    """This is a machine's work that has counted: tokens in the loss, and seconds of compute."""

    tokens: Count = 0
    seconds: float = 0

    def __add__(self, other: "Credit") -> "Credit":
        seconds = round(self.seconds + other.seconds, 3)
        return Credit(tokens=self.tokens + other.tokens, seconds=seconds)


class TermRecord(Document):
    """This is what the pool keeps for good of a term: how far it came, and who did the work."""

    record: Literal["unfinished", "finished"]
    term: Count
    run_id: Name
    run_name: str
    step: Count
    steps: Count
    eval_loss: float | None
    scores: dict[str, float]
    credit: dict[str, Credit]
    updated_at: str


class QueueEntry(Document):
    """This is a coordinator that waits for the pool. The lowest `ticket` has the next turn."""

    queued: Literal["waiting", "done"] = "waiting"
    ticket: int = 0
    run_id: Name
    run_name: str
    machine: str
    updated_at: str | None = None
