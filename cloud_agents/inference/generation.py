"""Generating with a checkpoint, whose prompts are encoded exactly as in training."""

import secrets
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, Self

import torch

from cloud_agents.checkpoints.checkpoint import Checkpoint
from cloud_agents.config import Columns, Settings
from cloud_agents.data import Encoder, Question, prepare
from cloud_agents.data.cells import MalformedError
from cloud_agents.data.conversation import USER, Conversation, Turn
from cloud_agents.data.messages import conversation_in
from cloud_agents.data.notes import Notes, Place, RowNotes
from cloud_agents.data.template import TemplateRefusedError
from cloud_agents.engine.architecture import context_of
from cloud_agents.engine.generation import end_tokens
from cloud_agents.errors import DataError
from cloud_agents.inference.evaluation import open_model
from cloud_agents.jobs import Sampling, Workload
from cloud_agents.objectives.evaluation import ANSWERS_FOR_A_ROW
from cloud_agents.objectives.sft import NextToken
from cloud_agents.system import machine
from cloud_agents.system.text import NotTextError, decode, normalise
from cloud_agents.training.loading import RunModel
from cloud_agents.training.room import local_replica
from cloud_agents.training.workload import generation
from cloud_agents.work.request import Request
from cloud_agents.work.rows import Leaf, TokenRow, in_parts

Prompt = str | list[dict[str, Any]]

LONGEST_PROMPT = 2**20


class Generator:
    """A generator holds a run's model as its agents do, so a quantised base stays quantised."""

    def __init__(self, model: RunModel, device: torch.device) -> None:
        self._config, self._source, self._tokenizer = config, source, tokenizer = model
        self.encoder, self.max_new_tokens = Encoder(tokenizer, config), config.max_new_tokens
        source.folder = source.locate()
        one = Workload(passes=[generation(config, source, config.max_length, 1)])
        self._replica = local_replica(
            config, source, one, device, machine.cores(), NextToken(), trains=False
        )
        self._ends = end_tokens(source, self.encoder.end_tokens())
        self.context = context_of(self._replica.network.model.config)

    @classmethod
    def open(cls, given: Settings, which: str, device: torch.device) -> Self:
        model, checkpoint = open_model(given, which)
        generator = cls(model, device)
        generator.load(checkpoint)
        return generator

    def load(self, checkpoint: Checkpoint | None) -> None:
        """Take a checkpoint's weights, or with None those before the first step."""
        weights = checkpoint.weights if checkpoint else self._source.initial_weights().named
        self._replica.weights.fill(weights)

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
        if self.context and len(tokens) >= self.context:
            raise DataError(
                f"{place} has {len(tokens):,} tokens, and the model reads at most "
                f"{self.context:,} with its answer. Shorten it."
            )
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

    def answers(
        self,
        prompts: Sequence[Sequence[int]],
        max_new_tokens: int,
        temperature: float = 0.0,
        on_tokens: Callable[[torch.Tensor], None] | None = None,
    ) -> Iterator[str]:
        """Yield the answers in order."""
        size = ANSWERS_FOR_A_ROW * self._config.BATCH_SIZE
        sampling = Sampling(
            count=1, temperature=temperature, max_new_tokens=max_new_tokens, ends=self._ends
        )
        for rows in in_parts([TokenRow.uncounted(prompt) for prompt in prompts], size):
            leaf = Leaf(rows, secrets.randbits(32))
            request = Request("generation", [leaf], size, sampling=sampling)
            for answer in self._replica.generate(request, lambda: None, on_tokens).rows:
                yield self.text(answer.tokens.tolist())

    def text(self, tokens: Sequence[int]) -> str:
        return self.encoder.decode(tokens, self._ends)

    def _rows_in(self, file: Path, columns: Columns) -> tuple[list[Question], Sequence[str]]:
        whole = {"data": str(file), "eval_data": None, "eval_fraction": 0, "columns": columns}
        asked = {"objective": "grpo", "max_length": self.context or LONGEST_PROMPT}
        config = self._config.model_copy(update=whole | asked)
        corpus = prepare(config, self._tokenizer, vocab_size=self._source.vocab_size)
        questions = map(corpus.train.question, range(len(corpus.train)))
        return list(filter(None, questions)), corpus.notes
