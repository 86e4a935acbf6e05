"""`cloud-agents runs`"""

import json
import logging
import shutil
import textwrap
from argparse import Namespace
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

from cloud_agents.config import Settings
from cloud_agents.errors import ConfigError
from cloud_agents.launch.running import running
from cloud_agents.reporting.comparison import page
from cloud_agents.reporting.console import display, plain
from cloud_agents.reporting.runs import Comparison, find_runs, read_run
from cloud_agents.system.ownership import OwnFiles

FORMAT = 1
PAGE = "comparison.html"
PIPED_SIZE = 120, 24

log = logging.getLogger(__name__)


def run(arguments: Namespace) -> None:
    folders = [Path(each).expanduser() for each in arguments.folders]
    folders = folders or [Settings().output_dir.parent]
    roots: dict[Path, Path] = {}
    for folder in folders:
        if not (found := {root.resolve(): root for root in find_runs(folder)}):
            raise ConfigError(f"{folder} holds no run. Name the folders that do.")
        roots |= found
    parents = {folder.resolve().parent for folder in folders}
    place = folders[0] if not folders[1:] else Path() if len(parents) > 1 else folders[0].parent
    show(list(roots.values()), place, as_json=arguments.json)


def show(roots: Sequence[Path], place: Path, *, as_json: bool = False) -> None:
    """Print the runs' table, and write their page in `place`."""
    going = running()
    runs = [read_run(root, is_running=any(each.has(root) for each in going)) for root in roots]
    comparison = Comparison(runs, place)
    own, path = OwnFiles(place), place / PAGE
    try:  # First, since the table's reader may leave early.
        own.write(path := own.free_path(path), page(comparison).encode(errors="replace"))
        outcome = f"Their curves are in {path}"
    except OSError as error:
        outcome = f"Cannot write {path}: {error.strerror}."
    print(_json(comparison) if as_json else _table(comparison), flush=True)
    with display():
        if comparison.warning:
            log.warning("%s", comparison.warning)
        log.info("%s", outcome)


def _json(comparison: Comparison) -> str:
    runs = [
        {key: value for key, value in asdict(run).items() if key not in ("rows", "measure")}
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
