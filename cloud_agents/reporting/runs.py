"""Runs side by side, as the cells of a table."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from cloud_agents.checkpoints.runs import BASE, Ranking, RunRecord
from cloud_agents.config.criterion import Criterion
from cloud_agents.system.units import duration

LONGEST = 40


class Comparison(Ranking):
    """`file` is the one that all the runs were evaluated on, if those are not their own figures."""

    def __init__(
        self,
        runs: Sequence[RunRecord],
        place: Path,
        criterion: Criterion | None = None,
        file: str | None = None,
    ) -> None:
        super().__init__(runs, criterion)
        self.place, self.file = place, file
        known = [run.settings for run in runs if run.settings]
        keys = dict.fromkeys(key for settings in known for key in settings)
        self.differing = [k for k in keys if any(each.get(k) != known[0].get(k) for each in known)]
        self.scores = list(dict.fromkeys(name for run in runs for name in run.scores))
        self._has_peaked = any(run.best_step not in (None, run.step) for run in runs)

    @property
    def caveat(self) -> str | None:
        """Say which runs the best one is not clearly ahead of."""
        metric = self.criterion.metric
        if not (self.best and (own := self.best.intervals.get(metric))):
            return None
        others = ((run, run.intervals.get(metric)) for run in self.runs if run is not self.best)
        near = [
            self.name_of(run)
            for run, its in others
            if its and its[0] <= own[1] and own[0] <= its[1]
        ]
        if not near:
            return None
        return (
            f"The interval of the best {metric} overlaps that of {', '.join(near)}, "
            "so its lead may be noise. More rows make the intervals narrower."
        )

    def name_of(self, run: RunRecord) -> str:
        if run.state == BASE:
            return f"base: {_spelt(str(run.output_dir))}"
        root, place = run.output_dir.resolve(), self.place.resolve()
        return str(root.relative_to(place)) if place in root.parents else str(run.output_dir)

    def heads(self) -> list[str]:
        own = [] if self.file else ["loss"]
        best = [f"best {self.criterion.metric}"] if self._has_peaked else []
        figures = [*own, "eval loss", *best, *self.scores]
        return ["run", *self.differing, "state", "step", *figures, "time"]

    def cells(self, run: RunRecord) -> list[str]:
        settings = [_spelt(run.settings.get(key)) if run.settings else "" for key in self.differing]
        losses = map(_number, [run.eval_loss] if self.file else [run.loss, run.eval_loss])
        peak = self.criterion.value(run.best_eval_loss, run.best_scores)
        best = (
            "" if run.best_step is None or peak is None else f"{_number(peak)} at {run.best_step:,}"
        )
        scores = [_score(run, name) for name in self.scores]
        figures = [*losses, *([best] if self._has_peaked else []), *scores]
        name = self.name_of(run) + (" (best)" if run is self.best else "")
        return [
            name,
            *settings,
            run.state,
            f"{run.step:,}",
            *figures,
            "" if run.state == BASE else duration(run.seconds),
        ]


def _score(run: RunRecord, name: str) -> str:
    if interval := run.intervals.get(name):
        return "{} ({} to {})".format(*(_number(v, 3) for v in (run.scores[name], *interval)))
    return _number(run.scores.get(name))


def _number(value: float | None, places: int = 4) -> str:
    return "" if value is None else f"{value:.{places}f}" if abs(value) < 1e4 else f"{value:.3g}"


def _source(entry: str | dict[str, Any]) -> str:
    own: dict[str, Any] = {"path": entry} if isinstance(entry, str) else entry
    return Path(own["path"]).name + (f" x{own['weight']:g}" if "weight" in own else "")


def _spelt(value: object) -> str:
    if isinstance(value, str):
        return value if len(value) <= LONGEST else f"…{value[-LONGEST:]}"
    if isinstance(value, float):
        return f"{value:g}"
    if isinstance(value, list) and any(isinstance(each, dict) for each in value):
        return _spelt(", ".join(map(_source, value)))
    return "none" if value is None else _spelt(json.dumps(value, ensure_ascii=False))
