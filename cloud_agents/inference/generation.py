"""Asking a checkpoint, exactly as it was asked in training."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

from cloud_agents.config import Columns, Settings
from cloud_agents.data import Encoder, Question, prepare
from cloud_agents.data.cells import MalformedError
from cloud_agents.data.conversation import USER, Conversation, Turn
from cloud_agents.data.messages import conversation_in
from cloud_agents.data.notes import Notes, Place, RowNotes
from cloud_agents.data.template import TemplateRefusedError
from cloud_agents.engine.batch import in_parts
from cloud_agents.engine.generation import Answerer
from cloud_agents.errors import DataError
from cloud_agents.inference.evaluation import open_model
from cloud_agents.objectives.evaluation import ANSWERS_FOR_A_ROW
from cloud_agents.system.text import NotTextError, decode, normalise

Prompt = str | list[dict[str, Any]]

LONGEST_PROMPT = 2**20


class Asker:
    def __init__(self, given: Settings, which: str, device: torch.device) -> None:
        opened = open_model(given, which)
        self._config, self._source, self._tokenizer = config, source, tokenizer = opened.model
        self.encoder, self.max_new_tokens = Encoder(tokenizer, config), config.max_new_tokens
        self.answerer = Answerer(source, tokenizer, self.encoder.end_tokens(), device)
        checkpoint = opened.checkpoint
        self.answerer.load(checkpoint.weights if checkpoint else source.initial_weights().named)

    def question(self, prompt: Prompt, place: str) -> Question:
        """Return the question for a text or a list of messages."""
        try:
            if isinstance(prompt, str):
                turns = [Turn(USER, normalise(prompt))]
            else:
                turns = conversation_in(prompt, RowNotes(Notes(), Place(1)))
            for turn in turns:
                turn.content.encode()
            tokens = self.encoder.prompt(Conversation(turns))
        except UnicodeEncodeError:
            raise DataError(f"{place} is not UTF-8. Check the terminal's encoding.") from None
        except (MalformedError, TemplateRefusedError) as error:
            raise DataError(f"{place}: {error}") from None
        if not tokens:
            raise DataError(f"{place} is empty")
        return Question(place, tokens, prompt, None, {})

    def questions_in(self, file: Path) -> tuple[list[Question], Sequence[str]]:
        """Return a file's questions and the notes on its rows. A text file has one on each line."""
        if file.suffix.lower() in (".txt", ".text"):
            try:
                lines = enumerate(decode(file.read_bytes()).split("\n"), 1)
            except (OSError, NotTextError) as error:
                raise DataError(f"{file}: {getattr(error, 'strerror', error)}") from None
            asked = [self.question(text, f"{file}, line {n}") for n, text in lines if text.strip()]
            return asked, ()
        own = self._config.columns
        named = Columns(prompt=own.prompt, messages=own.messages, context=own.context)
        try:
            return self._rows_in(file, named)
        except DataError:  # Prompts need not come under the training data's headings.
            if named == Columns():
                raise
            return self._rows_in(file, Columns())

    def answers(self, questions: Sequence[Question], max_new_tokens: int) -> Iterator[str]:
        """Yield the greedy answers in order, batch by batch."""
        for part in in_parts(questions, ANSWERS_FOR_A_ROW * self._config.batch_size):
            yield from self.answerer.answers([each.tokens for each in part], max_new_tokens)

    def _rows_in(self, file: Path, columns: Columns) -> tuple[list[Question], Sequence[str]]:
        whole = {"data": str(file), "eval_data": None, "eval_fraction": 0, "columns": columns}
        asked = {"objective": "grpo", "max_length": self.answerer.context or LONGEST_PROMPT}
        config = self._config.model_copy(update=whole | asked)
        corpus = prepare(config, self._tokenizer, vocab_size=self._source.vocab_size)
        questions = map(corpus.train.question, range(len(corpus.train)))
        return list(filter(None, questions)), corpus.notes
