"""A conversation is a list of turns."""

from collections.abc import Sequence
from typing import NamedTuple

SYSTEM, USER, ASSISTANT = "system", "user", "assistant"


class Turn(NamedTuple):
    role: str
    content: str


def alternating(turns: Sequence[Turn]) -> list[Turn]:
    """Return the form that every template takes: no system turn, and the user first and in turn."""
    merged = [Turn(USER, "")]
    for role, content in turns:
        if (role == ASSISTANT) == (merged[-1].role == ASSISTANT):
            joined = "\n\n".join(filter(None, [merged[-1].content, content]))
            merged[-1] = Turn(merged[-1].role, joined)
        else:
            merged.append(Turn(ASSISTANT if role == ASSISTANT else USER, content))
    return merged
