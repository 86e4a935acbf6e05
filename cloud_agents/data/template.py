"""The one renderer: a conversation as the tokenizer's chat template writes it.

Templates differ in how they want a message spelt, so that is found by trying them.
"""

import datetime
import json
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cached_property, lru_cache
from itertools import count, product
from typing import Any, NamedTuple

from transformers import PreTrainedTokenizerBase

from cloud_agents.data.conversation import (
    ASSISTANT,
    TOOL,
    USER,
    Call,
    Conversation,
    Turn,
    alternating,
)

MARKER = "zq0marker0qz"
QUESTION = Turn(USER, "Hello")
A_CALL = Call("a_tool", {"a": MARKER}, "a00000000")
A_TOOL = {
    "type": "function",
    "function": {
        "name": A_CALL.name,
        "description": "A tool.",
        "parameters": {
            "type": "object",
            "properties": {"a": {"type": "string", "description": "A."}},
        },
    },
}
_TODAY = re.compile(r"""strftime_now\(\s*(["'])(?P<pattern>.*?)\1\s*\)""")
_FIXED_DATE = datetime.date(2024, 7, 26)


class TemplateRefusedError(Exception):
    """The template raised an error for this conversation."""


class Spelling(NamedTuple):
    """This is how a template wants reasoning, a call's arguments, and no text beside a call."""

    reasoning: str = "reasoning_content"
    arguments_as_text: bool = False
    no_text: str | None = ""


class Template:
    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self._tokenizer = tokenizer

    def accepted(
        self, conversation: Conversation, *, ask: bool = False
    ) -> tuple[Conversation, str]:
        """Return the nearest form of the conversation that the template takes, and its text."""
        *others, last = _forms(conversation)
        for form in others:
            with suppress(TemplateRefusedError):
                return form, self.apply(form, ask=ask)
        return last, self.apply(last, ask=ask)

    def apply(self, conversation: Conversation, *, ask: bool = False) -> str:
        """Render it as it is. With `ask`, the text ends where the next answer is to begin."""
        is_plain = not any(turn.calls or turn.reasoning for turn in conversation.turns)
        return self._apply(conversation, Spelling() if is_plain else self._spelling, ask)

    @cached_property
    def _spelling(self) -> Spelling:
        def shows(turn: Turn, spelling: Spelling) -> bool:
            with suppress(TemplateRefusedError):
                probe = Conversation([QUESTION, turn], [A_TOOL] if turn.calls else [])
                return MARKER in self._apply(probe, spelling, ask=False)
            return False

        thinking, calling = Turn(ASSISTANT, "Yes", MARKER), Turn(ASSISTANT, "", calls=(A_CALL,))
        keys = ("reasoning_content", "thinking", "reasoning")
        key = next((key for key in keys if shows(thinking, Spelling(key))), keys[0])
        ways = [Spelling(key, *way) for way in product((False, True), ("", None))]
        return next((way for way in ways if shows(calling, way)), ways[0])

    def _apply(self, conversation: Conversation, spelling: Spelling, ask: bool) -> str:
        tools: Any = list(conversation.tools) or None
        # Some templates print today's date, which would change the tokens of a resumed run.
        source = _with_fixed_date(self._tokenizer.get_chat_template(tools=tools))
        try:
            text = self._tokenizer.apply_chat_template(
                as_messages(conversation.turns, spelling),
                tools,
                chat_template=source,
                add_generation_prompt=ask,
                tokenize=False,
            )
        # A template can raise whatever a Python expression can.
        except Exception as error:
            raise TemplateRefusedError(str(error)) from error
        return str(text)


def as_messages(turns: Sequence[Turn], spelling: Spelling | None = None) -> list[dict[str, Any]]:
    spelling = spelling or Spelling()

    def spelt(call: Call) -> dict[str, Any]:
        function = {"name": call.name, "arguments": call.arguments}
        if spelling.arguments_as_text:
            function["arguments"] = json.dumps(call.arguments, ensure_ascii=False)
        return ({"id": call.id} if call.id else {}) | {"type": "function", "function": function}

    messages = []
    for turn in turns:
        more = {
            spelling.reasoning: turn.reasoning,
            "tool_calls": list(map(spelt, turn.calls)),
            "tool_call_id": turn.call_id,
            "name": turn.tool,
        }
        content = spelling.no_text if turn.calls and not turn.content else turn.content
        given = {key: value for key, value in more.items() if value}
        messages.append({"role": turn.role, "content": content} | given)
    return messages


def _forms(conversation: Conversation) -> Iterator[Conversation]:
    yield conversation
    if conversation.uses_tools:
        yield (
            conversation := conversation._replace(turns=list(numbered_calls(conversation.turns)))
        )
    yield conversation._replace(turns=alternating(conversation.turns))


def numbered_calls(turns: Sequence[Turn]) -> Iterator[Turn]:
    """Give calls the ids that the strictest templates want, and each result that of its call."""
    ids = (f"call{number:05}" for number in count())
    unanswered: list[tuple[str | None, Call]] = []
    for turn in turns:
        calls = tuple(call._replace(id=next(ids)) for call in turn.calls)
        unanswered += zip((call.id for call in turn.calls), calls, strict=True)
        if turn.role == TOOL and unanswered:
            index = next((n for n, (id, _) in enumerate(unanswered) if id == turn.call_id), 0)
            call = unanswered.pop(index)[1]
            turn = turn._replace(call_id=call.id, tool=turn.tool or call.name)
        yield turn._replace(calls=calls)


@lru_cache(maxsize=8)
def _with_fixed_date(template: str) -> str:
    return _TODAY.sub(lambda call: repr(_FIXED_DATE.strftime(call["pattern"])), template)
