"""What a pool is waiting for, as a word for programs and a sentence for people."""

from typing import NamedTuple

from cloud_agents.jobs import Heartbeat
from cloud_agents.pool.progress import AwaitedJob, RunProgress
from cloud_agents.reporting.observer import Snapshot
from cloud_agents.system.units import duration, size

LATE_FACTOR, LATE_SECONDS = 2.0, 1.0
BUSY = {
    "scoring": "The coordinator is waiting for your reward or score functions.",
    "saving": "The coordinator is saving a checkpoint.",
    "finishing": "The coordinator is exporting the model.",
}


class Cause(NamedTuple):
    word: str
    sentence: str


def cause_of(seen: Snapshot, own_run: str | None) -> Cause:
    """`own_run` is the id of the run that the user named, if any."""
    leader, progress = seen.leader, seen.progress
    if leader is None:
        return Cause("no_run", "No run has started in this pool.")
    for entry in seen.queued:
        if own_run == entry.run_id != leader.run_id:
            ahead = f"the run {leader.run_name} is ahead of it, on {leader.machine}"
            return Cause("another_run", f"{entry.run_name} is waiting for the pool: {ahead}.")
    if progress and progress.phase == "finished":
        return Cause("finished", "The run is finished.")
    if not seen.leader_is_alive:
        state = "has stopped" if leader.released else "does not answer"
        return Cause(
            "no_coordinator",
            f"The coordinator on {leader.machine} {state}. Run its command again to resume.",
        )
    if progress and progress.phase in BUSY:
        return Cause(progress.phase, BUSY[progress.phase])
    if progress is None or progress.phase == "starting":
        return Cause("starting", "The coordinator is loading the run.")
    return _of_agents(seen, progress, leader.database)


def _of_agents(seen: Snapshot, progress: RunProgress, database: str | None) -> Cause:
    step = min(progress.step + 1, progress.steps)
    what = "The evaluation" if progress.phase == "evaluating" else f"Step {step}"
    ours = {agent.id: agent for agent in seen.agents if agent.serves == database}
    usable = [a for a in ours.values() if not ((told := progress.agents.get(a.id)) and told.remark)]
    waits = sorted((w for w in progress.waits if w.agent in ours), key=lambda w: -w.seconds)
    if not waits and not any(agent.state == "ready" for agent in usable):
        return _download(what, usable) or _without_agents(what, usable, seen.agents)
    if cause := _download(what, [ours[wait.agent or ""] for wait in waits]):
        return cause
    if waits and _is_late(late := waits[0], progress):
        usual = f", where the fastest agent needs {duration(late.usual)}" if late.usual else ""
        return Cause(
            "straggler",
            f"{what} is waiting for a straggler: {ours[late.agent or ''].name} has been at "
            f"{late.key} for {duration(late.seconds)}{usual}.",
        )
    if not progress.waits:
        return Cause("applying", f"{what} has its results, and the coordinator is applying them.")
    count = len({wait.agent for wait in waits})
    return Cause("computing", f"{what} is waiting for {count} agent(s) to compute its jobs.")


def _without_agents(what: str, agents: list[Heartbeat], everyone: list[Heartbeat]) -> Cause:
    for agent in agents:
        if agent.state == "loading":
            return Cause("loading", f"{what} is waiting for {agent.name} to load the model.")
    unfit = [f" {a.name} stays out: {a.reason}." for a in agents if a.state == "unfit"]
    if paused := next((agent for agent in everyone if agent.pause), None):
        others = f"{paused.name} is {paused.pause}.{''.join(unfit[:1])}"
        return Cause("paused", f"{what} is waiting for an agent. {others}")
    advice = "Add one with: cloud-agents agent"
    return Cause(
        "no_agents",
        f"{what} is waiting for an agent, and there is none.{''.join(unfit[:1])} {advice}",
    )


def _is_late(wait: AwaitedJob, progress: RunProgress) -> bool:
    if (told := progress.agents.get(wait.agent or "")) and told.remark == "stalled":
        return True
    return wait.usual is not None and wait.seconds > LATE_FACTOR * wait.usual + LATE_SECONDS


def _download(what: str, agents: list[Heartbeat]) -> Cause | None:
    for agent in agents:
        if download := agent.download:
            amount = f" ({size(download.done)} of {size(download.size)})" if download.size else ""
            waits = f"{what} is waiting for {agent.name} to download {download.what}{amount}."
            return Cause("download", waits)
    return None
