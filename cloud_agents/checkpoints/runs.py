"""What the runs in some folders have come to, and which of them is the best."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from cloud_agents.checkpoints.checkpoint import Checkpoint
from cloud_agents.checkpoints.folder import FAILURE, SUMMARY
from cloud_agents.checkpoints.journal import METRICS, read_journal
from cloud_agents.checkpoints.store import CheckpointStore
from cloud_agents.config.criterion import LOSS, Criterion
from cloud_agents.errors import CloudAgentsError
from cloud_agents.scores.intervals import Interval
from cloud_agents.system.files import IDENTITY, listing
from cloud_agents.system.ownership import OwnFiles

DEPTH = 3
BASE = "base"  # In a comparison, this is the state of the model that runs began with.
NO_SETTINGS = ("output_dir", "run_name")
NOT_COMPARABLE = "These runs were not all {}, so none is marked as the best."


@dataclass
class RunRecord:
    """A run has its `settings` from its first checkpoint on.

    `rows` names those held out, and `measure` what its evaluation loss is of.
    """

    output_dir: Path
    state: str
    step: int = 0
    loss: float | None = None
    eval_loss: float | None = None
    scores: dict[str, float] = field(default_factory=dict)
    intervals: dict[str, Interval] = field(default_factory=dict)
    best_step: int | None = None
    best_eval_loss: float | None = None
    best_scores: dict[str, float] = field(default_factory=dict)
    seconds: float = 0.0
    weights_sha256: str | None = None
    settings: dict[str, Any] = field(default_factory=dict)
    rows: set[str] = field(default_factory=set)
    measure: str = ""
    criterion: Criterion = field(default_factory=Criterion)

    @property
    def at_its_best(self) -> tuple[float | None, dict[str, float]]:
        if self.best_step is None:
            return self.eval_loss, self.scores
        return self.best_eval_loss, self.best_scores


class Ranking:
    """Runs that can be compared are in the order of their best checkpoints, the best first."""

    def __init__(self, runs: Sequence[RunRecord], criterion: Criterion | None = None) -> None:
        known = [run for run in runs if run.rows and run.eval_loss is not None]
        criteria = {criterion or run.criterion for run in known}
        self.criterion, self.warning = min(criteria, default=Criterion()), None
        if len({run.measure for run in known}) > 1:
            self.warning = NOT_COMPARABLE.format(
                "evaluated by the same objective, loss, teacher and rewards"
            )
        elif any(not run.rows & known[0].rows for run in known):
            self.warning = NOT_COMPARABLE.format("evaluated on the same rows and tokens")
            self.warning += " runs --evaluate FILE compares them."
        elif len(criteria) > 1:
            self.warning = NOT_COMPARABLE.format("given the same metric")
            self.warning += " Choose one: metric_for_best_model=NAME."
        ranked = sorted(
            runs, key=lambda run: self.criterion.sort_key(*run.at_its_best), reverse=True
        )
        self.runs = list(runs) if self.warning else ranked
        valued = (r for r in ranked if r.rows and self.criterion.value(*r.at_its_best) is not None)
        self.best = None if self.warning else next(valued, None)


def find_runs(folder: Path, depth: int = DEPTH) -> Iterator[Path]:
    if (folder / IDENTITY).exists() or _has_failed(folder):
        yield folder
        depth = min(depth, 1)  # A sweep's folder may have been given a run of its own.
    if depth:
        for each in sorted(path for path in listing(folder) if not path.name.startswith(".")):
            with suppress(PermissionError):
                yield from find_runs(each, depth - 1)


def read_run(root: Path, *, is_running: bool = False) -> RunRecord:
    run = RunRecord(root, "running" if is_running else "failed" if _has_failed(root) else "stopped")
    for line in read_journal(root / METRICS):
        run.step, run.seconds = line["step"], line["elapsed"]
        run.loss, run.eval_loss = line.get("loss", run.loss), line.get("eval_loss", run.eval_loss)
        run.scores = line.get("scores", run.scores)
    with suppress(OSError, ValueError, KeyError):
        summary = json.loads((root / SUMMARY).read_bytes())
        run.weights_sha256, run.seconds = summary["weights_sha256"], summary["seconds"]
        run.state = "running" if is_running else "finished"
    with suppress(CloudAgentsError):  # A damaged run still has its row.
        if checkpoint := CheckpointStore(root).peek():
            fingerprint, run.settings = checkpoint.fingerprint, dict(_settings(checkpoint))
            hashes = fingerprint.settings["data_sha256"], fingerprint.held_out_sha256
            config = checkpoint.settings()
            teacher = fingerprint.source.teacher
            loss = fingerprint.rewards or config.objective_settings.stated()
            state, run.criterion = checkpoint.state, config.criterion
            run.best_step, run.best_eval_loss = state.best_step, state.best_eval_loss
            run.best_scores = state.best_scores
            # A score, unlike a loss, can be compared between templates and tokenizers.
            asked = fingerprint.questions_sha256 if run.criterion.metric != LOSS else None
            run.rows = set(filter(None, [*hashes, asked]))
            run.measure = json.dumps(
                [config.objective, loss, teacher and teacher.sha256], sort_keys=True
            )
    return run


def _has_failed(root: Path) -> bool:
    return OwnFiles(root).has(root / FAILURE)


def _settings(checkpoint: Checkpoint) -> Iterator[tuple[str, Any]]:
    """Yield them by their dotted keys, with the defaults of any that came with a later release."""
    config = checkpoint.settings()
    values = config.model_dump(mode="json") | {"learning_rate": config.peak_learning_rate}
    for key, value in values.items():
        if isinstance(value, Mapping):
            yield from ((f"{key}.{name}", each) for name, each in value.items())
        elif key not in NO_SETTINGS:
            yield key, value
