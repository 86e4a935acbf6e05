"""Renders a conversation with the tokenizer's chat template, and finds the answers in the result.

A template is a program, which may trim an answer, add a system turn, or treat the last turn
differently from the others. So nothing is assumed about it: an answer is whatever changes in
the result when a marker takes its place.
"""

import datetime
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from transformers import PreTrainedTokenizerBase

from cloud_agents.data.turns import ASSISTANT, USER, Turn, alternating
from cloud_agents.errors import ConfigError
from cloud_agents.text import shared_start

_MARKER = "\U000f0000answer\U000f0001"
_TODAY = re.compile(r"""strftime_now\(\s*(["'])(?P<pattern>.*?)\1\s*\)""")
_FIXED_DATE = datetime.date(2024, 7, 26)


class TemplateRefusedError(Exception):
    """The template raised an error for this conversation."""


@dataclass(frozen=True)
class Rendered:
    turns: Sequence[Turn]
    text: str


class ChatTemplate:
    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self._tokenizer = tokenizer
        self._source = _with_fixed_date(tokenizer.get_chat_template())
        added = {token.content for token in tokenizer.added_tokens_decoder.values()}
        names = sorted((re.escape(name) for name in added if name.strip()), key=len, reverse=True)
        special = "|".join(names) or "(?!)"
        closing = self._closing()
        # A template that closes an answer with plain text gives generation nothing to stop at.
        self._suffix = "" if re.search(special, closing) else str(tokenizer.eos_token or "")
        # An answer runs to the end token, through any plain text that the template puts first.
        to_suffix = rf"{re.escape(closing + self._suffix)}\Z|" if self._suffix else ""
        plain = re.escape(re.split(special, closing)[0].rstrip())
        self._answer_end = re.compile(rf"{to_suffix}(?:{plain})?(?:\s*(?:{special}))?")

    def prompt(self, text: str) -> str:
        """Return what comes before the answer to `text`."""
        rendered = self.render([Turn(USER, text), Turn(ASSISTANT, _MARKER)])
        return rendered.text.rpartition(_MARKER)[0]

    def render(self, turns: Sequence[Turn]) -> Rendered:
        try:
            return Rendered(turns, self._apply(turns) + self._suffix)
        except TemplateRefusedError:
            turns = alternating(turns)
            return Rendered(turns, self._apply(turns) + self._suffix)

    def answers(self, rendered: Rendered) -> Iterator[tuple[int, int]]:
        """Return the start and end in the text of each answer with its end token, in order."""
        turns, text = rendered.turns, rendered.text
        for index, turn in enumerate(turns):
            if turn.role != ASSISTANT:
                continue
            marked = self._apply([*turns[:index], Turn(ASSISTANT, _MARKER), *turns[index + 1 :]])
            before, found, after = (marked + self._suffix).rpartition(_MARKER)
            if found:
                start = shared_start(before, text)
                end = len(text) - shared_start(after[::-1], text[start:][::-1])
                closing = self._answer_end.match(text, end)
                yield start, closing.end() if closing else end

    def _closing(self) -> str:
        """Return what the template puts after the last answer."""
        try:
            text = self._apply([Turn(USER, "Hello"), Turn(ASSISTANT, _MARKER)])
        except TemplateRefusedError as error:
            text, reason = "", str(error)
        else:
            reason = "it leaves out the answer"
        if _MARKER not in text:
            raise ConfigError(
                f"The tokenizer's chat template cannot render a question and its answer: {reason}. "
                "Mend it, or set  chat_template: false"
            )
        return text.rpartition(_MARKER)[2]

    def _apply(self, turns: Sequence[Turn]) -> str:
        messages = [turn._asdict() for turn in turns]
        try:
            text = self._tokenizer.apply_chat_template(
                messages, tokenize=False, chat_template=self._source
            )
        # A template can raise whatever a Python expression can.
        except Exception as error:
            raise TemplateRefusedError(str(error)) from error
        return str(text)


def _with_fixed_date(template: str) -> str:
    """Some templates print today's date, which would change the tokens of a resumed run."""
    return _TODAY.sub(lambda call: repr(_FIXED_DATE.strftime(call["pattern"])), template)
