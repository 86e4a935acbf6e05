"""Reading the calls in an answer. transformers parses them, once it is told their form."""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from transformers import PreTrainedTokenizerBase

from cloud_agents.data.conversation import ASSISTANT, Call, Turn
from cloud_agents.data.template import A_CALL, A_TOOL
from cloud_agents.errors import ConfigError

_NAME = r"(?P<name>[\w.-]+)"
_BY_NAME = {"name": "{name}", "arguments": "{content}"}
_QUOTED = {"unquoted_keys": True, "string_delims": [['<|"|>', '<|"|>']]}


def _form(
    opening: str, closing: str, function: object = _BY_NAME, **content: Any
) -> dict[str, Any]:
    calls = {"open_pattern": opening, "close_pattern": closing, "content": "json", **content}
    calls |= {"repeats": True, "transform": {"function": function}}
    return {"start_anchor": "\0", "fields": {"tool_calls": calls, "content": {"repeats": True}}}


def _in_tags(pattern: str) -> dict[str, Any]:
    return {"content": "xml-inline", "content_args": {"tag_pattern": pattern}}


# These are for tokenizers that bring no `response_template`. The chat template shows which fits.
FORMS = {
    "Hermes": _form("<tool_call>", "</tool_call>", "{content}"),
    "Qwen 3.5": _form(
        rf"<tool_call>\s*<function={_NAME}>",
        "</tool_call>",
        **_in_tags(r"<parameter=(?P<key>[^>]+)>\n?(?P<value>.*?)\n?</parameter>"),
    ),
    "GLM": _form(
        rf"<tool_call>{_NAME}\s*(?=<)",
        "</tool_call>",
        **_in_tags(r"<arg_key>(?P<key>.*?)</arg_key>\s*<arg_value>(?P<value>.*?)</arg_value>"),
    ),
    "Gemma 4": _form(rf"<\|tool_call>call:{_NAME}(?=\{{)", r"<tool_call\|>", content_args=_QUOTED),
    "Mistral": _form(rf"\[TOOL_CALLS\]{_NAME}\[ARGS\]", r"(?=\[TOOL_CALLS\])|\x00"),
    "gpt-oss": _form(rf"to=functions\.{_NAME}[^{{]*<\|message\|>", r"\x00"),
    "Llama 3": _form(rf'\{{"name": ?"{_NAME}", ?"parameters":', r"\}\s*\x00"),
}


class MalformedCallError(Exception):
    """An answer begins a call that cannot be read."""


class CallReader:
    """A reader takes the form in which it finds the call of a `sample` answer."""

    def __init__(
        self, tokenizer: PreTrainedTokenizerBase, sample: str, tools: Sequence[dict[str, Any]]
    ) -> None:
        self._tokenizer = tokenizer
        self._tools: list[Any] = [A_TOOL]
        self._tags = re.findall(r"<\|?tool_call>|\[TOOL_CALLS\]", sample)
        for self._form in filter(None, [*FORMS.values(), tokenizer.response_template]):
            with suppress(MalformedCallError):
                if self.read(sample).calls == (A_CALL._replace(id=None),):
                    self._tools = list(tools)
                    return
        raise ConfigError(
            "the chat template writes calls in a form that cannot be read back. Set "
            "chat_template: chatml, or give the tokenizer a response_template."
        )

    def read(self, text: str) -> Turn:
        """Return the turn that a finished answer is. A call within its reasoning is none."""
        thought, closed, said = text.rpartition("</think>")
        ending = "\0" if self._form in FORMS.values() else ""
        try:
            parsed: Any = self._tokenizer.parse_response(
                said + ending, self._form, prefix="", tools=self._tools
            )
            functions = [each["function"] for each in parsed.get("tool_calls") or ()]
            calls = tuple(Call(each["name"], each.get("arguments", {})) for each in functions)
            json.dumps(calls, ensure_ascii=False).encode()  # Half of a surrogate pair is no text.
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
            raise MalformedCallError from None
        if not all(isinstance(c.name, str) and isinstance(c.arguments, dict) for c in calls):
            raise MalformedCallError
        if not calls and any(tag in said for tag in self._tags):
            raise MalformedCallError
        content = "".join(parsed.get("content") or "").replace("\0", "").strip()
        reasoning = thought.strip().removeprefix("<think>").strip() if closed else ""
        return Turn(ASSISTANT, content, reasoning, calls)
