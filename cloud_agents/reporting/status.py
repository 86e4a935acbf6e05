"""A pool's status, as data and as text."""

from typing import Any

from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from cloud_agents.checkpoints.shards.holders import HolderIndex
from cloud_agents.jobs import DIED, Heartbeat, ShardSet
from cloud_agents.reporting.causes import Cause, cause_of
from cloud_agents.reporting.console import plain
from cloud_agents.reporting.observer import Snapshot
from cloud_agents.system.units import duration, size

FORMAT = 1
PROGRESS = (
    *("phase", "step", "steps", "loss", "eval_loss", "scores"),
    *("seconds_left", "speedup", "tokens_per_second"),
)
PLAINLY = {"ready": "waiting", "unfit": "stays out"}

Status = dict[str, Any]


def status_without_pool(cause: Cause) -> Status:
    lists = ("agents", "absent", "queued", "checkpoints", "machines", "elsewhere")
    empty: Status = {"run": None, **{name: [] for name in lists}}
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
    return status | {
        "agents": [_agent(agent, seen) for agent in seen.agents],
        "absent": [_absent(agent) for agent in seen.absent],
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
        **agent.model_dump(
            include={"id", "name", "machine", "device", "memory", "advice", "reason"}
        ),
        "state": (told and told.remark) or ("computing" if is_computing else agent.state),
        "tokens_per_second": told and told.tokens_per_second,
        "share": told.tokens / tokens if told and tokens else None,
        "last_heartbeat_seconds": round(seen.heard[agent.id], 1),
    }


def _absent(agent: Heartbeat) -> Status:
    state = "silent" if agent.state != "left" else "died" if agent.reason == DIED else "left"
    return agent.model_dump(include={"id", "name", "machine", "device"}) | {"state": state}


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


def rendered(status: Status) -> RenderableType:
    """Every cell is `Text`, so that no name is taken for markup."""
    parts: list[RenderableType] = [_text(_headline(status["run"]))] if status["run"] else []
    parts.append(_text(status["waiting_for"], "bold"))
    parts += [
        _text(f"{e['name']} on {e['machine']} is queued behind it.") for e in status["queued"]
    ]
    parts += [_text(f"{folder} is going too, on another pool.") for folder in status["elsewhere"]]
    if (agents := status["agents"]) or status["absent"]:
        heads = ("agent", "state", "tokens/s", "share", "memory", "peak", "heard", "device")
        absent = [[a["name"], a["state"], *[""] * 5, a["device"]] for a in status["absent"]]
        parts.append(_table(heads, [*map(_agent_row, agents), *absent]))
        notes = [(agent["name"], agent[key]) for agent in agents for key in ("reason", "advice")]
        parts += [_text(f"{name}: {note}") for name, note in notes if note]
    if invited := status["machines"]:
        parts.append(
            _table(("invited", "last seen"), [[each["name"], _ago(each)] for each in invited])
        )
    for each in status["checkpoints"]:
        heads_of_shards = (f"step {each['step']}", "layers", "size", "state", "holders")
        rows = [_shard_row(n, shard, each["replicas"]) for n, shard in enumerate(each["shards"], 1)]
        parts.append(_table(heads_of_shards, rows))
    return Group(*parts)


def _headline(run: Status) -> str:
    facts = [f"{run['name']} on {run['machine']}"]
    if run["steps"]:
        facts.append(f"step {run['step']:,} of {run['steps']:,} ({run['step'] / run['steps']:.0%})")
    facts += [
        f"{k.replace('_', ' ')} {run[k]:.4f}" for k in ("loss", "eval_loss") if run[k] is not None
    ]
    facts += [f"{name} {value:.4g}" for name, value in (run["scores"] or {}).items()]
    if run["tokens_per_second"]:
        facts.append(f"{run['tokens_per_second']:,.0f} tokens/s")
    if run["speedup"]:
        facts.append(f"{run['speedup']:.2f} times as fast as its fastest agent alone")
    if run["seconds_left"] and run["phase"] != "finished":
        facts.append(f"{duration(run['seconds_left'])} left")
    return ", ".join(facts)


def _ago(machine: Status) -> str:
    seconds = machine["last_seen_seconds"]
    return "never" if seconds is None else "now" if seconds < 1 else f"{duration(seconds)} ago"


def _agent_row(agent: Status) -> list[str]:
    speed, share = agent["tokens_per_second"], agent["share"]
    return [
        agent["name"],
        PLAINLY.get(state := str(agent["state"]), state),
        f"{speed:,.0f}" if speed else "",
        "" if share is None else f"{share:.0%}",
        *(", ".join(size(each[kind]) for each in agent["memory"]) for kind in ("current", "peak")),
        f"{duration(agent['last_heartbeat_seconds'])} ago",
        agent["device"],
    ]


def _shard_row(number: int, shard: Status, wanted: int | None) -> list[str]:
    copies = shard["copies"]
    state = {0: "MISSING", 1: "1 copy, available"}.get(copies, f"{copies} copies, redundant")
    state += f", {wanted} wanted" if wanted and copies < wanted else ""
    layers = f"{shard['first_layer']} to {shard['last_layer']}"
    return [f"shard {number}", layers, size(shard["size"]), state, ", ".join(shard["holders"])]


def _table(heads: tuple[str, ...], rows: list[list[str]]) -> RenderableType:
    table = Table(*heads, box=None, pad_edge=False)
    for column in table.columns[1:-1]:
        column.no_wrap = True
    for row in rows:
        table.add_row(*map(_text, row))
    return Group(Text(), table)


def _text(text: str, style: str = "") -> Text:
    return Text(plain(text).replace("\n", " "), style, overflow="fold")
