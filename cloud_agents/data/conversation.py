"""The one form of a conversation, into which every shape of row is turned."""

from collections.abc import Sequence
from typing import Any, NamedTuple

SYSTEM, USER, ASSISTANT, TOOL = "system", "user", "assistant", "tool"

Schemas = Sequence[dict[str, Any]]


class Call(NamedTuple):
    name: str
    arguments: dict[str, Any]
    id: str | None = None


class Turn(NamedTuple):
    """An assistant's turn is learned if it `counts`. A tool's turn may name the call it answers."""

    role: str
    content: str
    reasoning: str = ""
    calls: tuple[Call, ...] = ()
    counts: bool = True
    call_id: str | None = None
    tool: str | None = None

    @property
    def is_answer(self) -> bool:
        return self.role == ASSISTANT and self.counts

    @property
    def is_empty(self) -> bool:
        """A tool that returns nothing has still answered."""
        return not (
            self.content.strip() or self.reasoning.strip() or self.calls or self.role == TOOL
        )


class Conversation(NamedTuple):
    turns: Sequence[Turn]
    tools: Schemas = ()

    @property
    def uses_tools(self) -> bool:
        return any(turn.calls or turn.role == TOOL for turn in self.turns)

    def with_system(self, text: str | None) -> "Conversation":
        """Put a system turn first, unless it has one."""
        if not (text and text.strip()) or any(turn.role == SYSTEM for turn in self.turns):
            return self
        return self._replace(turns=[Turn(SYSTEM, text), *self.turns])


def as_context(turns: Sequence[Turn]) -> list[Turn]:
    return [turn._replace(counts=False) if turn.role == ASSISTANT else turn for turn in turns]


def alternating(turns: Sequence[Turn]) -> list[Turn]:
    """Return the form that every template takes: no system turn, and the user first and in turn."""
    merged = [Turn(USER, "")]
    for turn in turns:
        last, own = merged[-1], turn._replace(role=USER) if turn.role == SYSTEM else turn
        if (own.role, own.counts) == (last.role, last.counts) and own.role != TOOL:
            merged[-1] = last._replace(
                content="\n\n".join(filter(None, [last.content, own.content])),
                reasoning="\n\n".join(filter(None, [last.reasoning, own.reasoning])),
                calls=last.calls + own.calls,
            )
        else:
            merged.append(own)
    return merged
