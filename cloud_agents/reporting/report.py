"""`report.html`: one page with no script, which asks the network for nothing."""

from collections import Counter
from html import escape
from operator import itemgetter
from statistics import median

from cloud_agents.config import Settings
from cloud_agents.config.data_sources import DATA_KEYS, sources_in
from cloud_agents.reporting import html, svg
from cloud_agents.reporting.confusion import matrix
from cloud_agents.reporting.history import History, prompt_of, transcript
from cloud_agents.system.units import duration

RELOAD_SECONDS = 10
RELOAD = f'<meta http-equiv="refresh" content="{RELOAD_SECONDS}">'
MARK_KEYS = {"died": "died", "reissued": "job issued again", "resumed": "resumed"}


def page(history: History, config: Settings, steps: int, state: str) -> str:
    """While the `state` is "running", the page reloads itself."""
    keys = [html.key(kind, html.swatch(kind)) for kind in ("compute", "transfer", "idle")]
    keys += [html.key(label, svg.mark(event, 6, 6)) for event, label in MARK_KEYS.items()]
    more = len(history.timeline.lanes) - svg.MAX_LANES
    return f"""{html.head(config.name)}{RELOAD if state == "running" else ""}
<h1>{escape(config.name)} <span class="quiet">{state}</span></h1>
<p>{html.text(_subject(config))}</p>
{_facts(history, steps)}
{html.charts(history.lines(), history.step)}
{_sources(history)}
{matrix(history.evaluation.get("confusion", {}))}
{_mistakes(history)}
{_answers(history)}
{_machines(history)}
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
    line, losses = history.timeline, (history.curves[key].last for key in ("loss", "eval_loss"))
    facts = html.run_facts(history.step, steps, losses, history.scores)
    facts |= {"time": duration(line.end), "agents": str(len(line.lanes))}
    if history.speedups:
        facts["against the fastest agent alone"] = f"{median(history.speedups):.2f} times"
    facts |= {
        "deaths": f"{line.counts['died']:,}",
        "jobs issued again": f"{line.counts['reissued']:,}",
    }
    return html.facts(facts)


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
    return f'<h2>Sources</h2><div class="wide">{html.table(heads, rows)}</div>'


def _mistakes(history: History) -> str:
    last = history.answers.get(history.evaluation.get("step", 0), [])
    rows = [
        [
            prompt_of(line),
            line["reference"],
            line["answer"],
            f"{line['confidence']:.0%}",
            line["row"],
        ]
        for line in last
        if "worst" in line
    ]
    table = html.table(["prompt", "label", "answer", "confidence", "row"], rows, "texts")
    return f"<h2>The most confident mistakes</h2>{table}" if rows else ""


def _answers(history: History) -> str:
    if not history.answers:
        return ""
    heads = "".join(f"<th>at step {step:,}" for step in history.answers)
    rows = []
    *earlier, _ = history.answers.values()
    for shown in history.samples():
        asked = itemgetter("prompt", "reference")
        before = (next((e for e in each if asked(e) == asked(shown)), None) for each in earlier)
        cells = [html.text(prompt_of(shown)), html.text(shown["reference"])]
        for line in (each or {"answer": "", "scores": {}} for each in (*before, shown)):
            scores = html.scores(line["scores"])
            answer = "\n".join(map(html.text, transcript(line)))
            cells += [f'{answer}<div class="quiet">{escape(scores)}</div>']
        rows.append("<tr>" + "".join(f"<td>{cell}" for cell in cells))
    table = f'<table class="texts"><tr><th>prompt<th>reference{heads}{"".join(rows)}</table>'
    return f"<h2>Answers</h2>{table}"


def _shares(history: History) -> str:
    shares, lanes = Counter[str](), history.timeline.of_agent
    for agent, leaves in history.shares.items():
        shares[lanes[agent].name if agent in lanes else agent] += leaves
    rows = "".join(
        f"<tr><td>{escape(name[:40])}<td>{leaves / shares.total():.0%}"
        for name, leaves in shares.most_common(svg.MAX_LANES)
    )
    return f'<table id="shares"><tr><th>agent<th>share of the work{rows}</table>' if rows else ""


def _machines(history: History) -> str:
    total = sum(each.tokens for each in history.credit.values()) or 1
    rows = [
        [name, f"{each.tokens:,}", f"{each.tokens / total:.0%}", duration(each.seconds)]
        for name, each in sorted(history.credit.items(), key=lambda item: -item[1].tokens)
    ]
    table = html.table(["machine", "tokens", "part", "compute"], rows, "machines")
    return f"<h2>Machines</h2>{table}" if rows else ""


def _errors(history: History) -> str:
    if not (errors := history.timeline.errors):
        return ""
    rows = ((duration(e["at"]), e["name"][:40], e["job"], e["text"]) for e in reversed(errors))
    title = f"Failed jobs: the last {len(errors)} of {history.timeline.counts['failed']:,}"
    return f"<h2>{title}</h2>{html.table(['at', 'agent', 'job', 'error'], rows)}"
