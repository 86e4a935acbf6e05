"""`report.html`: one page with no script, which asks the network for nothing."""

from collections import Counter
from collections.abc import Iterable, Sequence
from html import escape
from importlib.resources import files
from operator import itemgetter
from statistics import median

from cloud_agents.checkpoints.journal import Line, in_proportion
from cloud_agents.config import Settings
from cloud_agents.config.data_sources import DATA_KEYS, sources_in
from cloud_agents.reporting import svg
from cloud_agents.reporting.confusion import matrix
from cloud_agents.reporting.history import History
from cloud_agents.system.units import duration

POLICY = "default-src 'none'; style-src 'unsafe-inline'; img-src data:"
RELOAD_SECONDS, LONGEST_TEXT = 10, 500
RELOAD = f'<meta http-equiv="refresh" content="{RELOAD_SECONDS}">'
MARK_KEYS = {"died": "died", "reissued": "job issued again", "resumed": "resumed"}


def head(title: str) -> str:
    return f"""<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="{POLICY}">
<link rel="icon" href="data:,">
<title>{escape(title)}</title>
<style>{(files(__package__) / "report.css").read_text("utf-8")}</style>"""


def page(history: History, config: Settings, steps: int, state: str) -> str:
    """While the `state` is "running", the page reloads itself."""
    keys = [_key(kind, swatch(kind)) for kind in ("compute", "transfer", "idle")]
    keys += [_key(label, svg.mark(event, 6, 6)) for event, label in MARK_KEYS.items()]
    more = len(history.timeline.lanes) - svg.MAX_LANES
    return f"""{head(config.name)}{RELOAD if state == "running" else ""}
<h1>{escape(config.name)} <span class="quiet">{state}</span></h1>
<p>{_shortened(_subject(config))}</p>
<dl>{_facts(history, steps)}</dl>
<div class="charts">{"".join(_chart(history, *each) for each in history.charts().items())}</div>
{_sources(history)}
{matrix(history.evaluation.get("confusion", {}))}
{_mistakes(history)}
{_answers(history)}
<h2>Agents{" ".join(keys)}</h2>
{svg.timeline(history.timeline)}
{f'<p class="quiet">{more} more are not drawn.</p>' if more > 0 else ""}
{_shares(history)}
{_errors(history)}
</html>
"""


def _subject(config: Settings) -> str:
    model = config.model_id
    if config.architecture:
        model = f"A new {config.architecture['model_type']} model"
    how = f"{config.objective.upper()}{' and LoRA' if config.lora else ''}"
    data, held_out = (", ".join(s.path for s in sources_in(getattr(config, k))) for k in DATA_KEYS)
    return f"{model}, trained with {how} on {data}" + (
        f", and evaluated on {held_out}" if held_out else ""
    )


def _facts(history: History, steps: int) -> str:
    line, losses = history.timeline, {"loss": "loss", "eval_loss": "evaluation loss"}
    facts = {"step": f"{history.step:,} of {steps:,}"}
    facts |= {
        n: f"{last:.4f}" for k, n in losses.items() if (last := history.curves[k].last) is not None
    }
    facts |= {escape(name): f"{value:.4g}" for name, value in history.scores.items()}
    facts |= {"time": duration(line.end), "agents": str(len(line.lanes))}
    if history.speedups:
        facts["against the fastest agent alone"] = f"{median(history.speedups):.2f} times"
    facts |= {
        "deaths": f"{line.counts['died']:,}",
        "jobs issued again": f"{line.counts['reissued']:,}",
    }
    return "".join(f"<div><dt>{name}</dt><dd>{value}</dd></div>" for name, value in facts.items())


def _chart(history: History, title: str, labels: dict[str, str]) -> str:
    keys = [_key(label, swatch(f"s{n}")) for n, label in enumerate(labels.values()) if label]
    lines = [svg.Series(history.curves[key].points(), f"s{n}") for n, key in enumerate(labels)]
    drawn = svg.chart(lines, history.step)
    return f"<section><h2>{escape(title)}{' '.join(keys)}</h2>{drawn}</section>"


