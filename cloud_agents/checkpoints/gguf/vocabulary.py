"""A tokenizer as llama.cpp has them: its tokens, and the name of the way it splits text."""

import json
import re
from typing import Any

from gguf import GGUFWriter, TokenType

from cloud_agents.checkpoints.export import Export
from cloud_agents.checkpoints.gguf.families import unknown
from cloud_agents.data.conversation import USER, Conversation, Turn
from cloud_agents.engine.generation import ends_of

Json = dict[str, Any]

ASKED = Conversation([Turn(USER, "a")])
SPACE = "\N{LOWER ONE EIGHTH BLOCK}"
_WORDS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|"
_REST = r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_CASED = rf"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*|\p{{N}}"
# Each of llama.cpp's names, by the steps that split a text before its bytes are merged.
SPLITS = {
    ("words",): "gpt-2",
    ("digits", "words"): "smollm",
    (_WORDS + r"\p{N}{1,3}" + _REST, "bytes"): "llama-bpe",
    (_WORDS + r"\p{N}" + _REST, "bytes"): "qwen2",
    (_CASED + _REST.replace(r"[\r\n]*", r"[\r\n/]*"), "bytes"): "tekken",
}


class Vocabulary:
    """It refuses a tokenizer that llama.cpp would not follow."""

    def __init__(self, export: Export, size: int) -> None:
        self._export, self._size = export, size
        self._described = described = json.loads(export.tokenizer.backend_tokenizer.to_str())
        model = described["model"]
        self._steps = [*_steps(described["normalizer"]), *_steps(described["pre_tokenizer"])]
        names = tuple(filter(None, map(_name, self._steps)))
        self._split = SPLITS.get(names)
        is_sentencepiece = model.get("byte_fallback") and set(names) == {"spaces"}
        if model["type"] != "BPE" or not (self._split or is_sentencepiece):
            steps = ", ".join(step["type"] for step in self._steps) or "nothing"
            raise unknown(f"this tokenizer: a {model['type']} that splits its text by {steps}")

    def start_token(self) -> str:
        """Return it if the tokenizer adds one, and training had it."""
        tokenizer, encoder = self._export.tokenizer, self._export.encoder
        firsts = tokenizer("a")["input_ids"][0], encoder.prompt(ASKED)[0]
        return str(tokenizer.bos_token) if set(firsts) == {tokenizer.bos_token_id} else ""

    def describe(self, writer: GGUFWriter) -> None:
        tokenizer, encoder = self._export.tokenizer, self._export.encoder
        ends = dict.fromkeys([*encoder.end_tokens(), *ends_of(self._export.generation_config())])
        prompt = encoder.request(ASKED) if encoder.has_template else ""
        merges = self._described["model"]["merges"]
        tokens, kinds = zip(*self._tokens(), strict=True)
        writer.add_tokenizer_model("gpt2" if self._split else "llama")
        writer.add_tokenizer_pre(self._split or "default")
        writer.add_token_list(tokens)
        writer.add_token_types(kinds)
        if self._split:
            writer.add_token_merges([" ".join(pair) for pair in merges])
        else:  # llama.cpp first makes the token with the highest score.
            ranks = {"".join(pair): rank for rank, pair in reversed(list(enumerate(merges)))}
            writer.add_token_scores([-float(ranks.get(token, 1e9)) for token in tokens])
            writer.add_add_space_prefix(self._has_space_prefix(prompt))
        places = writer.add_eos_token_id, writer.add_eot_token_id, writer.add_eom_token_id
        others = {
            writer.add_bos_token_id: tokenizer.bos_token_id,
            writer.add_unk_token_id: tokenizer.unk_token_id,
        }
        for add, id in (*zip(places, ends, strict=False), *others.items()):
            if id is not None:
                add(id)
        writer.add_add_bos_token(bool(self.start_token()))
        writer.add_add_eos_token(False)
        if encoder.has_template:
            writer.add_chat_template(tokenizer.get_chat_template())

    def _has_space_prefix(self, prompt: str) -> bool:
        """Say whether to put a space first. llama.cpp then puts one after each added token too."""
        schemes = {
            "always" if step["type"] == "Prepend" else step.get("prepend_scheme")
            for step in self._steps
        }
        added = tuple(each["content"] for each in self._described["added_tokens"])
        return "always" in schemes or ("first" in schemes and not prompt.startswith(added))

    def _tokens(self) -> list[tuple[str, TokenType]]:
        """Return a token for each row of the embeddings, of which there may be spare ones."""
        found = {
            id: (text, self._kind(text)) for text, id in self._described["model"]["vocab"].items()
        }
        for added in self._described["added_tokens"]:
            kind = TokenType.CONTROL if added["special"] else TokenType.USER_DEFINED
            is_spelt = added["special"] or self._split
            text = added["content"] if is_spelt else added["content"].replace(SPACE, " ")
            found[added["id"]] = text, kind
        return [found.get(id, (f"[PAD{id}]", TokenType.UNUSED)) for id in range(self._size)]

    def _kind(self, text: str) -> TokenType:
        is_byte = not self._split and re.fullmatch("<0x[0-9A-F]{2}>", text)
        return TokenType.BYTE if is_byte else TokenType.NORMAL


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
        case {
            "type": "Split",
            "behavior": "Isolated",
            "invert": False,
            "pattern": {"Regex": str(regex)},
        }:
            return regex
        case {"pattern": {"String": " "}} | {"type": "Metaspace" | "Prepend"}:
            return "spaces"
    return str(step["type"])
