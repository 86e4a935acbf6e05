"""Settings for the libraries that we load. They read them as they are imported."""

import os


def quieten() -> None:
    """Keep transformers' advice out of a process that is ours, unless the user asks for it."""
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
