"""Turns text into tokens, and marks those that count in the loss."""

import copy
import hashlib
import json
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import compress
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from transformers import PreTrainedTokenizerBase

from cloud_agents.config import Settings
from cloud_agents.data.calls import CallReader
from cloud_agents.data.chat import CALLS, RESULTS, TOOLS, Chat, RenderedChat
from cloud_agents.data.conversation import (
    ASSISTANT,
    TOOL,
    USER,
    Conversation,
    Schemas,
    Turn,
    alternating,
)
from cloud_agents.data.example import Example
from cloud_agents.data.notes import Notes, Place, RowNotes
from cloud_agents.data.rows import Content, UnusableError
from cloud_agents.data.template import QUESTION, TemplateRefusedError
from cloud_agents.errors import ConfigError
from cloud_agents.system.text import normalise

_CONTEXT_CHARACTERS = 64
# A long text is tokenised only this far beyond what is kept, which the cut can no longer change.
SPARE_TOKENS, _LONG_TEXT = 4096, 2**16
_CALLS_UNSHOWN = "tool calls that the chat template cannot show"
_OTHER_TEMPLATE = "set chat_template: chatml, or name a file with a template that shows it"

Marked = tuple[list[int], NDArray[np.bool_]]


class Encoder:
    """Training, evaluation and generation all get their tokens here.

    Every prompt offers the run's `tools`, if it has any.
    """

    def __init__(
        self, tokenizer: PreTrainedTokenizerBase, config: Settings, tools: Schemas = ()
    ) -> None:
        if not tokenizer.is_fast:
            raise ConfigError(
                f"The tokenizer of {tokenizer.name_or_path} has no tokenizer.json, so the answers "
                "cannot be told from the prompts. Name another with  tokenizer: HUB_ID"
            )
        if config.chat_template and not tokenizer.chat_template:
            raise ConfigError(
                "chat_template is true, but the tokenizer has no chat template. "
                "Set  chat_template: chatml  or use the instruction-tuned model's tokenizer."
            )
        self._tokenizer, self.config = tokenizer, config
        self.system = config.system_prompt and normalise(config.system_prompt)
        uses_template = tokenizer.chat_template and config.chat_template is not False
        self._chat = Chat(tokenizer) if uses_template else None
        self.tools = tools
        if tools and not (self._chat and self._chat.shows_calls):
            raise ConfigError(
                "the model's chat template cannot show tools and their calls. "
                "Set  chat_template: chatml"
            )
        probe = tokenizer("a", return_special_tokens_mask=True)
        mask = [*probe["special_tokens_mask"], 0]
        self._start: list[int] = probe["input_ids"][: mask.index(0)]

    def with_system(self, prompt: str | None) -> Self:
        """Return an encoder with another system prompt, as a source may have."""
        other = copy.copy(self)
        other.system = prompt and normalise(prompt)
        return other

    @cached_property
    def fingerprint(self) -> str:
        """Return a hash of everything in the tokenizer that decides tokens or masks."""
        tokenizer = self._tokenizer
        parts = [
            tokenizer.backend_tokenizer.to_str(),
            tokenizer.chat_template if self._chat else None,
            tokenizer.special_tokens_map,
            tokenizer.split_special_tokens,
            self.system,
            *self.tools,
        ]
        return hashlib.sha256(json.dumps(parts, sort_keys=True, default=str).encode()).hexdigest()

    def end_tokens(self) -> list[int]:
        """Return the tokens at which an answer is over."""
        turn_ends = [
            self._ids(token)[-1] for token in (self._chat.end_tokens() if self._chat else ())
        ]
        ends = [*turn_ends, self._tokenizer.eos_token_id]
        return list(dict.fromkeys(end for end in ends if end is not None))

    def decode(self, tokens: Sequence[int], ends: Sequence[int] = ()) -> str:
        """Return an answer's text without its end. Of special tokens, it keeps all that are text.

        Those are the tags that a model is taught, such as <answer>, and not the marks of turns.
        """
        body = tokens[:-1] if tokens and tokens[-1] in ends else tokens
        return str(self._tokenizer.decode([token for token in body if token not in self._marks]))

    @cached_property
    def _marks(self) -> set[int]:
        named = self._tokenizer.special_tokens_map.values()
        marks = {*map(str, named), *(self._chat.control_tokens if self._chat else ())}
        added = self._tokenizer.added_tokens_decoder
        return {id for id, token in added.items() if token.special and token.content in marks}

    @property
    def has_template(self) -> bool:
        return self._chat is not None

    def request(self, conversation: Conversation) -> str:
        """Return the template's text before the conversation's next answer."""
        assert self._chat
        if self._chat.is_rendered(conversation):
            return self._chat.completed(conversation.turns[0].content)
        return self._chat.prompt(conversation.with_system(self.system))

    def prompt(self, conversation: Conversation) -> list[int]:
        """Return the tokens after which the model gives the conversation's next answer."""
        if self._chat is None:
            return self._joined(conversation.with_system(self.system).turns)[0]
        before = self.request(conversation._replace(tools=self.tools or conversation.tools))
        # What follows can change the last tokens: the space of "[/INST] " joins the next word.
        encoding = self._encode(before + "a", return_offsets_mapping=True)
        count = sum(end <= len(before) for _, end in encoding["offset_mapping"])
        return list(encoding["input_ids"][:count])

    def call_reader(self) -> CallReader:
        assert self._chat
        return CallReader(self._tokenizer, self._chat.a_call(), self.tools)

    def spelt(self, tokens: Sequence[int]) -> str:
        """Return the text with all its special tokens."""
        return str(self._tokenizer.decode(list(tokens)))

    def results(self, results: Sequence[Turn]) -> list[int]:
        """Return the tokens from the end of a turn of calls to the next answer.

        A result that spells a special token gets a space in it, and so stays text.
        """
        assert self._chat

        def as_text(text: str) -> str:
            for token in self._not_in_results:
                text = text.replace(token, f"{token[0]} {token[1:]}")
            return text

        plain = [Turn(TOOL, as_text(r.content), tool=r.tool and as_text(r.tool)) for r in results]
        return self._continuation(*self._chat.after_calls(plain))

    @cached_property
    def _not_in_results(self) -> list[str]:
        added = self._tokenizer.added_tokens_decoder.values()
        return [t.content for t in added if t.special or t.content.strip("<>/|").startswith("tool")]

    def answer(self, text: str) -> list[int]:
        """Return the tokens that a model is taught to give after a prompt, to answer this."""
        conversation = Conversation([QUESTION, Turn(ASSISTANT, text)])
        tokens, counted = self._marked(conversation, RowNotes(Notes(), Place(1)))
        return list(compress(tokens, counted))

    def stream(self, pieces: Iterable[str]) -> Iterator[NDArray[np.int32]]:
        """Return the tokens that the pieces would have as one text."""
        context = ""
        for piece in pieces:
            ids = self._continuation(context, piece)
            yield np.array(ids if context else self._started(ids), dtype=np.int32)
            context = piece[-_CONTEXT_CHARACTERS:]

    def row(self, content: Content, notes: RowNotes) -> tuple[Example, int]:
        """Return an example of at most `max_length` tokens, of which perhaps none counts.

        The number is the tokens that would keep all that counts. A huge row needs more.
        """
        if isinstance(content, Example):
            ids, counted = content.tokens.tolist(), content.counted
        elif isinstance(content, str):
            ids = self._ended(self._started(self._ids(self._enough(self._trimmed(content, notes)))))
            counted = np.ones(len(ids), dtype=np.bool_)
        else:
            ids, counted = self._marked(content, notes)
        counted[:1], length = False, self.config.max_length
        example = Example(np.array(ids[:length], dtype=np.int32), counted[:length])
        return example, len(ids) if counted[length:].any() else min(len(ids), length)

    def _marked(self, conversation: Conversation, notes: RowNotes) -> Marked:
        if self._chat and self._chat.is_rendered(conversation):
            return self._as_rendered(self._chat, conversation, notes)
        if self._chat:
            return self._templated(self._chat, conversation.with_system(self.system), notes)
        return self._untemplated(conversation.with_system(self.system), notes)

    def _untemplated(self, conversation: Conversation, notes: RowNotes) -> Marked:
        if conversation.uses_tools:
            raise UnusableError("tool calls, which need a chat template", _OTHER_TEMPLATE)
        has_reasoning = any(turn.reasoning for turn in conversation.turns)
        for kind, found in {TOOLS: conversation.tools, "reasoning": has_reasoning}.items():
            if found:
                notes.add(f"kept without {kind}, for lack of a chat template", _OTHER_TEMPLATE)
        return self._joined(
            [t._replace(content=self._trimmed(t.content, notes)) for t in conversation.turns]
        )

    def _joined(self, turns: Sequence[Turn]) -> Marked:
        ids: list[int] = []
        counted, context = [], ""
        for index, turn in enumerate(alternating(turns)):
            part = self._continuation(context, self._enough(turn.content))
            if turn.role == ASSISTANT:
                part = self._ended(part)
            elif index == 0:
                part = self._started(part)
            ids += part
            counted += [turn.is_answer] * len(part)
            context = "" if turn.role == ASSISTANT else turn.content[-_CONTEXT_CHARACTERS:]
        return ids, np.array(counted, dtype=np.bool_)

    def _as_rendered(self, chat: Chat, conversation: Conversation, notes: RowNotes) -> Marked:
        """Join a prompt that has the template's form already to its answer."""
        self.report_if_rendered(conversation, notes)
        prompt, answer = self.request(conversation), conversation.turns[-1].content
        text = self._enough(prompt + chat.closed(answer))
        encoding = self._encode(text, return_offsets_mapping=True)
        ends = np.array([end for _, end in encoding["offset_mapping"]], dtype=np.int64)
        return encoding["input_ids"], ends > len(prompt)

    def report_if_rendered(self, conversation: Conversation, notes: RowNotes) -> None:
        if self._chat and self._chat.is_rendered(conversation):
            notes.newly_read("prompts that have the template's tokens already", since=3)
            if self.system:
                notes.add("kept without system_prompt, having the template's tokens already")

    def _templated(self, chat: Chat, conversation: Conversation, notes: RowNotes) -> Marked:
        try:
            rendered = chat.render(conversation)
        except TemplateRefusedError:
            if conversation.uses_tools and not chat.shows_calls:
                raise UnusableError(_CALLS_UNSHOWN, _OTHER_TEMPLATE) from None
            raise
        _report(chat, rendered, notes)
        text = self._enough(rendered.text)
        encoding = self._encode(text, return_offsets_mapping=True)
        starts, ends = np.array(encoding["offset_mapping"], dtype=np.int64).reshape(-1, 2).T
        counted, span = np.zeros(len(starts), dtype=np.bool_), None
        for span in chat.answers(rendered):
            if span.start != span.content:
                notes.newly_read(
                    "answers that the template gives a prefix, such as an empty thought"
                )
            counted |= (ends > span.start) & (starts < span.end)
            counted[-1:] |= span.end > len(text)
            # Each answer costs a rendering, and the rest will be cut off.
            if counted[self.config.max_length :].any():
                return encoding["input_ids"], counted
        if span and self.config.rows_together > 1:  # As in TRL, a pair counts to its very end.
            counted |= ends > span.end
        if (
            span
            and chat.request
            and not span.is_asked
            and rendered.conversation.turns[-2].role == USER
        ):
            asking = f"the template asks for an answer with {chat.request!r}"
            notes.add(f"kept, though {asking}, and does not put that before this one")
        return encoding["input_ids"], counted

    def _trimmed(self, text: str, notes: RowNotes) -> str:
        """Take away the space after an end token that the text brings, which would get another."""
        end, start = str(self._tokenizer.eos_token), self._start and self._tokenizer.bos_token
        is_ended = text.rstrip().endswith(end) and not text.endswith(end)
        if is_ended or (start and text.startswith(str(start))):
            notes.newly_read("texts with start or end tokens of their own")
        return text.rstrip() if is_ended else text

    def _started(self, ids: list[int]) -> list[int]:
        return ids if ids[: len(self._start)] == self._start else self._start + ids

    def _enough(self, text: str) -> str:
        """Return the text, or a start of it that has far more than `max_length` tokens."""
        size = _LONG_TEXT
        while 2 * size < len(text):
            if len(self._ids(text[:size])) > self.config.max_length + SPARE_TOKENS:
                return text[:size]
            size *= 4
        return text

    def _continuation(self, context: str, text: str) -> list[int]:
        """Return the tokens of `text` after `context`.

        Alone, SentencePiece would put a space first.
        """
        for lead in (context, "\n") if context else ():
            before, both = self._ids(lead), self._ids(lead + text)
            if both[: len(before)] == before:
                return both[len(before) :]
        return self._ids(text)

    def _ended(self, ids: list[int]) -> list[int]:
        end = self._tokenizer.eos_token_id
        if not isinstance(end, int):
            raise ConfigError(
                "The tokenizer has no end token, so the model could not learn where to stop. "
                "Set eos_token in its tokenizer_config.json."
            )
        return ids if ids[-1:] == [end] else [*ids, end]

    def _ids(self, text: str) -> list[int]:
        ids: list[int] = self._encode(text)["input_ids"]
        return ids

    def _encode(self, text: str, **options: Any) -> Any:
        return self._tokenizer(
            text, add_special_tokens=False, return_attention_mask=False, verbose=False, **options
        )


def _report(chat: Chat, rendered: RenderedChat, notes: RowNotes) -> None:
    """Tell of all that the model will not see as the row has it."""
    left_out = chat.left_out(rendered)
    if {CALLS, RESULTS} & set(left_out):
        raise UnusableError(_CALLS_UNSHOWN, _OTHER_TEMPLATE)
    for kind in left_out:
        notes.add(f"kept without {kind}, which the chat template leaves out", _OTHER_TEMPLATE)
    for turn in rendered.conversation.turns:
        for token in sorted(chat.control_tokens):
            if token in turn.content or token in turn.reasoning:
                notes.add(
                    f"kept, though its text spells {token}, which is the template's own token"
                )
