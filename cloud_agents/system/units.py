"""Numbers as people read them."""

import json
import math
from collections.abc import Mapping
from datetime import timedelta


def size(count: float) -> str:
    return f"{count / 1e9:.1f} GB" if count >= 999.5e6 else f"{count / 1e6:.3g} MB"


def upper_bound(count: float) -> str:
    """Round up, so that the memory which we name is enough."""
    unit = 1e8 if count > 999e6 else 1e6
    return f"up to about {size(math.ceil(count / unit) * unit)}"


def duration(seconds: float) -> str:
    return f"{seconds:.2g} s" if seconds < 60 else str(timedelta(seconds=round(seconds)))


def as_arguments(settings: Mapping[str, object]) -> str:
    """Spell settings as the command line takes them. A group stands for its defaults."""
    words = {key: json.dumps(value, default=bool).strip('"') for key, value in settings.items()}
    return " ".join(f"{key}={word}" for key, word in words.items())