def _sources(history: History) -> str:
    if not (sources := history.evaluation.get("sources")):
        return ""
    rows = []
    for name, own in sources.items():
        values = [own["eval_loss"], *map(own["scores"].get, history.scores)]
        rows.append(
            [name, f"{own['examples']:,}", *("" if v is None else f"{v:.4f}" for v in values)]
        )
    heads = ["source", "examples", "evaluation loss", *history.scores]
    return f'<h2>Sources</h2><div class="wide">{_table(heads, rows)}</div>'


def _mistakes(history: History) -> str:
    last = history.answers.get(history.evaluation.get("step", 0), [])
    rows = [
        [_prompt(line), line["reference"], line["answer"], f"{line['confidence']:.0%}", line["row"]]
        for line in last
        if "worst" in line
    ]
    table = _table(["prompt", "label", "answer", "confidence", "row"], rows, "texts")
    return f"<h2>The most confident mistakes</h2>{table}" if rows else ""


def _table(heads: Sequence[str], rows: Iterable[Sequence[str]], kind: str = "") -> str:
    body = ("<tr>" + "".join(f"<td>{_shortened(cell)}" for cell in row) for row in rows)
    first = "".join(f"<th>{escape(head)}" for head in heads)
    return f'<table class="{kind}"><tr>{first}{"".join(body)}</table>'


def _prompt(line: Line) -> str:
    return line["prompt"] if isinstance(line["prompt"], str) else str(line["prompt"][-1]["content"])


def _answers(history: History) -> str:
    if not history.answers:
        return ""
    heads = "".join(f"<th>at step {step:,}" for step in history.answers)
    rows = []
    *earlier, last = history.answers.values()
    for shown in in_proportion([line for line in last if "worst" not in line]):
        asked = itemgetter("prompt", "reference")
        before = (next((e for e in each if asked(e) == asked(shown)), None) for each in earlier)
        cells = [_shortened(_prompt(shown)), _shortened(shown["reference"])]
        for line in (each or {"answer": "", "scores": {}} for each in (*before, shown)):
            scores = ", ".join(f"{n} {v:.3g}" for n, v in line["scores"].items() if v is not None)
            cells += [f'{_shortened(line["answer"])}<div class="quiet">{escape(scores)}</div>']
        rows.append("<tr>" + "".join(f"<td>{cell}" for cell in cells))
    table = f'<table class="texts"><tr><th>prompt<th>reference{heads}{"".join(rows)}</table>'
    return f"<h2>Answers</h2>{table}"


def _shortened(text: str | None) -> str:
    text = text or ""
    return escape(f"{text[:LONGEST_TEXT]}…" if len(text) > LONGEST_TEXT else text)


def _shares(history: History) -> str:
    shares, lanes = Counter[str](), history.timeline.of_agent
    for agent, leaves in history.shares.items():
        shares[lanes[agent].name if agent in lanes else agent] += leaves
    rows = "".join(
        f"<tr><td>{escape(name[:40])}<td>{leaves / shares.total():.0%}"
        for name, leaves in shares.most_common(svg.MAX_LANES)
    )
    return f'<table id="shares"><tr><th>agent<th>share of the work{rows}</table>' if rows else ""


def _errors(history: History) -> str:
    if not (errors := history.timeline.errors):
        return ""
    cells = ((duration(e["at"]), e["name"][:40], e["job"], e["text"]) for e in reversed(errors))
    rows = "".join("<tr>" + "".join(f"<td>{escape(cell)}" for cell in row) for row in cells)
    title = f"Failed jobs: the last {len(errors)} of {history.timeline.counts['failed']:,}"
    return f"<h2>{title}</h2><table><tr><th>at<th>agent<th>job<th>error{rows}</table>"


def _key(label: str, shape: str) -> str:
    return f'<span class="key"><svg viewBox="0 0 12 12">{shape}</svg>{label}</span>'


def swatch(kind: str) -> str:
    return f'<rect class="{kind}" width="12" height="12"/>'
