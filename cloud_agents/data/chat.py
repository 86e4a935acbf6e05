"""Finds the answers in a rendered conversation, and whatever the rendering lacks.

A template is a program, which may trim an answer, add a system turn, or treat the last turn
differently from the others. So nothing is assumed about it: an answer is whatever changes in
the result when a marker takes its place, back to where the template's request for one ends.
"""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import dropwhile
from typing import NamedTuple

from transformers import PreTrainedTokenizerBase

from cloud_agents.data.conversation import ASSISTANT, TOOL, USER, Conversation, Turn
from cloud_agents.data.template import (
    A_CALL,
    A_TOOL,
    MARKER,
    QUESTION,
    Template,
    TemplateRefusedError,
    numbered_calls,
)
from cloud_agents.errors import ConfigError
from cloud_agents.system.text import shared_start

TOOLS, CALLS, RESULTS = "the tools", "tool calls", "tool results"
_MARKED = Turn(ASSISTANT, MARKER)
_THINK = re.compile(r"(</?think>)")


class RenderedChat(NamedTuple):
    conversation: Conversation
    text: str


class AnswerSpan(NamedTuple):
    """A span is where an answer lies in the text, with its end token.

    Its content begins at `content`. It `is_asked` if the template's request comes just before it.
    """

    start: int
    content: int
    end: int
    is_asked: bool


class Chat:
    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self._template = Template(tokenizer)
        added = {token.content for token in tokenizer.added_tokens_decoder.values()}
        names = sorted((re.escape(name) for name in added if name.strip()), key=len, reverse=True)
        self._special = special = "|".join(names) or "(?!)"
        prefix, _, closing = self._a_marked_answer().rpartition(MARKER)
        # A template that closes an answer with plain text gives generation nothing to stop at.
        self._suffix = "" if re.search(special, closing) else str(tokenizer.eos_token or "")
        # An answer runs to the end token, through any plain text that the template puts first.
        to_suffix = rf"{re.escape(closing + self._suffix)}\Z|" if self._suffix else ""
        plain = re.escape(re.split(special, closing)[0].rstrip())
        self._answer_end = re.compile(rf"{to_suffix}(?:{plain})?(?:\s*(?:{special}))?")
        self._closing = closing + self._suffix
        controls = set(re.findall(special, prefix + self._closing))
        self.control_tokens = {token for token in controls if not _THINK.fullmatch(token)}
        asked, unasked = (
            self._template.apply(Conversation([QUESTION]), ask=ask) for ask in (True, False)
        )
        self.request = asked[shared_start(asked, unasked) :]

    @property
    def shows_calls(self) -> bool:
        return bool(self._call_end)

    def end_tokens(self) -> list[str]:
        """Return the tokens with which the model ends its turn, after an answer or after a call."""
        after_a_call = [self._call_end] if re.fullmatch(self._special, self._call_end) else []
        return [*re.findall(self._special, self._closing)[:1], *after_a_call]

    def prompt(self, conversation: Conversation) -> str:
        """Return what comes before the next answer."""
        if self.request:
            return self._template.accepted(conversation, ask=True)[1]
        answered = conversation._replace(turns=[*conversation.turns, _MARKED])
        return self._template.accepted(answered)[1].rpartition(MARKER)[0]

    def a_call(self) -> str:
        """Return the answer that calls `A_TOOL`, without the token that ends it."""
        rendered = self.render(
            Conversation([QUESTION, Turn(ASSISTANT, "", calls=(A_CALL,))], [A_TOOL])
        )
        (span,) = self.answers(rendered)
        text = rendered.text[span.start : span.end].rstrip()
        return next(
            (text.removesuffix(end) for end in self.end_tokens() if text.endswith(end)), text
        )

    def after_calls(self, results: Sequence[Turn]) -> tuple[str, str]:
        """Return the end of a turn of calls, and what follows up to the next answer.

        A template that takes only one call at a time gets the results as one.
        """
        try:
            return self._after_calls(results)
        except TemplateRefusedError:
            joined = "\n".join(result.content for result in results)
            return self._after_calls([results[0]._replace(content=joined)])

    def _after_calls(self, results: Sequence[Turn]) -> tuple[str, str]:
        calls = tuple(A_CALL._replace(name=each.tool or A_CALL.name) for each in results)
        turns = list(numbered_calls([QUESTION, Turn(ASSISTANT, "", calls=calls), *results]))
        after = self.prompt(Conversation(turns, [A_TOOL])).split(MARKER, len(calls))[-1]
        _, end, rest = after.partition(self._call_end)
        return end, rest if end else after

    def is_rendered(self, conversation: Conversation) -> bool:
        """Say whether it is one prompt that has been through the template, with any answer."""
        first, *rest = conversation.turns
        is_answered = [(t.role, t.reasoning, t.calls) for t in rest] in ([], [(ASSISTANT, "", ())])
        text = first.content.lstrip()
        if first.role != USER or conversation.tools or not is_answered:
            return False
        marks = (text.count(token) for token in self.control_tokens)
        return text.startswith(tuple(self.control_tokens)) and sum(marks) > 1

    def completed(self, prompt: str) -> str:
        """Return such a prompt with the request for an answer, which may have lost its spaces."""
        before, asks, after = prompt.lstrip().rpartition(self.request.strip() or "\0")
        if not asks:
            return after + self.request
        if any(token in after for token in self.control_tokens):  # That was an earlier answer's.
            return prompt.lstrip() + self.request
        return before + (asks + after if after.strip() else self.request.lstrip())

    def closed(self, answer: str) -> str:
        """Return an answer with the token that ends its turn, once."""
        end = "".join(self.end_tokens()[:1])
        return answer.rstrip() if end and answer.rstrip().endswith(end) else answer + end

    def render(self, conversation: Conversation) -> RenderedChat:
        accepted, text = self._template.accepted(conversation)
        return RenderedChat(accepted, text + self._suffix)

    def answers(self, rendered: RenderedChat) -> Iterator[AnswerSpan]:
        """Yield the answers that count, in order."""
        end = 0
        for index, turn in enumerate(rendered.conversation.turns):
            if turn.role == ASSISTANT and (span := self._span(rendered, index, end)):
                end = span.end
                if turn.counts:
                    yield span

    def left_out(self, rendered: RenderedChat) -> list[str]:
        """Name each kind of text that the row has and its rendering lacks."""
        marked, pieces = _marked(rendered.conversation)
        try:
            shown = self._template.apply(marked)
        except TemplateRefusedError:
            shown = "".join(pieces)
        text = _without_spaces(rendered.text)
        return [
            kind
            for mark, (kind, piece) in pieces.items()
            if mark not in shown
            or not any(_without_spaces(form) in text for form in _spellings(piece))
        ]

    def _span(self, rendered: RenderedChat, index: int, earliest: int) -> AnswerSpan | None:
        turns, text = rendered.conversation.turns, rendered.text
        turn, later = turns[index], turns[index + 1 :]
        # A result may not follow an answer that has no call.
        rest = list(dropwhile(lambda each: each.role != USER, later)) if turn.calls else later
        before, found, after = self._render_with(
            rendered, [*turns[:index], _MARKED, *rest]
        ).rpartition(MARKER)
        if not found:
            return None
        content = max(earliest, shared_start(before, text))
        request = text.rfind(self.request, earliest, content + len(self.request) - 1)
        is_asked = bool(self.request) and request >= 0
        start = request + len(self.request) if is_asked else content
        if turn.calls:
            calls = (*turn.calls[:-1], turn.calls[-1]._replace(arguments=A_CALL.arguments))
            marked = self._render_with(
                rendered, [*turns[:index], turn._replace(calls=calls), *later]
            )
            after = marked.rpartition(MARKER)[2]
        end = len(text) - shared_start(after[::-1], text[start:][::-1])
        if turn.calls and (found_at := text.find(self._call_end, end)) >= 0:
            end = found_at + len(self._call_end)
            end = len(text) if self._suffix and not later else end
        elif closing := self._answer_end.match(text, end):
            end = closing.end()
        return AnswerSpan(start, content, end, is_asked)

    def _render_with(self, rendered: RenderedChat, turns: Sequence[Turn]) -> str:
        return self._template.apply(rendered.conversation._replace(turns=turns)) + self._suffix

    @cached_property
    def _call_end(self) -> str:
        """Return the token, or else the text, with which the template ends a turn of calls."""
        with suppress(TemplateRefusedError):
            probe = Conversation([QUESTION, Turn(ASSISTANT, "", calls=(A_CALL,))], [A_TOOL])
            if after := self._template.apply(probe).partition(MARKER)[2].rstrip():
                tokens, usual = (re.findall(self._special, each) for each in (after, self._closing))
                return str(
                    usual[0] if usual and usual[0] in tokens else (tokens or [after[-2:]])[-1]
                )
        return ""

    def _a_marked_answer(self) -> str:
        try:
            if MARKER in (text := self._template.apply(Conversation([QUESTION, _MARKED]))):
                return text
            reason = "it leaves out the answer"
        except TemplateRefusedError as error:
            reason = str(error)
        raise ConfigError(
            f"The chat template cannot render a question and its answer: {reason}. "
            "Fix it, or set  chat_template: false"
        )


