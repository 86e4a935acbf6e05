"""What `evaluate` gives: figures for programs, tables for people, and the answers in a file."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import yaml

from cloud_agents.config.criterion import LOSS
from cloud_agents.inference.evaluation import EvaluationResult
from cloud_agents.reporting.console import plain
from cloud_agents.system.ownership import OwnFiles

FORMAT = 1
FOLDER = "evaluations"
CONFUSIONS_SHOWN = 10


def figures_of(measured: EvaluationResult) -> dict[str, Any]:
    found = measured.evaluation
    figures: dict[str, Any] = {"format": FORMAT, "step": measured.step, "examples": found.examples}
    figures |= {LOSS: found.loss, "scores": found.scores}
    if found.sources:
        figures["sources"] = found.by_source()
    if confusion := found.confusion:
        figures |= {"classes": confusion.classes(), "confusion": confusion.by_true_label()}
    return figures


def tables_of(figures: dict[str, Any]) -> Iterator[str]:
    means = {LOSS: figures[LOSS], **figures["scores"]}
    yield _table([["step", figures["step"]], ["examples", figures["examples"]], *means.items()])
    if sources := figures.get("sources"):
        rows = [
            [name, own["examples"], own[LOSS], *map(own["scores"].get, figures["scores"])]
            for name, own in sources.items()
        ]
        yield _table([["source", "examples", *means], *rows])
    if classes := figures.get("classes"):
        heads = ["class", *next(iter(classes.values()))]
        yield _table([heads, *([name, *own.values()] for name, own in classes.items())])
    rows = figures.get("confusion", {}).items()
    wrong: list[tuple[str, int]] = [
        (f"{true} as {given}", n) for true, row in rows for given, n in row.items() if given != true
    ]
    if wrong:
        commonest = sorted(wrong, key=lambda row: -row[1])[:CONFUSIONS_SHOWN]
        yield _table([["most often confused", "rows"], *commonest])


def _table(rows: Sequence[Sequence[Any]]) -> str:
    def spelt(cell: str | float | None) -> str:
        if isinstance(cell, str):
            return plain(cell).replace("\n", " ")
        return "" if cell is None else f"{cell:,}" if isinstance(cell, int) else f"{cell:.4f}"

    texts = [list(map(spelt, row)) for row in rows]
    first, *widths = (
        max(10 * bool(n), *map(len, own)) for n, own in enumerate(zip(*texts, strict=True))
    )
    return "\n".join(
        "  ".join([name.ljust(first), *map(str.rjust, cells, widths)]) for name, *cells in texts
    )


def save_answers(measured: EvaluationResult, file: str | Path | None) -> Path | None:
    """Write YAML, in which an answer of several lines can be read as it is."""
    if not (answers := measured.evaluation.answers):
        return None
    rows = Path(file).stem[:100] if file else "held-out"
    own = OwnFiles(measured.config.output_dir)
    path = own.free_path(own.root / FOLDER / f"step-{measured.step}-{rows}.yaml")
    own.root.mkdir(parents=True, exist_ok=True)
    records = [answer.as_record() for answer in answers]
    text = yaml.dump(records, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=2**30)
    own.write(path, text.encode())
    return path


class _Dumper(yaml.SafeDumper):
    def represent_scalar(self, tag: str, value: str, style: str | None = None) -> yaml.ScalarNode:
        return super().represent_scalar(tag, value, "|" if "\n" in value else style)
