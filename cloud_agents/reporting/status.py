"""A pool's status as data, which `status` prints and the dashboard draws."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

from cloud_agents.checkpoints.shards.holders import HolderIndex
from cloud_agents.jobs import DIED, Heartbeat, ShardSet
from cloud_agents.pool.accounts import machine_name
from cloud_agents.pool.progress import Credit
from cloud_agents.reporting.causes import Cause, cause_of
from cloud_agents.reporting.observer import Snapshot

FORMAT = 1
EARLIER_RUNS = 20
PROGRESS = (
    *("phase", "step", "steps", "loss", "eval_loss", "scores"),
    *("seconds_left", "speedup", "tokens_per_second"),
)

Status = dict[str, Any]


def status_without_pool(cause: Cause) -> Status:
    lists = ("agents", "absent", "queued", "checkpoints", "machines", "elsewhere", "earlier")
    empty: Status = {"run": None, "credit": {}, **{name: [] for name in lists}}
    return {"format": FORMAT, "cause": cause.word, "waiting_for": cause.sentence, **empty}


def status_of(seen: Snapshot, own_run: str | None) -> Status:
    status, leader = status_without_pool(cause_of(seen, own_run)), seen.leader
    if leader:
        progress = {name: getattr(seen.progress, name, None) for name in PROGRESS}
        status["run"] = {
            "name": leader.run_name,
            "machine": leader.machine,
            "term": leader.term,
            **progress,
        }
    holders = HolderIndex(seen.agents)
    sets = {each.id: each for each in (*(seen.orders.sets if seen.orders else []), *holders.sets())}
    ours = [each for each in sets.values() if leader is None or each.run_name == leader.run_name]
    terms = ((each.run_id, each.credit) for each in seen.records)
    return status | {
        "agents": [_agent(agent, seen) for agent in seen.agents],
        "absent": [_absent(agent, seen) for agent in seen.absent],
        "credit": total_credit(terms, leader.run_id if leader else None),
        "earlier": _earlier_runs(seen),
        "queued": [{"name": each.run_name, "machine": each.machine} for each in seen.queued],
        "checkpoints": [
            _checkpoint(each, holders, seen) for each in sorted(ours, key=lambda s: s.version)
        ],
    }


def _agent(agent: Heartbeat, seen: Snapshot) -> Status:
    known = seen.progress.agents if seen.progress else {}
    told, tokens = known.get(agent.id), sum(each.tokens for each in known.values())
    is_computing = agent.state == "ready" and (agent.has_jobs or (told and told.is_working))
    return {
        **_describe_agent(agent, seen),
        **agent.model_dump(include={"advice", "reason"}),
        "memory": [each.model_dump(include={"current", "peak"}) for each in agent.memory],
        "state": (told and told.remark) or ("computing" if is_computing else agent.state),
        "tokens_per_second": told and told.tokens_per_second,
        "share": told.tokens / tokens if told and tokens else None,
        "mbits_down": told and told.mbits_down,
        "mbits_up": told and told.mbits_up,
        "last_heartbeat_seconds": round(seen.heard[agent.id], 1),
    }


def _absent(agent: Heartbeat, seen: Snapshot) -> Status:
    state = "silent" if agent.state != "left" else "died" if agent.reason == DIED else "left"
    is_restarting = agent.pause and state == "left"  # Its next process is about to say so too.
    return _describe_agent(agent, seen) | (
        {"state": "paused"} if is_restarting else {"state": state, "pause": None}
    )


def _describe_agent(agent: Heartbeat, seen: Snapshot) -> Status:
    named = agent.model_dump(include={"id", "name", "machine", "device"})
    named["pause"] = agent.pause and agent.pause.model_dump(include={"why", "until"})
    return named | {"credited_to": machine_name(seen.pool, agent.id, agent.machine)}


def total_credit(
    terms: Iterable[tuple[str, Mapping[str, Credit]]], current_run: str | None
) -> dict[str, Status]:
    """Add up the credit of terms, each given with its run. `share` is of the current run alone."""
    totals: dict[str, Credit] = defaultdict(Credit)
    runs, latest = defaultdict(set), Counter[str]()
    for run, credit in terms:
        for name, more in credit.items():
            totals[name] += more
            runs[name].add(run)
            latest[name] += more.tokens if run == current_run else 0
    return {
        name: {
            "tokens": total.tokens,
            "hours": round(total.seconds / 3600, 6),
            "runs": len(runs[name]),
            "share": latest[name] / latest.total() if latest[name] else None,
        }
        for name, total in sorted(totals.items())
    }


def _earlier_runs(seen: Snapshot) -> list[Status]:
    """Return the runs that have ended, newest first."""
    going = seen.leader and seen.leader_is_alive and seen.leader.run_id
    last = {each.run_id: each for each in seen.records if each.run_id != going}
    return [
        {"name": each.run_name, "state": "finished" if each.record == "finished" else "stopped"}
        | each.model_dump(include={"step", "steps", "eval_loss", "scores"})
        for each in sorted(last.values(), key=lambda each: -each.term)[:EARLIER_RUNS]
    ]


def _checkpoint(manifest: ShardSet, holders: HolderIndex, seen: Snapshot) -> Status:
    names = {agent.id: agent.name for agent in seen.agents}
    shards = [
        {
            **shard.model_dump(),
            "holders": [names[holder] for holder in holders.holders_of(shard)],
            "copies": (copies := holders.copies(shard)),
            "available": copies > 0,
            "redundant": copies > 1,
        }
        for shard in manifest.shards
    ]
    return {
        "run": manifest.run_name,
        "step": manifest.version,
        "replicas": seen.orders.replicas if seen.orders else None,
        "shards": shards,
    }
