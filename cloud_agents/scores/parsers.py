"""What each built-in score reads in an answer and in a reference, after any reasoning."""

import json
import math
import re
from collections.abc import Callable, Mapping, Sequence
from decimal import Decimal
from typing import Any, NamedTuple

from cloud_agents.scores.answer_value import answer_value, reference_value
from cloud_agents.system.text import normalise

Completion = str | Sequence[Mapping[str, Any]]

# This argument is true where the prompt has opened the reasoning, so the answer shows no tag.
BEGINS_REASONING = "begins_in_reasoning"
_TAG = re.compile(r"<(/?)think>|\[(/?)THINK\]")
_FENCED = re.compile(r"(?s)```\w*+(.*)```")
_CALL = re.compile(r"(?s)<tool_call>((?:(?!</?tool_call>).)*+)</tool_call>")


class AnswerParser(NamedTuple):
    """A parser has two functions, each of which gives a value to compare, or None."""

    of_answer: Callable[[str], object]
    of_reference: Callable[[str], object]

    def wanted(self, reference: object) -> object:
        """Return what a reference asks for. A column of the rows may have any type."""
        if reference is None or (isinstance(reference, float) and math.isnan(reference)):
            return None
        is_json = isinstance(reference, list | dict | bool)
        text = after_reasoning(json.dumps(reference) if is_json else str(reference))
        return self.of_reference(text) if text else None

    def scores(
        self,
        completions: Sequence[Completion],
        references: Sequence[object],
        columns: Mapping[str, Any],
    ) -> list[float | None]:
        if isinstance(references, str) or len(references) != len(completions):
            raise ValueError("reference must be a list, with an item for each completion")
        begun = columns.get(BEGINS_REASONING) or [False] * len(completions)
        return list(map(self._score, completions, references, begun))

    def _score(self, completion: Completion, reference: object, has_begun: bool) -> float | None:
        if (wanted := self.wanted(reference)) is None:
            return None
        text = after_reasoning(text_of(completion), has_begun=has_begun)
        return float(bool(text) and self.of_answer(text) == wanted)


def text_of(completion: Completion) -> str:
    return completion if isinstance(completion, str) else completion[-1].get("content") or ""


def ends_in_reasoning(prompt: str) -> bool:
    return prompt.rstrip().endswith(("<think>", "[THINK]"))


def after_reasoning(text: str, *, has_begun: bool = False) -> str:
    """Return what follows the reasoning, which is nothing if that is unfinished."""
    if tags := list(_TAG.finditer(text)):
        text = text[tags[-1].end() :] if any(tags[-1].groups()) else ""
    elif has_begun:
        text = ""
    return normalise(text).strip()


def _parsed_json(text: str) -> list[object] | None:
    """Return the value in a list, or None. It may be in a code fence, or be tool calls in tags."""
    if fenced := _FENCED.fullmatch(text):
        text = fenced[1]
    elif (calls := _CALL.findall(text)) and not _CALL.sub("", text).strip():
        text = f"[{','.join(calls)}]" if calls[1:] else calls[0]

    def number(spelt: str) -> tuple[Decimal]:  # In Python, a plain 1 would equal true.
        return (Decimal(spelt),)

    try:
        return [json.loads(text, parse_int=number, parse_float=number)]
    except (ValueError, RecursionError, ArithmeticError):
        return None


READINGS = {
    "exact": AnswerParser(str, str),
    "number": AnswerParser(answer_value, reference_value),
    "json": AnswerParser(_parsed_json, _parsed_json),
}
