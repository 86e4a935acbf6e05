"""The signals that ask a process to stop."""

import signal
from collections.abc import Callable

HANG_UP = getattr(signal, "SIGHUP", None)  # Windows has none.
BROKEN_PIPE = 13


def on_stop_signals(handler: Callable[[int], None]) -> None:
    """Handle Ctrl-C, SIGTERM and a closing terminal. Under `nohup` the last stays ignored."""
    hears_hang_ups = HANG_UP and signal.getsignal(HANG_UP) is not signal.SIG_IGN
    for number in [
        signal.SIGINT,
        signal.SIGTERM,
        *([HANG_UP] if HANG_UP and hears_hang_ups else []),
    ]:
        signal.signal(number, lambda number, _: handler(number))
