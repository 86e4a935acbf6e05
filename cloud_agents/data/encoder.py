"""Turns text into tokens, and marks those that count in the loss."""

import hashlib
import json
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from transformers import PreTrainedTokenizerBase

from cloud_agents.data.chat import ChatTemplate
from cloud_agents.data.example import Example
from cloud_agents.data.turns import ASSISTANT, Turn, alternating
from cloud_agents.errors import ConfigError
from cloud_agents.text import normalise

_CONTEXT_CHARACTERS = 64
# A long text is tokenised only this far beyond what is kept, which the cut can no longer change.
_SPARE_TOKENS, _LONG_TEXT = 4096, 2**16


class Encoded(NamedTuple):
    """This is an example of at most `max_length` tokens, of which perhaps none counts."""

    example: Example
    was_cut: bool


def encode_prompt(
    prompt: str, tokenizer: PreTrainedTokenizerBase, *, chat_template: bool | None
) -> list[int]:
    """Return the tokens that training puts before the answer to `prompt`."""
    return Encoder(tokenizer, chat_template).prompt(normalise(prompt))


class Encoder:
    def __init__(self, tokenizer: PreTrainedTokenizerBase, chat_template: bool | None) -> None:
        if not tokenizer.is_fast:
            raise ConfigError(
                f"The tokenizer of {tokenizer.name_or_path} has no tokenizer.json, so the answers "
                "cannot be told from the prompts. Name another with  tokenizer: HUB_ID"
            )
        if chat_template and not tokenizer.chat_template:
            raise ConfigError(
                "chat_template is true, but the tokenizer has no chat template. "
                "Remove the setting, or use the instruction-tuned model's tokenizer."
            )
        self._tokenizer = tokenizer
        uses_template = tokenizer.chat_template and chat_template is not False
        self._template = ChatTemplate(tokenizer) if uses_template else None
        probe = tokenizer("a", return_special_tokens_mask=True)
        mask = [*probe["special_tokens_mask"], 0]
        self._start: list[int] = probe["input_ids"][: mask.index(0)]

    def fingerprint(self) -> str:
        """Return a hash of everything in the tokenizer that decides tokens or masks."""
        tokenizer = self._tokenizer
        parts = [
            tokenizer.backend_tokenizer.to_str(),
            tokenizer.chat_template if self._template else None,
            tokenizer.special_tokens_map,
            tokenizer.split_special_tokens,
        ]
        return hashlib.sha256(json.dumps(parts, sort_keys=True, default=str).encode()).hexdigest()

    def prompt(self, text: str) -> list[int]:
        if self._template is None:
            return self._start + self._ids(text)
        # What follows can change the last tokens: the space of "[/INST] " joins the next word.
        before = self._template.prompt(text)
        encoding = self._encode(before + "a", return_offsets_mapping=True)
        count = sum(end <= len(before) for _, end in encoding["offset_mapping"])
        return list(encoding["input_ids"][:count])

    def stream(self, pieces: Iterable[str]) -> Iterator[NDArray[np.int32]]:
        """Return the tokens that the pieces would have as one text."""
        start, context = self._start, ""
        for piece in pieces:
            yield np.array(start + self._continuation(context, piece), dtype=np.int32)
            start, context = [], piece[-_CONTEXT_CHARACTERS:]

    def row(self, content: str | Sequence[Turn], max_length: int) -> Encoded:
        if isinstance(content, str):
            ids = self._ended(self._start + self._ids(self._enough(content, max_length)))
            counted = np.ones(len(ids), dtype=np.bool_)
        elif self._template is None:
            ids, counted = self._joined(content, max_length)
        else:
            ids, counted = self._templated(self._template, content, max_length)
        counted[:1] = False
        example = Example(np.array(ids[:max_length], dtype=np.int32), counted[:max_length])
        return Encoded(example, was_cut=bool(counted[max_length:].any()))

    def _joined(
        self, turns: Sequence[Turn], max_length: int
    ) -> tuple[list[int], NDArray[np.bool_]]:
        ids, counted, context = list(self._start), [False] * len(self._start), ""
        for role, content in alternating(turns):
            part = self._continuation(context, self._enough(content, max_length))
            if role == ASSISTANT:
                part = self._ended(part)
            ids += part
            counted += [role == ASSISTANT] * len(part)
            context = "" if role == ASSISTANT else content[-_CONTEXT_CHARACTERS:]
        return ids, np.array(counted, dtype=np.bool_)

    def _templated(
        self, template: ChatTemplate, turns: Sequence[Turn], max_length: int
    ) -> tuple[list[int], NDArray[np.bool_]]:
        rendered = template.render(turns)
        text = self._enough(rendered.text, max_length)
        encoding = self._encode(text, return_offsets_mapping=True)
        starts, ends = np.array(encoding["offset_mapping"], dtype=np.int64).reshape(-1, 2).T
        counted = np.zeros(len(starts), dtype=np.bool_)
        for start, end in template.answers(rendered):
            counted |= (ends > start) & (starts < end)
            counted[-1:] |= end > len(text)
            # Each answer costs a rendering, and the rest will be cut off.
            if counted[max_length:].any():
                break
        return encoding["input_ids"], counted

    def _enough(self, text: str, max_length: int) -> str:
        """Return the text, or a start of it that has far more than `max_length` tokens."""
        size = _LONG_TEXT
        while 2 * size < len(text):
            if len(self._ids(text[:size])) > max_length + _SPARE_TOKENS:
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
