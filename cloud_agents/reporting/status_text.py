"""A pool's status in words, and as the tables of a terminal."""

from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from cloud_agents.jobs import Pause
from cloud_agents.reporting.console import plain
from cloud_agents.reporting.status import Status
from cloud_agents.system.units import duration, size

PLAINLY = {"ready": "waiting", "unfit": "stays out"}
CREDIT = ("share", "tokens", "hours", "runs")


def state_of(agent: Status) -> str:
    state = str(Pause(**agent["pause"]) if agent["pause"] else agent["state"])
    return PLAINLY.get(state, state)


def credit_of(name: str, status: Status) -> list[str]:
    credit = status["credit"].get(name) or dict.fromkeys(CREDIT, 0)
    share = f"{credit['share']:.0%}" if credit["share"] else ""
    return [share, f"{credit['tokens']:,}", f"{credit['hours']:,.2f}", f"{credit['runs']:,}"]


def last_seen(status: Status) -> dict[str, str]:
    """Return it for each machine that is invited or has credit. Only the admin is told."""
    invited = {each["name"]: _ago(each["last_seen_seconds"]) for each in status["machines"]}
    return dict(sorted((dict.fromkeys(status["credit"], "") | invited).items()))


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
        absent = [[a["name"], state_of(a), *[""] * 5, a["device"]] for a in status["absent"]]
        parts.append(_table(heads, [*map(_agent_row, agents), *absent]))
        notes = [(agent["name"], agent[key]) for agent in agents for key in ("reason", "advice")]
        parts += [_text(f"{name}: {note}") for name, note in notes if note]
    if machines := last_seen(status):
        rows = [[name, *credit_of(name, status), ago] for name, ago in machines.items()]
        parts.append(_table(("machine", *CREDIT, "last seen"), rows))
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


def _ago(seconds: float | None) -> str:
    return "never" if seconds is None else "now" if seconds < 1 else f"{duration(seconds)} ago"


def _agent_row(agent: Status) -> list[str]:
    speed, share = agent["tokens_per_second"], agent["share"]
    return [
        agent["name"],
        state_of(agent),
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
