"""The dashboard's sections as HTML. The browser replaces only those that have changed."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from html import escape
from importlib.resources import files
from typing import NamedTuple

from cloud_agents.jobs import Pause
from cloud_agents.pool.progress import Curves
from cloud_agents.reporting import html
from cloud_agents.reporting.status import Status
from cloud_agents.reporting.status_text import CREDIT, credit_of, last_seen, state_of
from cloud_agents.system.units import duration

POLICY = f"{html.POLICY}; script-src 'self'; connect-src 'self'; base-uri 'none'"
AT_A_STANDSTILL = ("unreachable", "no_coordinator")
IN_TROUBLE = (*AT_A_STANDSTILL, "refused", "no_agents", "straggler")
FIRST_STEPS = {
    "Keep a pool up": "cloud-agents pool --listen 0.0.0.0",
    "Invite a machine, and run the line that it prints there": "cloud-agents invite NAME",
    "Start a run": "cloud-agents train --config FILE",
}


class View(NamedTuple):
    """A view is all that the page shows of the pool. A guest has only a token."""

    status: Status
    curves: Curves | None = None
    fauxton: str | None = None
    is_guest: bool = False


class Command(NamedTuple):
    """This is a command of this machine that trains, and that a button may stop."""

    pid: int
    folder: str
    is_stopping: bool


def page(sections: dict[str, str]) -> str:
    style = (files(__package__) / "page.css").read_text("utf-8")
    body = "".join(f'<div id="{name}">{part}</div>' for name, part in sections.items())
    return f"""{html.head("Cloud Agents", POLICY)}
