"""What the dashboard shows: a pool's status, its run's curves, and the runs before it."""

import json
import math
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

from cloud_agents.checkpoints.folder import SUMMARY
from cloud_agents.errors import CloudAgentsError, NoPoolError, StoreError
from cloud_agents.pool.connection import SQLITE, Connection
from cloud_agents.pool.discovery import started_at
from cloud_agents.pool.http import is_loopback
from cloud_agents.pool.progress import CURVES_ID, Curves
from cloud_agents.reporting.causes import Cause
from cloud_agents.reporting.history import History
from cloud_agents.reporting.status import (
    EARLIER_RUNS,
    PROGRESS,
    Status,
    status_without_pool,
    total_credit,
)
from cloud_agents.system import machine
from cloud_agents.watching.page import View
from cloud_agents.watching.watch import Watch

CURVES_SECONDS = 5
NO_POOL = Cause(
    "no_pool", "No pool is up, and no run is going. This page shows them once they are."
)


class Viewer:
    """A viewer gathers what the page shows. It waits for a pool, and moves on to a later one."""

    def __init__(
        self, find: Callable[[], tuple[Connection, Path]], runs: Path, *, is_guest: bool
    ) -> None:
        self._find, self._runs, self._is_guest = find, runs, is_guest
        self._watch: Watch | None = None
        self._last: Status = {}
        self._curves: Curves | None = None
        self._curves_of: str | None = None
        self._read_at = -math.inf
        self._follow()  # A wrong token is an error of the command.

    def look(self) -> View:
        try:
            self._follow()
            view = self._of_pool(self._watch) if self._watch else View(status_without_pool(NO_POOL))
        except CloudAgentsError as error:
            return View(status_without_pool(Cause("refused", str(error))))
        if not self._is_guest and (self._watch is None or self._watch.is_embedded):
            view.status["earlier"] = list(_finished_in(self._runs))
        return view._replace(is_guest=self._is_guest)

    def _follow(self) -> None:
        """Stay with a pool while its run goes on, and afterwards until a later pool starts."""
        if (watch := self._watch) and watch.seen and watch.seen.leader_is_alive:
            return
        with suppress(NoPoolError):
            found, known = self._find(), (watch.connection, watch.root) if watch else None
            if not known or (found != known and _started_at(*found) >= _started_at(*known)):
                self._watch, self._last = Watch(*found), {}
                self._curves = self._curves_of = None

    def _of_pool(self, watch: Watch) -> View:
        status = watch.status()
        if watch.seen is None:  # The last that we saw of the run stays on the page.
            if status["cause"] == "finished" and self._curves_of != SUMMARY:
                self._read_folder(watch.root)
            return View(status | self._last, self._curves)
        self._last = {key: status[key] for key in ("run", "credit", "earlier")}
        database = watch.seen.leader.database if watch.seen.leader else None
        if database != self._curves_of or time.monotonic() - self._read_at > CURVES_SECONDS:
            self._curves, self._curves_of, self._read_at = None, database, time.monotonic()
            with suppress(StoreError):
                self._curves = watch.client.read(Curves, database, CURVES_ID) if database else None
        pool = watch.client.pool  # A gateway gives Fauxton only to its admin, on loopback.
        has_fauxton = not (self._is_guest or pool.connection.url.startswith(SQLITE))
        has_fauxton &= is_loopback(pool.fauxton) or not pool.connection.ca
        return View(status, self._curves, pool.fauxton if has_fauxton else None)

    def _read_folder(self, root: Path) -> None:
        """An embedded pool ends with its run, whose last figures are then only in its folder."""
        (history := History(root)).catch_up()
        run = self._last.get("run") or {"name": root.name, **dict.fromkeys(PROGRESS)}
        run |= {name: history.curves[name].last for name in ("loss", "eval_loss")}
        run |= {"phase": "finished", "step": history.step, "steps": history.step}
        credit = total_credit([(SUMMARY, history.credit)], SUMMARY)
        self._last = {"run": run | {"scores": history.scores}, "credit": credit}
        self._curves, self._curves_of = history.published(), SUMMARY


def _started_at(connection: Connection, root: Path) -> float:
    return started_at(machine.home_folder() if connection.is_standing else root)


def _finished_in(folder: Path) -> Iterator[Status]:
    """Yield the newest runs there. Each had a pool of its own, so no pool has their records."""
    paths = sorted(folder.glob(f"*/{SUMMARY}"), key=lambda path: -path.stat().st_mtime)
    for path in paths[:EARLIER_RUNS]:
        with suppress(OSError, ValueError, KeyError, TypeError):
            summary = json.loads(path.read_bytes())
            figures = {"eval_loss": summary["eval_loss"], "scores": summary.get("scores", {})}
            steps = dict.fromkeys(["step", "steps"], summary["steps"])
            yield {"name": path.parent.name, "state": "finished"} | steps | figures
