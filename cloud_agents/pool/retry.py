"""Waiting out a store that does not answer."""

import logging
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import ParamSpec, TypeVar

from cloud_agents.errors import ForbiddenError, MissingError, UnavailableError
from cloud_agents.system.clock import Clock, Halt

FIRST_PAUSE = 0.05
LONGEST_PAUSE = 2.0
QUIET_SECONDS = 5.0
REFUSALS_TO_BELIEVE = 3  # A server that is starting refuses what it will allow a moment later.
ADVICE = (
    "Work goes on when it answers. If it stays away, check its machine, its log and its free disk. "
    "Ctrl-C stops, and a coordinator first saves."
)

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
        refusals: Counter[type] = Counter()
        while True:
            try:
                answer = function(*args, **kwargs)
            except (ForbiddenError, MissingError) as error:
                refusals[type(error)] += 1
                if refusals[type(error)] == REFUSALS_TO_BELIEVE or not self.seconds:
                    raise
                self.clock.sleep(FIRST_PAUSE)
            except UnavailableError as error:
                waited, failed = self.clock.now() - start, True
                if waited >= self.seconds:
                    raise
                self.halt.check()
                if waited >= QUIET_SECONDS and not self._complained:
                    self._complained = True
                    log.warning("Waiting: %s. %s", error, ADVICE)
                # The jitter keeps a whole pool from coming back in the same instant.
                self.clock.sleep(pause * (1 - self.clock.chance() / 2))
                pause = min(2 * pause, LONGEST_PAUSE)
            else:
                if failed and self._complained:
                    self._complained = False
                    log.info("The store answers again.")
                return answer
