"""A thread that keeps a run's pictures current, at a small share of one core."""

import logging
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from typing import TYPE_CHECKING

from cloud_agents.checkpoints.folder import PICTURE, REPORT
from cloud_agents.checkpoints.journal import METRICS
from cloud_agents.checkpoints.term import Term
from cloud_agents.config import Settings
from cloud_agents.errors import DeposedError, StoreError
from cloud_agents.pool.progress import Curves
from cloud_agents.reporting.history import History
from cloud_agents.reporting.report import RELOAD_SECONDS, page

if TYPE_CHECKING:
    from cloud_agents.reporting.board import Board

SHARE_OF_TIME = 0.01
PICTURE_SECONDS = 300

log = logging.getLogger(__name__)


@contextmanager
def keeping_current(term: Term, config: Settings, steps: int) -> Iterator[None]:
    """Write the report for the length of the block, and once more at its end."""
    writer, ended = ReportWriter(term, config, steps), threading.Event()

    def keep() -> None:
        pause, drawn = float(RELOAD_SECONDS), time.monotonic()
        while not ended.wait(pause):
            began, due = time.thread_time(), time.monotonic() - drawn > PICTURE_SECONDS
            writer.write("running", with_picture=due)
            drawn = time.monotonic() if due else drawn
            affordable = (time.thread_time() - began) / SHARE_OF_TIME
            pause = min(PICTURE_SECONDS, max(RELOAD_SECONDS, affordable))

    writer.write("running", with_picture=False)
    log.info("The report is at %s", term.folder.root / REPORT)
    thread = threading.Thread(target=keep, name="report", daemon=True)
    thread.start()
    ending = "stopped"
    try:
        yield
        ending = "finished"
    finally:
        ended.set()
        thread.join()
        writer.write(ending, with_picture=True)
        writer.close()


class ReportWriter:
    """Writes the report, the picture, TensorBoard's files and `curves` from the journals."""

    def __init__(self, term: Term, config: Settings, steps: int) -> None:
        self._folder, self._config, self._steps = term.folder, config, steps
        self._history, self._client = History(term.folder.root), term.client.without_retries()
        self._published: Curves | None = None
        self._board: Board | None = None
        self._has_failed = False
        self._metrics_file = 0

    def write(self, state: str, *, with_picture: bool) -> None:
        """Write them all. No picture is worth a run, so a failure here is only a warning."""
        try:
            self._start_over_if_cut_back()
            self._history.catch_up()
            with self._folder.writing(REPORT) as partial:
                text = page(self._history, self._config, self._steps, state)
                partial.write_text(text, "utf-8", errors="replace")
            self._publish()
            if self._history.step:
                self._write_board()
            if self._history.step and with_picture:
                self._draw()
        except DeposedError:
            pass
        except Exception as error:
            if not self._has_failed:
                log.warning("Cannot keep the run's pictures current: %s", error)
            self._has_failed = True

    def close(self) -> None:
        if self._board:
            self._board.close()

    def _start_over_if_cut_back(self) -> None:
        """Read the journals anew once a resumed run has replaced them by shorter ones."""
        if (file := (self._folder.root / METRICS).stat().st_ino) != self._metrics_file:
            self.close()
            self._metrics_file, self._history, self._board = file, History(self._folder.root), None

    def _publish(self) -> None:
        curves = self._history.published().replace(rev=self._published and self._published.rev)
        if curves != self._published:
            with suppress(StoreError):  # The next round tries again.
                self._published = self._client.overwrite(self._client.database, curves)

    def _draw(self) -> None:
        from cloud_agents.reporting.plots import draw

        with self._folder.writing(PICTURE) as partial:
            draw(self._history, partial)

    def _write_board(self) -> None:
        if find_spec("tensorboard"):
            from cloud_agents.reporting.board import Board

            self._board = self._board or Board(self._folder)
            self._board.catch_up()
