"""Turns a source's records into documents, conversations or tokens, whatever their shape."""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import chain, islice

import numpy as np

from cloud_agents.config import Settings
from cloud_agents.config.objectives import ExampleKind
from cloud_agents.data.cells import (
    MalformedError,
    cell_at,
    is_empty,
    parsed,
    text_of,
    truth_of,
    typed,
)
from cloud_agents.data.conversation import ASSISTANT, SYSTEM, USER, Conversation, Turn, as_context
from cloud_agents.data.example import Example
from cloud_agents.data.implicit_prompt import shared_prompt
from cloud_agents.data.messages import content_of, conversation_in, tools_in, turns_in
from cloud_agents.data.notes import RowNotes
from cloud_agents.data.readers.record import MAX_ROW_CHARACTERS, RawRow, ReadContext
from cloud_agents.data.shapes import Shape, Shapes
from cloud_agents.errors import ColumnsError
from cloud_agents.system.text import normalise

IGNORED_LABEL = -100
_SAMPLE_ROWS = 8

Content = str | Conversation | Example


class UnusableError(Exception):
    """The row is well formed, but of no use. The arguments are what it has, and any remedy."""


def read_rows(records: Iterator[RawRow], shapes: Shapes, reading: ReadContext) -> Iterator["Row"]:
    head = list(islice(records, _SAMPLE_ROWS))
    usual = tuple(dict.fromkeys(name for record in head for name in record.cells))
    # These are the dotted columns that no row has filled, each with the cell that it leads into.
    unseen: dict[str, object] = {}
    seen: set[str] = set()

    @lru_cache(maxsize=256)
    def shape_of(names: tuple[str, ...]) -> tuple[Shape, Shapes]:
        # JSON leaves out the keys of empty cells, so such a row takes the shape of the first rows.
        own = shapes.for_columns(usual)
        is_whole = own.is_header(names) and not own.lacks_what_others_have(names, usual)
        shape = own.recognise(names if is_whole else usual, reading.name)
        if own is not shapes:
            lost = ", and without prompt_template" if shapes.template and not own.template else ""
            reading.notes.remark(f"read by its own columns, {', '.join(shape.values())}{lost}")
        return shape, own

    for record in chain(head, records):
        shape, own = shape_of(tuple(record.cells))
        row = Row(record, shape, own, own is shapes, reading)
        for part in (part for part in shapes.given if row.is_named and part not in seen):
            column, dot, _ = row.shape[part].partition(".")
            if dot and row.shape[part] not in row.cells and row.cell(part) is None:
                unseen[part] = unseen.get(part) or parsed(row.cells.get(column))
            else:
                seen.add(part)
        yield row
    for part in unseen.keys() - seen:
        keys = f" It has {', '.join(found)}." if isinstance(found := unseen[part], dict) else ""
        column, _, inside = shapes.given[part].partition(".")
        raise ColumnsError(
            f'{reading.name} has no "{inside}" in its column "{column}", '
            f"which {shapes.setting_of(part)} names.{keys}"
        )


def _characters(content: Content) -> int:
    if isinstance(content, Conversation):
        return sum(len(turn.content) + len(turn.reasoning) for turn in content.turns)
    return len(content) if isinstance(content, str) else 0


