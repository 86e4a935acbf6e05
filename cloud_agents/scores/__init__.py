"""The built-in scores, in the form of TRL's reward functions, so that a reward can call them.

Each gives 1.0 or 0.0 for every completion, and None where it cannot read the row's reference.
"""

from collections.abc import Sequence
from typing import Any

from cloud_agents.scores.parsers import READINGS, Completion

__all__ = ["exact", "json", "number"]


def exact(
    completions: Sequence[Completion], reference: Sequence[object], **columns: Any
) -> list[float | None]:
    """Say whether each answer is its reference's text, but for spaces at the ends."""
    return READINGS["exact"].scores(completions, reference, columns)


def number(
    completions: Sequence[Completion], reference: Sequence[object], **columns: Any
) -> list[float | None]:
    """Say whether each answer has its reference's value: boxed, after ####, or else the last."""
    return READINGS["number"].scores(completions, reference, columns)


def json(
    completions: Sequence[Completion], reference: Sequence[object], **columns: Any
) -> list[float | None]:
    """Say whether each answer is its reference once both are parsed as JSON."""
    return READINGS["json"].scores(completions, reference, columns)
