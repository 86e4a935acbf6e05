"""How a process that is ours loads its libraries."""

import gc
import os
from collections.abc import Iterator
from contextlib import contextmanager


def quieten() -> None:
    """Keep transformers' advice and the Hub's kernels out. It reads these on import."""
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    os.environ["USE_HUB_KERNELS"] = "0"  # On CUDA it would fetch code, and change the bits.


@contextmanager
def importing() -> Iterator[None]:
    """Import with the garbage collector off, since what torch's import makes lasts for ever."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
