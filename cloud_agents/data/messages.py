"""Turns and tools, as OpenAI, TRL, ShareGPT, LLaMA-Factory, Axolotl and ms-swift spell them."""

import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

from cloud_agents.data.cells import MalformedError, fold, is_empty, parsed, text_of, truth_of, typed
from cloud_agents.data.conversation import ASSISTANT, SYSTEM, TOOL, USER, Call, Turn
from cloud_agents.data.notes import RowNotes

_CALL = "call"
_ROLES = {
    **dict.fromkeys((SYSTEM, "developer"), SYSTEM),
    **dict.fromkeys((USER, "human"), USER),
    **dict.fromkeys((ASSISTANT, "gpt", "chatgpt", "model", "bot"), ASSISTANT),
    **dict.fromkeys((TOOL, "function", "observation", "ipython", "tool response"), TOOL),
    **dict.fromkeys(("function call", "tool call"), _CALL),
}
_MARKS = ("weight", "loss weight", "loss scale", "loss", "train", "training")
_REASONING = ("reasoning content", "thinking", "reasoning")
_CALLS = ("tool calls", "function call")
_ARGUMENTS = ("arguments", "parameters", "args", "input")
_READ = {"role", "from", "content", "value", "tool call id", *_MARKS, *_REASONING, *_CALLS}
_THOUGHT = re.compile(r"(?s)\s*<think>(.*?)</think>")


def turns_in(value: object, role: str, notes: RowNotes) -> list[Turn]:
    """Read a cell that holds text for that role, or else one message, or a list of them."""
    may_be_json = isinstance(value, str) and value.lstrip().startswith("[{")
    messages = _as_list(parsed(value) if may_be_json else value)
    names_roles = any(isinstance(each, dict) and "role" in each for each in _as_list(value))
    if names_roles or (messages and all(map(_is_message, messages))):
        if isinstance(value, str):
            notes.newly_read("messages as JSON in a prompt or a completion")
        return conversation_in(messages, notes)
    return [Turn(role, *content_of(value, notes))]


def conversation_in(value: object, notes: RowNotes) -> list[Turn]:
    """Read a list of messages, or of pairs of a question and its answer."""
    items = parsed(value)
    if is_empty(items):
        return []
    turns: list[Turn] = []
    for item in items if isinstance(items, list) else [None]:
        for message in _messages(item):
            turn, is_bare_call = _turn(message, notes)
            # These formats give each call a message of its own, after any text of its turn.
            if is_bare_call and turns and turns[-1].role == ASSISTANT:
                turns[-1] = turns[-1]._replace(calls=turns[-1].calls + turn.calls)
            else:
                turns.append(turn)
    return turns


def tools_in(value: object) -> list[dict[str, Any]]:
    """Read a row's tools, and give each the form that chat templates expect."""
    tools = []
    for item in _as_list(parsed(value)):
        tool = typed(parsed(item))
        function = tool.get("function", tool) if isinstance(tool, dict) else None
        if not isinstance(function, dict) or not isinstance(function.get("name"), str):
            raise MalformedError(
                'expected a list of tools such as [{"type": "function", "function": {"name": '
                '"...", "parameters": {...}}}], or that as JSON text. Fix the row.'
            )
        if isinstance(function.get("parameters"), str):
            function["parameters"] = _object(function["parameters"], "a tool's parameters")
        if "function" not in tool:
            function = {key: each for key, each in function.items() if key != "type"}
            tool = {"type": "function", "function": function}
        tools.append(tool)
    return tools


def _as_list(value: object) -> list[Any]:
    return [] if is_empty(value) else value if isinstance(value, list) else [value]


def _is_message(item: object) -> bool:
    fields = {fold(str(key)): each for key, each in item.items()} if isinstance(item, dict) else {}
    role = fields.get("role") or fields.get("from")
    return isinstance(role, str) and fold(role) in _ROLES


def _messages(item: object) -> Iterator[dict[str, object]]:
    if isinstance(item, list) and len(item) == 2:
        item = dict(zip((USER, ASSISTANT), item, strict=True))
    if not isinstance(item, dict):
        raise MalformedError(
            'expected a list of messages such as [{"role": "user", "content": "..."}]. '
            "Fix the row, or name other columns in the config."
        )
    fields = {fold(str(key)): each for key, each in item.items()}
    if fields and fields.keys() <= _ROLES.keys():
        yield from ({"role": role, "content": each} for role, each in fields.items())
    else:
        yield fields


