"""Time, threads and chance: all that a simulation must own to replay a run from a seed."""

import queue
import secrets
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any, Protocol

SIDE_BY_SIDE = 8
CHECK_SECONDS = 1.0


class Inbox(Protocol):
    """Messages from other threads. `get` raises `queue.Empty` when its time is up."""

    def put(self, item: Any, /) -> None: ...

    def get(self, *, timeout: float) -> Any: ...


class Clock:
    """This is the real world's clock. A simulation hands out its own."""

    def now(self) -> float:
        """Seconds on a clock that never jumps. It means nothing on another machine."""
        return time.monotonic()

    def date(self) -> str:
        """Return the time of day, for people to read. Nothing is ever decided by it."""
        return datetime.now(UTC).isoformat(timespec="milliseconds")

    def sleep(self, seconds: float) -> None:
        time.sleep(seconds)

    def spawn(self, name: str, function: Callable[[], None]) -> None:
        threading.Thread(target=function, name=name, daemon=True).start()

    def inbox(self) -> Inbox:
        return queue.SimpleQueue()

    def side_by_side(self, functions: Sequence[Callable[[], Any]]) -> list[Any]:
        """Call them all, so that their round trips overlap, and return what each returns."""
        answers: list[Any] = [None] * len(functions)
        errors: list[Exception] = []
        waiting, ended = enumerate(functions), self.inbox()  # All lanes take from one iterator.

        def work() -> None:
            for index, function in waiting:
                if errors:
                    break
                try:
                    answers[index] = function()
                except Exception as error:
                    errors.append(error)
            ended.put(None)

        lanes = max(1, min(len(functions), SIDE_BY_SIDE))
        for _ in range(lanes - 1):
            self.spawn("lane", work)
        work()
        for _ in range(lanes):
            wait_for(ended)
        if errors:
            raise errors[0]
        return answers

    def nonce(self) -> str:
        return secrets.token_hex(4)

    def chance(self) -> float:
        """Return a number from 0 up to 1 that nobody can foresee."""
        return secrets.SystemRandom().random()


def wait_for(inbox: Inbox, check: Callable[[], None] = lambda: None) -> Any:
    """Return the next message. `check` may end the wait with an error."""
    while True:
        with suppress(queue.Empty):
            return inbox.get(timeout=CHECK_SECONDS)
        check()


class Halt:
    """Carries a reason to stop, from a thread or a signal handler, to the loops that must end.

    Loops ask only where stopping is safe, so a step is never left half applied.
    """

    def __init__(self, *parents: "Halt") -> None:
        self._parents = parents
        self._reason: Exception | None = None

    @property
    def reason(self) -> Exception | None:
        for parent in self._parents:
            if reason := parent.reason:
                return reason
        return self._reason

    def request(self, reason: Exception) -> None:
        self._reason = self._reason or reason

    def check(self) -> None:
        if reason := self.reason:
            raise reason

    def guard(
        self, function: Callable[[], object], wakes: Inbox | None = None
    ) -> Callable[[], None]:
        """Wrap a thread's body so that its failure halts its owner, rather than go unseen.

        An owner that waits on `wakes` then gets None there, and so notices at once.
        """

        def guarded() -> None:
            try:
                function()
            except Exception as error:
                self.request(error)
                if wakes:
                    wakes.put(None)

        return guarded
