"""`cloud-agents runs`"""

import json
import logging
import shutil
import textwrap
from argparse import Namespace
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

from cloud_agents.checkpoints.runs import RunRecord, find_runs, read_run
from cloud_agents.cli.arguments import backend_of, paths_among, settings_of
from cloud_agents.config import Settings
from cloud_agents.config.criterion import CRITERION_KEYS
from cloud_agents.errors import ConfigError
from cloud_agents.launch.running import running
from cloud_agents.reporting.comparison import page
from cloud_agents.reporting.console import display, plain
from cloud_agents.reporting.runs import Comparison
from cloud_agents.system.ownership import OwnFiles

FORMAT = 1
PAGE = "comparison.html"
NOT_IN_JSON = ("rows", "measure", "criterion")
PIPED_SIZE = 120, 24

log = logging.getLogger(__name__)


def run(arguments: Namespace) -> None:
    folders = [Path(each).expanduser() for each in paths_among(arguments)]
    config = settings_of(arguments)
    folders = folders or [Settings().output_dir.parent]
    roots: dict[Path, Path] = {}
    for folder in folders:
        if not (found := {root.resolve(): root for root in find_runs(folder)}):
            raise ConfigError(f"{folder} holds no run. Name the folders that do.")
        roots |= found
    parents = {folder.resolve().parent for folder in folders}
    place = folders[0] if not folders[1:] else Path() if len(parents) > 1 else folders[0].parent
    runs, file = records_of(list(roots.values())), arguments.evaluate
    if file:
        runs = _evaluated(runs, arguments, config)
    elif arguments.pool or arguments.checkpoint != "last":
        raise ConfigError("--pool and --checkpoint are for --evaluate FILE")
    is_given = config.model_fields_set & CRITERION_KEYS
    show(Comparison(runs, place, config.criterion if is_given else None, file), arguments.json)


def records_of(roots: Sequence[Path]) -> list[RunRecord]:
    going = running()
    return [read_run(root, is_running=any(each.has(root) for each in going)) for root in roots]


def _evaluated(runs: list[RunRecord], arguments: Namespace, given: Settings) -> list[RunRecord]:
    from cloud_agents.inference.comparison import evaluate_runs
    from cloud_agents.inference.evaluation import EvaluationResult, measure

    notes: dict[str, None] = {}

    def measured(config: Settings, which: str) -> EvaluationResult:
        backend = backend_of(arguments, config)
        found = measure(config, arguments.evaluate, which, backend, shown.computing)
        notes.update(dict.fromkeys(found.corpus.notes))
        return found

    with display() as shown:
        runs = evaluate_runs(runs, given, arguments.checkpoint, measured)
        for note in notes:
            log.warning("%s", note)
    return runs


def show(comparison: Comparison, as_json: bool = False) -> None:
    """Print the runs' table, and write their page."""
    own, path = OwnFiles(comparison.place), comparison.place / PAGE
    try:  # First, since the table's reader may leave early.
        own.write(path := own.free_path(path), page(comparison).encode(errors="replace"))
        outcome = f"Their curves are in {path}"
    except OSError as error:
        outcome = f"Cannot write {path}: {error.strerror}."
    print(_json(comparison) if as_json else _table(comparison), flush=True)
    with display():
        for warning in filter(None, (comparison.warning, comparison.caveat)):
            log.warning("%s", warning)
        log.info("%s", outcome)


def _json(comparison: Comparison) -> str:
    runs = [
        {key: value for key, value in asdict(run).items() if key not in NOT_IN_JSON}
        | {"output_dir": str(run.output_dir), "best": run is comparison.best}
        | {"settings": {key: run.settings.get(key) for key in comparison.differing}}
        for run in comparison.runs
    ]
    return json.dumps({"format": FORMAT, "runs": runs, "warning": comparison.warning}, indent=2)


def _table(comparison: Comparison) -> str:
    """Return a table that fits the terminal. What has no room in a run's line goes below it."""
    width = shutil.get_terminal_size(PIPED_SIZE).columns
    rows = [comparison.heads(), *map(comparison.cells, comparison.runs)]
    rows = [[plain(cell).replace("\n", " ") for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    settings, last = len(comparison.differing), len(widths) - 1
    shown, below = list(range(len(widths))), list[int]()
    for moved in (range(1, settings + 1), *([index] for index in range(last, settings, -1))):
        if sum(widths[index] + 2 for index in shown) - 2 > width:
            shown, below = [index for index in shown if index not in moved], [*moved, *below]
    lines = []
    for row in rows:
        line = "  ".join(row[index].ljust(widths[index]) for index in shown).rstrip()
        facts = [f"{rows[0][n]}={row[n]}" for n in below if row[n] and row is not rows[0]]
        lines += textwrap.wrap(line, width)
        lines += textwrap.wrap(
            "  ".join(facts), width, initial_indent="    ", subsequent_indent="    "
        )
    return "\n".join(lines)