<style>{style}</style>
<script src="page.js" defer></script>
<p id="trouble" class="notice warning" role="alert" hidden></p>
{body}
</html>
"""


def sections(view: View, pause: Pause | None, commands: Sequence[Command]) -> dict[str, str]:
    status, curves = view.status, view.curves
    return {
        "title": _title(view),
        "buttons": _buttons(pause, commands),
        "run": _run(status) + _first_steps(view),
        "queue": _queue(status),
        "machines": _machines(status),
        "curves": html.charts(curves.charts, curves.step) if curves and curves.step else "",
        "answers": _answers(curves),
        "earlier": _earlier(status),
    }


def _title(view: View) -> str:
    name = view.status["run"]["name"] if view.status["run"] else "Cloud Agents"
    link = f'<a href="{escape(view.fauxton or "")}" target="_blank" rel="noreferrer">Fauxton</a>'
    return f"<header><h1>{html.text(name)}</h1>{link if view.fauxton else ''}</header>"


def _buttons(pause: Pause | None, commands: Sequence[Command]) -> str:
    def button(action: str, label: str, more: str = "") -> str:
        return f'<button data-action="{action}" {more}>{html.text(label)}</button>'

    parts = [button("pause", "Pause this machine"), button("pause/7200", "Pause for 2 hours")]
    if pause:
        parts = [button("resume", "Resume this machine"), f"<span>This machine is {pause}.</span>"]
    for pid, folder, is_stopping in commands:
        name = folder.replace("\\", "/").rpartition("/")[2]
        question = f'data-ask="Save and stop {escape(folder)}? Its command resumes it."'
        label, more = (f"Saving {name}…", "disabled") if is_stopping else (f"Stop {name}", question)
        parts.append(button(f"stop/{pid}", label, more))
    return "".join(parts)


def _run(status: Status) -> str:
    kind = "notice warning" if status["cause"] in IN_TROUBLE else "notice"
    notice = (
        f'<p class="{kind}" data-cause="{status["cause"]}">{html.text(status["waiting_for"])}</p>'
    )
    if not (run := status["run"]) or not run["steps"]:
        return notice
    is_going = run["phase"] != "finished" and status["cause"] not in AT_A_STANDSTILL
    losses = run["loss"], run["eval_loss"]
    facts = html.run_facts(run["step"], run["steps"], losses, run["scores"] or {})
    if is_going and run["tokens_per_second"]:
        facts["tokens a second"] = f"{run['tokens_per_second']:,.0f}"
    if is_going and run["speedup"]:
        facts["against the fastest agent alone"] = f"{run['speedup']:.2f} times"
    if is_going and run["seconds_left"]:
        facts["time left"] = duration(run["seconds_left"])
    bar = f'<progress value="{run["step"]}" max="{run["steps"]}"></progress>'
    return f"{notice}{bar}{html.facts(facts)}"


def _first_steps(view: View) -> str:
    if view.status["cause"] not in ("no_pool", "no_run"):
        return ""
    steps = list(FIRST_STEPS.items())[0 if view.status["cause"] == "no_pool" else 1 :]
    if view.is_guest:
        steps = [
            ("Lend this machine, and it joins the next run", "cloud-agents agent --join TOKEN")
        ]
    items = "".join(f"<li>{what}:<br><code>{command}</code>" for what, command in steps)
    return f"<h2>What to do</h2><ol>{items}</ol>"


def _machines(status: Status) -> str:
    seen = last_seen(status)
    agents: dict[str, list[Status]] = defaultdict(list, {name: [] for name in seen})
    for agent in (*status["agents"], *status["absent"]):
        agents[agent["credited_to"]].append(agent)
    shares, rows = {name: each["share"] for name, each in status["credit"].items()}, []
    for name in sorted(agents, key=lambda name: (not agents[name], -(shares.get(name) or 0), name)):
        own = agents[name]
        states = Counter(map(state_of, own))
        state = ", ".join(f"{count} {k}" if own[1:] else k for k, count in states.items())
        away = {"": "away", "never": "not seen yet"}.get(ago := seen.get(name, ""), f"seen {ago}")
        speed = sum(agent.get("tokens_per_second") or 0 for agent in own)
        figures = [f"{speed:,.0f}" if speed else "", _link(own)]
        device = ", ".join(dict.fromkeys(agent["device"] for agent in own if agent["device"]))
        rows.append([name, state or away, *figures, *credit_of(name, status), device])
    heads = ["machine", "state", "tokens/s", "link, Mbit/s", *CREDIT, "device"]
    notes = {f"{a['name']}: {a[k]}" for a in status["agents"] for k in ("reason", "advice") if a[k]}
    told = "".join(f'<p class="quiet">{html.text(note)}</p>' for note in sorted(notes)[:10])
    return f"<h2>Machines</h2>{html.table(heads, rows, 'cards')}{told}" if rows else ""


def _link(agents: list[Status]) -> str:
    ways = {"↓": "mbits_down", "↑": "mbits_up"}
    rates = {sign: max((a.get(k) or 0 for a in agents), default=0) for sign, k in ways.items()}
    return " ".join(f"{sign}{r:,.{0 if r >= 10 else 1}f}" for sign, r in rates.items() if r)


def _answers(curves: Curves | None) -> str:
    if not (curves and curves.answers):
        return ""
    rows = [[each.prompt, each.answer, html.scores(each.scores)] for each in curves.answers]
    table = html.table(["prompt", "answer", "scores"], rows, "texts cards")
    return f"<h2>Answers at the last evaluation</h2>{table}"


def _queue(status: Status) -> str:
    rows = [[each["name"], each["machine"]] for each in status["queued"]]
    return f"<h2>Queue</h2>{html.table(['run', 'from'], rows, 'cards')}" if rows else ""


def _earlier(status: Status) -> str:
    rows = [
        [
            run["name"],
            run["state"],
            f"{run['step']:,} of {run['steps']:,}",
            "" if run["eval_loss"] is None else f"{run['eval_loss']:.4f}",
            html.scores(run["scores"]),
        ]
        for run in status["earlier"]
    ]
    table = html.table(["run", "state", "step", "evaluation loss", "scores"], rows, "cards")
    return f"<h2>Finished runs</h2>{table}" if rows else ""
