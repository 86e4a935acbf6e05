"""What `evaluate` gives: its figures for programs, and its answers in a file for people."""

from pathlib import Path
from typing import Any

import yaml

from cloud_agents.inference.evaluation import Measured
from cloud_agents.system.ownership import OwnFiles

FORMAT = 1
FOLDER = "evaluations"


def figures_of(measured: Measured) -> dict[str, Any]:
    examples = len(measured.corpus.held_out) // measured.config.rows_together
    found = {"eval_loss": measured.evaluation.loss, "scores": measured.evaluation.scores}
    return {"format": FORMAT, "step": measured.step, "examples": examples, **found}


def save_answers(measured: Measured, file: str | Path | None) -> Path | None:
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