def _marked(conversation: Conversation) -> tuple[Conversation, dict[str, tuple[str, str]]]:
    """Put a mark of its own in place of each piece of text. Give each mark's kind and piece."""
    pieces: dict[str, tuple[str, str]] = {}

    def mark(kind: str, piece: str) -> str:
        if not piece.strip():
            return piece
        name = f"zq{len(pieces)}qz"
        pieces[name] = kind, piece
        return name

    tools = [
        tool | {"function": tool["function"] | {"name": mark(TOOLS, tool["function"]["name"])}}
        for tool in conversation.tools
    ]
    turns = []
    for turn in conversation.turns:
        kind = {ASSISTANT: "an answer", TOOL: RESULTS}.get(turn.role, f"a {turn.role} turn")
        parts = _THINK.split(turn.content)  # Templates look for these tags, so they stay.
        for index in range(0, len(parts), 2):
            is_thought = turn.role == ASSISTANT and "</think>" in parts[index:]
            parts[index] = mark("reasoning" if is_thought else kind, parts[index])
        calls = tuple(call._replace(name=mark(CALLS, call.name)) for call in turn.calls)
        reasoning = mark("reasoning", turn.reasoning)
        turns.append(turn._replace(content="".join(parts), reasoning=reasoning, calls=calls))
    return Conversation(turns, tools), pieces


def _spellings(piece: str) -> Iterator[str]:
    yield piece
    yield json.dumps(piece.strip(), ensure_ascii=False)[1:-1]


def _without_spaces(text: str) -> str:
    return "".join(text.split())
