"""A tokenizer as llama.cpp has them: its tokens, their kinds, and those that start and end."""

import re
from contextlib import suppress

from gguf import GGUFWriter, TokenType

from cloud_agents.checkpoints.export import Export
from cloud_agents.checkpoints.gguf.layout import around_a_prompt
from cloud_agents.checkpoints.gguf.pre_tokenizer import PreTokenizer
from cloud_agents.data.conversation import ASSISTANT, USER, Conversation, Turn
from cloud_agents.data.template import A_CALL, A_TOOL, QUESTION, Template, TemplateRefusedError
from cloud_agents.data.tokenizer import filling_turns
from cloud_agents.engine.end_tokens import ends_of

ASKED = Conversation([Turn(USER, "a")])
SPACE = "\N{LOWER ONE EIGHTH BLOCK}"


class Vocabulary:
    def __init__(self, export: Export, size: int) -> None:
        self._export, self._size = export, size
        self._splitting = PreTokenizer(export.tokenizer)
        self._described, self._split = self._splitting.described, self._splitting.name
        own = ends_of(export.generation_config())
        self._ends = list(dict.fromkeys([*export.encoder.end_tokens(), *own]))

    def start_token(self) -> str:
        """Return it if the tokenizer adds one, and training had it."""
        tokenizer, encoder = self._export.tokenizer, self._export.encoder
        firsts = tokenizer("a")["input_ids"][0], encoder.prompt(ASKED)[0]
        return str(tokenizer.bos_token) if set(firsts) == {tokenizer.bos_token_id} else ""

    def describe(self, writer: GGUFWriter) -> None:
        tokenizer, encoder = self._export.tokenizer, self._export.encoder
        prompt = encoder.request(ASKED) if encoder.has_template else ""
        merges = self._described["model"]["merges"]
        tokens, kinds = zip(*self._tokens(), strict=True)
        start, is_gemma_4 = self.start_token(), writer.arch == "gemma4" and not self._split
        has_prefix = self._splitting.has_space_prefix(prompt)
        # Ollama writes Gemma 4's start token into the prompt, and must not add a second.
        # For that family's own kind of tokenizer, llama.cpp adds one whatever the file says.
        is_started = bool(is_gemma_4 and start and prompt.startswith(start) and not has_prefix)
        writer.add_tokenizer_model("gpt2" if self._split else "gemma4" if is_started else "llama")
        writer.add_add_bos_token(bool(start) and not is_started)
        writer.add_tokenizer_pre(self._split or "default")
        writer.add_token_list(tokens)
        writer.add_token_types(kinds)
        if self._split or is_gemma_4:
            writer.add_token_merges([" ".join(pair) for pair in merges])
        if not self._split:  # llama.cpp first makes the token with the highest score.
            ranks = {"".join(pair): rank for rank, pair in reversed(list(enumerate(merges)))}
            writer.add_token_scores([-float(ranks.get(token, 1e9)) for token in tokens])
            writer.add_add_space_prefix(has_prefix)
        places = writer.add_eos_token_id, writer.add_eot_token_id, writer.add_eom_token_id
        others = {
            writer.add_bos_token_id: tokenizer.bos_token_id,
            writer.add_unk_token_id: tokenizer.unk_token_id,
        }
        for add, id in (*zip(places, self._ends, strict=False), *others.items()):
            if id is not None:
                add(id)
        writer.add_array("tokenizer.ggml.eos_token_ids", self._ends)  # Ollama's own key.
        writer.add_add_eos_token(False)
        if encoder.has_template:
            template, around = tokenizer.get_chat_template(), around_a_prompt(encoder)
            writer.add_chat_template(filling_turns(template, *around) if any(around) else template)

    def _tokens(self) -> list[tuple[str, TokenType]]:
        """Return a token for each row of the embeddings, of which there may be spare ones."""
        found = {
            id: (text, self._kind(text)) for text, id in self._described["model"]["vocab"].items()
        }
        in_calls = self._in_calls_and_thoughts()
        for added in self._described["added_tokens"]:
            id, text = added["id"], added["content"]
            # Neither program shows a control token, so they could not find a call that has one.
            is_shown = id in in_calls or self._export.encoder.decode([id])
            is_control = added["special"] and (id in self._ends or not is_shown)
            spelt = text if added["special"] or self._split else text.replace(SPACE, " ")
            found[id] = spelt, TokenType.CONTROL if is_control else TokenType.USER_DEFINED
        return [found.get(id, (f"[PAD{id}]", TokenType.UNUSED)) for id in range(self._size)]

    def _in_calls_and_thoughts(self) -> set[int]:
        """Return the tokens that the template writes for those, and not for a plain answer."""

        def tokens(answer: Turn) -> set[int]:
            text = Template(tokenizer).accepted(Conversation([QUESTION, answer], [A_TOOL]))[1]
            return set(tokenizer(text)["input_ids"])

        tokenizer = self._export.tokenizer
        with suppress(TemplateRefusedError):
            if self._export.encoder.has_template:
                return tokens(Turn(ASSISTANT, "", "a", (A_CALL,))) - tokens(Turn(ASSISTANT, "a"))
        return set()

    def _kind(self, text: str) -> TokenType:
        is_byte = not self._split and re.fullmatch("<0x[0-9A-F]{2}>", text)
        return TokenType.BYTE if is_byte else TokenType.NORMAL
