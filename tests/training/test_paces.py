"""Agents are compared only by their times at the same kind of work."""

from types import SimpleNamespace

from cloud_agents.jobs import Manifest, Params, Result
from cloud_agents.scheduler.attempts import Attempts
from cloud_agents.scheduler.roster import Roster
from cloud_agents.scheduler.work import Work

PARAMS = Params(
    version=0, weights=Manifest(area="a", name="w", dtype="float32", length=1, hash=None)
)


def test_equal_agents_share_a_step_though_one_has_lately_written_more_answers():
    def note(*_, **__):
        pass

    def offer(job_type, count):
        works = [Work(f"at-{now}-{n}", job_type, PARAMS, cost=1) for n in range(count)]
        return attempts.offer(works, now)

    now, roster = 0, Roster("jobs", 15, note)
    attempts = Attempts(None, roster, 300, SimpleNamespace(bytes_up=0, bytes_down=0), note)
    for name in ("ann", "bob"):
        roster.member(name, now).ready = True
    for job_type, count, seconds in [("gradient_computation", 2, 1), *[("generation", 1, 9)] * 6]:
        roster.members["bob"].ready = count == 2
        jobs, now = offer(job_type, count), now + seconds
        for job in jobs:
            attempts.hear(
                job.replace(agent=job.offered_to, status="completed", result=Result()), now
            )
    roster.members["bob"].ready = True
    assert sorted(job.offered_to for job in offer("gradient_computation", 2)) == ["ann", "bob"]
