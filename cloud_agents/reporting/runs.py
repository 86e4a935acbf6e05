"""What the runs in some folders have come to, side by side."""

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
from cloud_agents.errors import CloudAgentsError
from cloud_agents.system.files import IDENTITY, listing
from cloud_agents.system.ownership import OwnFiles
from cloud_agents.system.units import duration

DEPTH, LONGEST = 3, 40
NO_SETTINGS = ("output_dir", "run_name")
NOT_COMPARABLE = "These runs were not all evaluated {}, so none is marked as the best."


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
    seconds: float = 0.0
    weights_sha256: str | None = None
    settings: dict[str, Any] = field(default_factory=dict)
    rows: set[str] = field(default_factory=set)
    measure: str = ""


def find_runs(folder: Path, depth: int = DEPTH) -> Iterator[Path]:
    if (folder / IDENTITY).exists() or _has_failed(folder):
        yield folder
        depth = min(depth, 1)  # A sweep's folder may have been given a run of its own.
    if depth:
        for each in sorted(path for path in listing(folder) if not path.name.startswith(".")):
            with suppress(PermissionError):
                yield from find_runs(each, depth - 1)


def read_run(root: Path, *, is_running: bool) -> RunRecord:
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
            loss = fingerprint.rewards or config.objective_settings.loss_options
            run.rows = set(filter(None, hashes))
            run.measure = json.dumps([config.objective, loss], sort_keys=True)
    return run


class Comparison:
    """Runs that can be compared are in the order of their evaluation losses, the best first."""

    def __init__(self, runs: Sequence[RunRecord], place: Path) -> None:
        self.place, self.warning = place, _why_not_comparable(runs)
        by_loss = sorted(runs, key=lambda run: (run.eval_loss is None, run.eval_loss))
        self.runs = list(runs) if self.warning else by_loss
        known = [run.settings for run in runs if run.settings]
        keys = dict.fromkeys(key for settings in known for key in settings)
        self.differing = [k for k in keys if any(each.get(k) != known[0].get(k) for each in known)]
        self.scores = list(dict.fromkeys(name for run in runs for name in run.scores))

    @property
    def best(self) -> RunRecord | None:
        evaluated = (run for run in self.runs if run.eval_loss is not None and run.rows)
        return None if self.warning else next(evaluated, None)

    def name_of(self, run: RunRecord) -> str:
        root, place = run.output_dir.resolve(), self.place.resolve()
        return str(root.relative_to(place)) if place in root.parents else str(run.output_dir)

    def heads(self) -> list[str]:
        return ["run", *self.differing, "state", "step", "loss", "eval loss", *self.scores, "time"]

    def cells(self, run: RunRecord) -> list[str]:
        settings = [_spelt(run.settings.get(key)) if run.settings else "" for key in self.differing]
        figures = [run.loss, run.eval_loss, *map(run.scores.get, self.scores)]
        numbers = [
            "" if value is None else f"{value:.4f}" if abs(value) < 1e4 else f"{value:.3g}"
            for value in figures
        ]
        name = self.name_of(run) + (" (best)" if run is self.best else "")
        return [name, *settings, run.state, f"{run.step:,}", *numbers, duration(run.seconds)]


def _why_not_comparable(runs: Sequence[RunRecord]) -> str | None:
    known = [run for run in runs if run.rows and run.eval_loss is not None]
    if len({run.measure for run in known}) > 1:
        return NOT_COMPARABLE.format("by the same objective, loss and rewards")
    if any(not run.rows & known[0].rows for run in known):
        return NOT_COMPARABLE.format("on the same rows")
    return None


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


def _spelt(value: object) -> str:
    if isinstance(value, str):
        return value if len(value) <= LONGEST else f"…{value[-LONGEST:]}"
    if isinstance(value, float):
        return f"{value:g}"
    return "none" if value is None else _spelt(json.dumps(value, ensure_ascii=False))