def _turn(message: Mapping[str, object], notes: RowNotes) -> tuple[Turn, bool]:
    """Return the turn, and whether the message is nothing but a call."""
    named = fold(text_of(message.get("role") or message.get("from")))
    if not (role := _ROLES.get(named)):
        raise MalformedError(
            f'a message has the role "{named}". Use system, user, assistant or tool.'
        )
    content = message.get("value") if message.get("content") is None else message["content"]
    calls = [call for key in _CALLS for call in _calls(message.get(key), notes)]
    reasoning = "".join(
        text_of(message.get(key)) for key in _REASONING if not is_empty(message.get(key))
    )
    # Arrow has no key for a content of null, so there a message may be its role alone.
    if not (calls or reasoning or message.keys() & {"content", "value"} or len(message) == 1):
        raise MalformedError('a message has no "content". Add it, or remove the message.')
    if (calls or reasoning) and role not in (ASSISTANT, _CALL):
        raise MalformedError(f"a message of the {role} has tool calls or reasoning. Fix the row.")
    _report_unread(message, _READ | ({"name"} if role == TOOL else set()), "a message", notes)

    if role == TOOL:
        notes.newly_read("tool calls")
        ids = (text_of(message.get(key)) or None for key in ("tool call id", "name"))
        return Turn(TOOL, _result(content, notes), "", (), True, *ids), False
    if role == _CALL:
        if isinstance(content, str) and (thought := _THOUGHT.match(content)):
            reasoning, content = text_of(thought[1]).strip(), content[thought.end() :]
        calls, content = _calls(content, notes) or _calls([{}], notes), ""
    text, in_parts = content_of(content, notes)
    for what, found in {"tool calls": calls, "reasoning": reasoning}.items():
        if found:
            notes.newly_read(what)
    counts, speaker = _counts(message, role, notes), ASSISTANT if role == _CALL else role
    turn = Turn(speaker, text, reasoning + in_parts, tuple(calls), counts)
    return turn, role == _CALL and counts and not reasoning


def _report_unread(fields: Mapping[str, object], read: set[str], of: str, notes: RowNotes) -> None:
    for key, value in fields.items():
        if key not in read and not is_empty(value):
            notes.add(f'kept without the field "{key[:60]}" of {of}')


def _counts(message: Mapping[str, object], role: str, notes: RowNotes) -> bool:
    marks = [_weight(key, message[key]) for key in _MARKS if not is_empty(message.get(key))]
    if role not in (ASSISTANT, _CALL):
        if any(marks):
            notes.add(f"kept without learning a turn of the {role} that is marked to be learned")
        return True
    if not all(marks):
        notes.newly_read("answers that are marked not to be learned")
    elif set(marks) - {1}:
        notes.add("kept with a weight other than 0 or 1 taken as 1")
    return all(marks)


def _weight(key: str, mark: object) -> float:
    truth = truth_of(mark)
    try:
        return float(text_of(mark)) if truth is None else truth
    except ValueError:
        raise MalformedError(f'"{key}" of a message must be 0, 1, true or false.') from None


def content_of(value: object, notes: RowNotes) -> tuple[str, str]:
    """Return the text and the reasoning of a content, which may be a list of parts."""
    if not (isinstance(value, list) and all(map(_is_part, value))):
        return text_of(value), ""
    texts, thoughts = [], []
    for part in value:
        kind = text_of(part.get("type")) or "text"
        key = next((key for key in ("text", "value", "thinking") if part.get(key) is not None), "")
        if kind in ("thinking", "reasoning"):
            thoughts.append(text_of(part.get(key)))
        elif kind.endswith("text"):
            texts.append(text_of(part.get(key)))
        else:
            notes.add(f'kept without a part of the type "{kind[:60]}", since only text is learned')
            continue
        _report_unread(part, {"type", key}, "a part", notes)
    return "".join(texts), "".join(thoughts)


def _is_part(item: object) -> bool:
    return isinstance(item, dict) and any(
        isinstance(item.get(key), str) for key in ("type", "text")
    )


def _result(value: object, notes: RowNotes) -> str:
    """Return what a tool gave. Anything but text is written as JSON."""
    is_text = (
        isinstance(value, list)
        and value
        and all(_is_part(part) and "text" in part for part in value)
    )
    if isinstance(value, dict | list) and not is_text:
        return json.dumps(typed(value), ensure_ascii=False)
    return content_of(value, notes)[0]


def _calls(value: object, notes: RowNotes) -> list[Call]:
    calls = []
    for item in map(parsed, _as_list(parsed(value))):
        function = parsed(item.get("function", item)) if isinstance(item, dict) else None
        if not isinstance(function, dict) or is_empty(function.get("name")):
            raise MalformedError(
                'expected a tool call such as {"name": "...", "arguments": {...}}, '
                "or that as JSON text. Fix the row."
            )
        key = next((key for key in _ARGUMENTS if function.get(key) is not None), "")
        read = {"id", "index", "type", "function", "name", key}
        _report_unread(item | function, read, "a call", notes)
        arguments = _object(function.get(key), "a call's arguments")
        calls.append(Call(text_of(function["name"]), arguments, text_of(item.get("id")) or None))
    return calls


def _object(value: object, what: str) -> dict[str, Any]:
    found = {} if is_empty(value) else typed(parsed(value))
    if not isinstance(found, dict):
        raise MalformedError(f"{what} are not a JSON object, nor one as text. Fix the row.")
    return found