class Row:
    """This is a record with its shape.

    It `is_named` unless `columns` and `prompt_template` are for other files. Once it is read,
    `is_chat` says that the file gives its prompt as messages, and `filling` has a template's cells.
    """

    def __init__(
        self, record: RawRow, shape: Shape, shapes: Shapes, is_named: bool, reading: ReadContext
    ) -> None:
        self.place, self.cells = record
        self.shape, self.is_named, self._reading = shape, is_named, reading
        self._template, self._slots = shapes.template, shapes.slots
        self.filling: dict[str, str] = {}
        self.notes = RowNotes(reading.notes, self.place)
        self._label = truth_of(self.cell("label"))
        self.is_chat = "messages" in shape

    def cell(self, part: str) -> object:
        return cell_at(self.cells, self.shape[part]) if part in self.shape else None

    def read(self, config: Settings) -> list[Content]:
        """Return one content, or a chosen and a rejected one. A document counts whole."""
        contents = self._contents(config.objective_settings.example)
        if max(map(_characters, contents)) > MAX_ROW_CHARACTERS:
            raise self._reading.too_long(self.place)
        if not config.rewards_read_columns:
            self._report_unused(is_scored=config.generates)
        return contents

    def _contents(self, example: ExampleKind) -> list[Content]:
        if "text" in self.shape:
            if not (text := content_of(self.cell("text"), self.notes)[0]).strip():
                raise UnusableError("no text")
            return [text]
        if "tokens" in self.shape:
            return [self._tokens()]
        if self._label is False and example == "sequence":
            self.notes.newly_read("rows that are labelled false")
            raise UnusableError("the label false")
        if example == "pair":
            return [self._conversation(self._answered(turns)) for turns in self._pair()]
        if "messages" in self.shape:
            turns = conversation_in(self.cell("messages"), self.notes)
        else:
            turns = _after(self._prompt(), self._turns("completion", ASSISTANT))
        if example == "sequence":
            return [self._conversation(self._answered(turns))]
        if all(turn.role != USER or turn.is_empty for turn in turns):
            raise UnusableError("no prompt")
        spoken = [turn for turn in turns if not turn.is_empty]
        if "prompt" in self.shape and spoken[-1].role == ASSISTANT:
            self.notes.add("asked without the last turn of its prompt, which is an answer")
        return [self._conversation(spoken)]

    def _report_unused(self, *, is_scored: bool) -> None:
        is_idle = {"label": self._label is None, "reference": not is_scored}
        idle = {column for part, column in self.shape.items() if is_idle.get(part)}
        used = {
            name for each in {*self.shape.values()} - idle for name in (each, each.split(".")[0])
        }
        remedies = {
            "prompt": "to put it in the prompt, name it in columns.context",
            "text": "to teach it as the answer, name columns.prompt and columns.completion",
        }
        if self._template:
            remedies["prompt"] = "to put it in the prompt, name it in prompt_template"
        remedy = next((remedies[part] for part in remedies if part in self.shape), "")
        for name, value in self.cells.items():
            if name not in used and not is_empty(value):
                is_text = isinstance(value, str) and "image" not in name.lower()
                self.notes.add(
                    f'kept without the column "{name.strip()[:60]}"', remedy if is_text else ""
                )

    def _prompt(self) -> list[Turn]:
        """Return the turns before the answer. Only those of a history are learned."""
        if self._template:
            self.filling = {name: text_of(self.cell(part)) for name, part in self._slots.items()}
            if not "".join(self.filling.values()).strip():
                raise UnusableError("nothing for prompt_template")
            turns = [Turn(USER, normalise(self._template.fill(self.filling.__getitem__)))]
        else:
            turns = self._turns("prompt", USER)
            self.is_chat = not isinstance(self.cell("prompt"), str) or turns[1:] != []
        if any(turn.is_answer for turn in turns):
            self.notes.newly_read("answers inside a prompt")
        passages = [text_of(self.cell(part)) for part in ("input", "context")]
        for passage in filter(str.strip, passages):
            last = max((n for n, turn in enumerate(turns) if turn.role == USER), default=-1)
            joined = f"{turns[last].content}\n\n{passage}".lstrip("\n")
            turns[last] = turns[last]._replace(content=joined)
        history = conversation_in(self.cell("history"), self.notes)
        for what, found in {"a context": passages[1].strip(), "a history": history}.items():
            if found:
                self.notes.newly_read(what)
        return [*history, *as_context(turns)]

    def _pair(self) -> list[list[Turn]]:
        """Return both conversations. Whatever they have in common at the start is the prompt."""
        prompt = self._prompt()
        chosen, rejected = self._turns("chosen", ASSISTANT), self._turns("rejected", ASSISTANT)
        if not all(turn.is_empty for turn in prompt):
            chosen, rejected = _after(prompt, chosen), _after(prompt, rejected)
        elif len(chosen) == len(rejected) == 1:
            return self._split_texts(chosen[0], rejected[0])
        elif _is_only_an_answer(rejected):
            rejected = [*chosen[:-1], *rejected]
        elif _is_only_an_answer(chosen):
            chosen = [*rejected[:-1], *chosen]
        pairs = enumerate(zip(as_context(chosen), as_context(rejected), strict=False))
        same = next((n for n, (one, other) in pairs if one != other), None)
        if same is None:
            raise UnusableError("the same answer twice")
        return [as_context(turns[:same]) + turns[same:] for turns in (chosen, rejected)]

    def _split_texts(self, chosen: Turn, rejected: Turn) -> list[list[Turn]]:
        """Take the prompt out of two whole texts."""
        if chosen == rejected:
            raise UnusableError("the same answer twice")
        prompt, is_marked = shared_prompt(chosen.content, rejected.content)
        self.notes.newly_read("pairs without a prompt of their own", since=3)
        if "prompt" in self.shape and not is_marked:
            raise UnusableError("no prompt")
        if prompt and not is_marked:
            guess = "kept, with its prompt guessed from what both texts begin with"
            self.notes.add(guess, "put the prompt in a column of its own")
        return [
            [Turn(USER, prompt), turn._replace(content=turn.content[len(prompt) :])]
            for turn in (chosen, rejected)
        ]

    def _answered(self, turns: Sequence[Turn]) -> list[Turn]:
        """Return the turns that are not empty, up to the last answer."""
        kept = [turn for turn in turns if not turn.is_empty]
        spoken = len(kept)
        while kept and not kept[-1].is_answer:
            kept.pop()
        if not kept:
            raise UnusableError("no answer")
        if len(kept) < spoken:
            self.notes.add("cut after the last answer")
        if all(turn.role != USER for turn in kept):
            self.notes.add("kept, though without a prompt")
        # Spaces where a prompt meets its answer are often meant. Those at the ends seldom are.
        if kept[0].content.startswith(" ") or kept[-1].content.endswith(" "):
            self.notes.add("kept as typed, with a space at the start or the end")
        return kept

    def _conversation(self, turns: Sequence[Turn]) -> Conversation:
        tools, system = tools_in(self.cell("tools")), text_of(self.cell("system"))
        if tools:
            self.notes.newly_read("tools")
        conversation = Conversation(turns, tools).with_system(system)
        if system.strip() and all(turn.content != system for turn in conversation.turns):
            self.notes.add("kept without its system column, having a system turn of its own")
        return conversation

    def _tokens(self) -> Example:
        tokens = self._numbers("tokens")
        if tokens is None:
            raise UnusableError("no tokens")
        labels, attention, mask = (
            self._numbers(part, len(tokens)) for part in ("labels", "attention", "mask")
        )
        counted = np.ones(len(tokens), bool) if mask is None else mask != 0
        if labels is not None:
            counted &= labels != IGNORED_LABEL
        kept = np.ones(len(tokens), bool) if attention is None else attention != 0
        if tokens[kept].min(initial=0) < 0 or (
            labels is not None and (labels != tokens)[counted & kept].any()
        ):
            raise MalformedError(
                f"a token must not be negative, and its label must be itself or {IGNORED_LABEL}. "
                "Do not shift the labels."
            )
        return Example(tokens[kept], counted[kept])

    def _numbers(self, part: str, length: int | None = None) -> np.ndarray | None:
        if is_empty(found := typed(parsed(self.cell(part)))):
            return None
        is_whole = isinstance(found, list) and all(
            isinstance(n, int) and abs(n) < 2**31 for n in found
        )
        if not is_whole or len(found) != (length or len(found)):
            column = self.shape[part]
            raise MalformedError(f'"{column}" must be a list of whole numbers, one for each token.')
        return np.array(found, np.int32)

    def _turns(self, part: str, role: str) -> list[Turn]:
        return turns_in(self.cell(part), role, self.notes)


def _after(prompt: list[Turn], answer: list[Turn]) -> list[Turn]:
    """Join the two. In some files the answer is a whole conversation, which repeats the prompt.

    What it leaves out of the prompt's start, such as a system turn, is kept.
    """
    asked, said = ([(t.role, t.content.strip()) for t in turns] for turns in (prompt, answer))
    questions = [n for n, turn in enumerate(prompt) if turn.role == USER and not turn.is_empty]
    # One that begins by answering goes on from the prompt, even if the user says the same again.
    places = range(1 if answer[0].role == ASSISTANT else len(said))
    for start in range(max(questions, default=-1) + 1):
        if any(said[n : n + len(asked) - start] == asked[start:] for n in places):
            return [*prompt[:start], *answer]
    return [*prompt, *answer]


def _is_only_an_answer(turns: list[Turn]) -> bool:
    return all(turn.role not in (SYSTEM, USER) for turn in turns)
