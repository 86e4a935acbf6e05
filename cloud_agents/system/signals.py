"""The signals that ask a process to stop."""

import signal
from collections.abc import Callable

HANG_UP = getattr(signal, "SIGHUP", None)  # Windows has none.
BROKEN_PIPE = 13


def on_stop_signals(handler: Callable[[int], None]) -> None:
    """Handle Ctrl-C, SIGTERM and a closing terminal. Under `nohup` the last stays ignored."""
    numbers = [signal.SIGINT, signal.SIGTERM]
    if HANG_UP and signal.getsignal(HANG_UP) is not signal.SIG_IGN:
        numbers.append(HANG_UP)
    for number in numbers:
        signal.signal(number, lambda number, _: handler(number))
