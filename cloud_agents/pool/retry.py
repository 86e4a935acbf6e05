"""Waiting out a store that does not answer."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import ParamSpec, TypeVar

from cloud_agents.clock import Clock, Halt
from cloud_agents.errors import UnavailableError

FIRST_PAUSE = 0.05
LONGEST_PAUSE = 2.0
QUIET_SECONDS = 5.0

P = ParamSpec("P")
T = TypeVar("T")
log = logging.getLogger(__name__)


@dataclass
class RetryPolicy:
    """A policy tries a call again, with growing pauses, for `seconds` or until it is halted."""

    clock: Clock = field(default_factory=Clock)
    halt: Halt = field(default_factory=Halt)
    seconds: float = float("inf")
    _complained: bool = False

    def call(self, function: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        start, pause, failed = self.clock.now(), FIRST_PAUSE, False
        while True:
            try:
                answer = function(*args, **kwargs)
            except UnavailableError as error:
                waited, failed = self.clock.now() - start, True
                if waited >= self.seconds:
                    raise
                self.halt.check()
                if waited >= QUIET_SECONDS and not self._complained:
                    self._complained = True
                    log.warning("Waiting: %s. Nothing is lost meanwhile.", error)
                # The jitter keeps a whole pool from coming back in the same instant.
                self.clock.sleep(pause * (1 - self.clock.chance() / 2))
                pause = min(2 * pause, LONGEST_PAUSE)
            else:
                if failed and self._complained:
                    self._complained = False
                    log.info("The store answers again.")
                return answer
