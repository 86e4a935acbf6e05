"""How a tokenizer splits its text before it merges, and llama.cpp's name for that way."""

import json
import re
from contextlib import suppress
from typing import Any

from cloud_agents.data.conversation import ASSISTANT, USER, Conversation, Turn
from cloud_agents.data.template import Template, TemplateRefusedError

Json = dict[str, Any]

_SHORT = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_WORDS = _SHORT, _LEAD + r"\p{L}+"
_CASED = f"{_LEAD}{_UPPER}*{_LOWER}+", f"{_LEAD}{_UPPER}+{_LOWER}*"
_SIGNS, _SIGNS_AND_SLASHES = r" ?[^\s\p{L}\p{N}]+[\r\n]*", r" ?[^\s\p{L}\p{N}]+[\r\n/]*"
_DIGIT, _DIGITS = r"\p{N}", r"\p{N}{1,3}"


def _by_pattern(*choices: str) -> tuple[str, str]:
    return "|".join([*choices, r"\s*[\r\n]+", r"\s+(?!\S)", r"\s+"]), "bytes"


# Each of llama.cpp's names, by the steps that split a text before its bytes are merged.
SPLITS: dict[tuple[str, ...], str] = {
    ("words",): "gpt-2",
    ("digits", "words"): "smollm",  # Granite 3 too.
    _by_pattern(*_WORDS, _DIGITS, _SIGNS): "dbrx",  # Phi-4 and Granite 4.
    _by_pattern(*_WORDS, _DIGIT, _SIGNS): "qwen2",
    _by_pattern(
        _SHORT, _LEAD + r"[\p{L}\p{M}]+", _DIGIT, r" ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*"
    ): "qwen35",
    _by_pattern(*_CASED, _DIGIT, _SIGNS_AND_SLASHES): "tekken",
    _by_pattern(*(f"{word}{_SHORT}?" for word in _CASED), _DIGITS, _SIGNS_AND_SLASHES): "gpt-4o",
}
# These split alike, but take a word that is in the vocabulary as it is, without merging.
_IGNORING_MERGES = {"dbrx": "llama-bpe"}


class PreTokenizer:
    """`name` is llama.cpp's for a tokenizer of bytes, and None for SentencePiece's kind."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self.described = described = json.loads(tokenizer.backend_tokenizer.to_str())
        self._steps = [*_steps(described["normalizer"]), *_steps(described["pre_tokenizer"])]
        self._step_names = tuple(filter(None, map(_name, self._steps)))
        self.name = SPLITS.get(self._step_names)
        if self.name and described["model"].get("ignore_merges"):
            self.name = _IGNORING_MERGES.get(self.name, self.name)

    def unknown(self) -> str | None:
        """Name what llama.cpp would not follow, if there is such a thing."""
        model = self.described["model"]
        is_sentencepiece = model.get("byte_fallback") and set(self._step_names) == {"spaces"}
        if model["type"] != "BPE" or not (self.name or is_sentencepiece):
            steps = ", ".join(step["type"] for step in self._steps) or "nothing"
            return f"this tokenizer: a {model['type']} that splits its text by {steps}"
        if token := self._stripping_token():
            return f"this tokenizer: its {token} drops the space that the chat template puts by it"
        return None

    def has_space_prefix(self, prompt: str) -> bool:
        """Say whether to put a space first. llama.cpp then puts one after each added token too."""
        schemes = {
            "always" if step["type"] == "Prepend" else step.get("prepend_scheme")
            for step in self._steps
        }
        added = tuple(each["content"] for each in self.described["added_tokens"])
        return "always" in schemes or ("first" in schemes and not prompt.startswith(added))

    def _stripping_token(self) -> str | None:
        """A GGUF file cannot say that a token swallows the white space beside it."""
        text = ""
        with suppress(TemplateRefusedError):
            if self._tokenizer.chat_template:
                turns = [Turn(role, "a") for role in (USER, ASSISTANT, USER)]
                text = Template(self._tokenizer).apply(Conversation(turns), ask=True)
        for added in self.described["added_tokens"]:
            token = re.escape(added["content"])
            sides = {"lstrip": rf"\s{token}", "rstrip": rf"{token}\s"}
            if any(added[side] and re.search(form, text) for side, form in sides.items()):
                return str(added["content"])
        return None


def _steps(part: Json | None) -> list[Json]:
    if part and part["type"] == "Sequence":
        parts = part.get("normalizers") or part.get("pretokenizers", [])
        return [step for each in parts for step in _steps(each)]
    return [part] if part else []


def _name(step: Json) -> str | None:
    """Name a step as `SPLITS` does. Typed text is in NFC already, so that step needs no name."""
    match step:
        case {"type": "NFC"}:
            return None
        case {"type": "ByteLevel", "add_prefix_space": False}:
            return "words" if step["use_regex"] else "bytes"
        case {"type": "Digits", "individual_digits": True}:
            return "digits"
        # The known patterns match all of a text, so keeping only their matches is the same.
        case {"type": "Split", "pattern": {"Regex": str(regex)}, "behavior": how, "invert": invert}:
            if (how, invert) in {("Isolated", False), ("Removed", True)}:
                return regex.replace("\r", r"\r").replace("\n", r"\n")
        case {"pattern": {"String": " "}} | {"type": "Metaspace" | "Prepend"}:
            return "spaces"
    return str(step["type"])
