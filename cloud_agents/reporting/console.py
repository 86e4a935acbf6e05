"""Messages and progress on standard error: a bar on a terminal, and plain lines elsewhere."""

import logging
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from html import escape
from importlib import import_module
from typing import IO, Any, cast

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskID, TextColumn

from cloud_agents.reporting.pace import Pace
from cloud_agents.system.text import CONTROL

PLAIN_LINE_SECONDS, NOTEBOOK_SECONDS = 5.0, 0.5
STEP_FIGURES = ("loss", "reward", "reward_accuracy")


def plain(text: str) -> str:
    """Return an agent's or a model's text with nothing left in it that a terminal would obey."""
    return CONTROL.sub(lambda match: repr(match[0])[1:-1], text)


class _Stderr:
    """Writes to standard error, and calls `on_lost` in place of failing once nobody reads it."""

    def __init__(self, on_lost: Callable[[], None]) -> None:
        self._stream, self._on_lost = sys.stderr, on_lost

    def write(self, text: str) -> None:
        try:
            self._stream.write(text)
            self._stream.flush()
        except BrokenPipeError:
            self._on_lost()
        except OSError:  # The terminal has closed, and its signal decides whether we go on.
            pass

    def flush(self) -> None:
        pass

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


class _NotebookBar:
    """This is one output of a notebook's cell, which is written over. It needs no widgets."""

    def __init__(self) -> None:
        self._handle: Any = None
        self._shown = -NOTEBOOK_SECONDS

    def show(self, label: str, done: int, total: int, facts: str) -> None:
        if done < total and time.monotonic() - self._shown < NOTEBOOK_SECONDS:
            return
        bar = f'{escape(label)} <progress value="{done}" max="{total}"></progress> {escape(facts)}'
        forms, self._shown = {"text/html": bar, "text/plain": f"{label}  {facts}"}, time.monotonic()
        if self._handle:
            self._handle.update(forms, raw=True)
        else:
            self._handle = import_module("IPython.display").display(
                forms, raw=True, display_id=True
            )


class Display(logging.Handler):
    """Shows messages and progress. A failure to show them never ends a run unsaved."""

    def __init__(self, on_lost: Callable[[], None] = lambda: None) -> None:
        super().__init__()
        self._console = Console(
            file=cast(IO[str], _Stderr(on_lost)),
            markup=False,
            highlight=False,
            emoji=False,
            force_jupyter=False,
        )
        self._bar: Progress | None = None
        self._task: TaskID | None = None
        self._cell = _NotebookBar() if Console().is_jupyter else None
        self._pace = Pace()
        self._printed = -PLAIN_LINE_SECONDS

    def emit(self, record: logging.LogRecord) -> None:
        label = "warning: " if record.levelno >= logging.WARNING else ""
        self._print(label + record.getMessage())

    def tokenising(self, done: int, total: int) -> None:
        if total > 4 * 2**20:
            self._show("tokenising", done, total, f"{done / 1e6:,.0f} of {total / 1e6:,.0f} MB")

    def computing(self, done: int, total: int) -> None:
        self._show("computing", done, total, f"{done} of {total} batches")

    def training(self, line: dict[str, Any], *, steps: int, agents: int) -> None:
        step = line["step"]
        self._pace.update(line)
        if "eval_loss" in line:
            more = {"perplexity": line.get("perplexity"), **line.get("scores", {})}
            scores = "".join(f"  {k} {value:.4g}" for k, value in more.items() if value is not None)
            self._print(f"step {step}/{steps}  eval loss {line['eval_loss']:.4f}{scores}")
            return
        facts = [f"{key} {line[key]:.4f}" for key in STEP_FIGURES if key in line]
        facts += [f"{agents} agent{'s' * (agents != 1)}"]
        if seconds := self._pace.step_seconds:
            left = timedelta(seconds=round((steps - step) * seconds))
            facts += [f"{self._pace.tokens_per_second:,.0f} tokens/s", f"{left} left"]
        self._show(f"step {step}/{steps}", step, steps, "  ".join(facts))

    def end_bar(self) -> None:
        if self._bar:
            self._bar.stop()
        self._bar = self._task = None

    def _show(self, label: str, done: int, total: int, facts: str) -> None:
        if self._cell:
            self._cell.show(label, done, total, facts)
            return
        if not self._console.is_terminal:
            if done >= total or time.monotonic() - self._printed >= PLAIN_LINE_SECONDS:
                self._printed = time.monotonic()
                self._print(f"{label}  {facts}")
            return
        if self._bar is None or self._task is None:
            columns = (
                TextColumn("{task.description}"),
                BarColumn(),
                TextColumn("{task.fields[facts]}"),
            )
            self._bar = Progress(*columns, console=self._console, refresh_per_second=2)
            self._task = self._bar.add_task(label, facts=facts)
            self._bar.start()
        self._bar.update(self._task, description=label, completed=done, total=total, facts=facts)
        if done >= total:
            self.end_bar()

    def _print(self, text: str) -> None:
        self._console.print(plain(text), soft_wrap=True)


@contextmanager
def display(on_lost: Callable[[], None] = lambda: None) -> Iterator[Display]:
    """Show our messages for the length of the block, unless the program has its own handler."""
    logger, shown = logging.getLogger("cloud_agents"), Display(on_lost)
    if not logger.hasHandlers():
        logger.addHandler(shown)
        logger.setLevel(logging.INFO)
    try:
        yield shown
    finally:
        shown.end_bar()
        logger.removeHandler(shown)
