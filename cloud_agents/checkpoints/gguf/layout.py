"""What a chat template writes around the parts of a conversation, found by trying it.

Each part is a slot, such as a user's text or a call's name. A layout has the template's own text
between any two slots, so another template language can write the same.
"""

import json
import re
from collections.abc import Iterable
from contextlib import suppress
from itertools import pairwise, product
from typing import Any

from cloud_agents.config.prompt_template import PromptTemplate
from cloud_agents.data import Encoder
from cloud_agents.data.conversation import ASSISTANT, SYSTEM, TOOL, USER, Call, Conversation, Turn
from cloud_agents.data.template import TemplateRefusedError
from cloud_agents.system.text import normalise

_SLOT = re.compile(r"zq\d([a-z]+)0qz")


def _mark(slot: str, number: int = 0) -> str:
    return f"zq{number}{slot}0qz"


_ARGUMENTS = {_mark("key", n): _mark("value", n) for n in range(2)}
_CALL = Call(_mark("name"), _ARGUMENTS)
_FUNCTION = {
    "name": _CALL.name,
    "description": "A tool.",
    "parameters": {"type": "object", "properties": {key: {"type": "string"} for key in _ARGUMENTS}},
}
_TOOL: dict[str, Any] = {"type": "function", "function": _FUNCTION}
# A trial conversation is spelt with these letters.
_TURNS = {
    "s": Turn(SYSTEM, _mark("system")),
    "u": Turn(USER, _mark("user")),
    "a": Turn(ASSISTANT, _mark("text")),
    "c": Turn(ASSISTANT, "", calls=(_CALL,)),
    "2": Turn(ASSISTANT, "", calls=(_CALL, _CALL)),
    "t": Turn(ASSISTANT, _mark("text"), calls=(_CALL,)),
    "0": Turn(ASSISTANT, "", calls=(_CALL._replace(arguments={}),) * 2),
    "r": Turn(TOOL, _mark("result")),
}


class _IrregularError(Exception):
    """The template writes what a layout cannot say, such as another text each time."""


class _LeftOutError(_IrregularError):
    """The template leaves a slot out, or moves it."""


class Layout:
    """This is the layout of system, user and assistant turns.

    A head is all before the first user's text: the template's text and slots in turn. There is one
    for each case of (has a system turn, has tools). A join is the text between two later slots,
    under a name such as `user>text`.
    """

    def __init__(self, encoder: Encoder, start: str) -> None:
        self._encoder, self._start = encoder, start
        before, after = around_a_prompt(encoder)
        self._turns = _TURNS | {"u": Turn(USER, before + _mark("user") + after)}
        self.heads = {
            (has_system, False): _head(self._pieces("su" if has_system else "u"))
            for has_system in (False, True)
        }
        self.joins: dict[str, str] = {}
        for letters in ("u", "uau"):
            self.joins = dict(_joins(self._pieces(letters))) | self.joins

    def _text(self, letters: str, tools: int) -> str:
        conversation = Conversation([self._turns[letter] for letter in letters], [_TOOL] * tools)
        return self._encoder.request(conversation).removeprefix(self._start)

    def _pieces(self, letters: str, tools: int = 0) -> list[str]:
        return _SLOT.split(self._text(letters, tools))


class ToolLayout(Layout):
    """It also has tools, calls and results.

    The joins that lead to calls after the last user's turn are named `last user>name` and so on,
    since templates with reasoning write those differently.
    """

    def __init__(self, encoder: Encoder, start: str) -> None:
        self._marks: dict[str, str] = {}
        super().__init__(encoder, start)
        text = self._text("ucr", tools=1)
        self.wraps_tools, self.indent, tool = _tool_form(text)
        self.has_json_arguments = json.dumps(_ARGUMENTS) in text
        self.has_json_results = json.dumps(_mark("result")) in text
        self._marks = {
            tool: _mark("tool"),
            json.dumps(_ARGUMENTS): _mark("arguments"),
            json.dumps(_mark("result")): _mark("result"),
        }
        for has_system in (False, True):
            head = _head(self._pieces("su" if has_system else "u", tools=2))
            if sorted(head[1::2]) != [*(["system"] if has_system else []), "tool", "tool"]:
                raise _IrregularError
            self.heads[has_system, True] = head
        for letters in ("u", "uau", "ucrcr", "ucrcrau"):
            self._learn(letters)
        # Not all templates take two calls at once, text beside a call, or a user who cuts in.
        without_arguments = () if self.has_json_arguments else ("u0rr", "u0u")
        for letters in ("u2rr", "utrtr", "ucu", "ucru", *without_arguments):
            with suppress(TemplateRefusedError, _LeftOutError):
                self._learn(letters)

    @classmethod
    def if_regular(cls, encoder: Encoder, start: str) -> "ToolLayout | None":
        with suppress(TemplateRefusedError, _IrregularError):
            return cls(encoder, start)
        return None

    def _pieces(self, letters: str, tools: int = 0) -> list[str]:
        text = self._text(letters, tools)
        for written, mark in self._marks.items():
            text = text.replace(written, mark)
        return _SLOT.split(text)

    def _learn(self, letters: str) -> None:
        pieces = self._pieces(letters, tools=1)
        expected = [slot for letter in letters for slot in self._slots(_TURNS[letter])]
        if pieces[len(_head(pieces)) :: 2] != expected:
            raise _LeftOutError
        for name, text in _joins(pieces):
            if self.joins.setdefault(name, text) != text:
                raise _IrregularError

    def _slots(self, turn: Turn) -> list[str]:
        slots = _SLOT.findall(turn.content)
        for call in turn.calls:
            pairs = ["key", "value"] * len(call.arguments)
            slots += ["name", *(["arguments"] if self.has_json_arguments else pairs)]
        return slots


def around_a_prompt(encoder: Encoder) -> tuple[str, str]:
    """Return the `prompt_template`'s text before a user's and after it, if it has one slot."""
    texts = PromptTemplate(normalise(encoder.config.prompt_template or "")).texts
    return (texts[0], texts[1]) if len(texts) == 2 else ("", "")


def _tool_form(text: str) -> tuple[bool, int, str]:
    """Return whether a tool is written with its type, by what indent, and the trial tool's JSON."""
    for is_wrapped, indent in product((True, False), (0, 2, 4)):
        written = json.dumps(_TOOL if is_wrapped else _FUNCTION, indent=indent or None)
        if written in text:
            return is_wrapped, indent, written
    raise _IrregularError


def _head(pieces: list[str]) -> list[str]:
    return pieces[: 2 * pieces[1::2].index("user") + 1]


def _joins(pieces: list[str]) -> Iterable[tuple[str, str]]:
    body = pieces[len(_head(pieces)) :]
    slots = [*body[::2], "end"]
    for index, ((before, after), text) in enumerate(zip(pairwise(slots), body[1::2], strict=True)):
        opens_answer = before in ("user", "result") and after in ("text", "name")
        is_last = opens_answer and "user" not in slots[index + 1 :]
        yield f"{'last ' if is_last else ''}{before}>{after}", text
