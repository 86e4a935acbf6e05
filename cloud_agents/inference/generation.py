"""Generating with a checkpoint, whose prompts are encoded exactly as in training."""

import hashlib
import logging
import secrets
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch

from cloud_agents.config import Columns, Settings
from cloud_agents.config.prompt_template import PromptTemplate
from cloud_agents.data import Encoder, Question
from cloud_agents.data.cells import MalformedError, cell_at, text_of
from cloud_agents.data.conversation import USER, Conversation, Turn
from cloud_agents.data.messages import conversation_in
from cloud_agents.data.notes import Notes, Place, RowNotes
from cloud_agents.data.template import TemplateRefusedError, as_messages
from cloud_agents.engine.architecture import config_of, context_of
from cloud_agents.errors import ConfigError, DataError
from cloud_agents.inference.batches import Backend, OnProgress, inference
from cloud_agents.inference.model import InferenceModel
from cloud_agents.inference.rows import read_all
from cloud_agents.jobs import Workload
from cloud_agents.objectives.episodes import answers_to
from cloud_agents.objectives.evaluation import ANSWERS_FOR_A_ROW
from cloud_agents.objectives.score_functions import Function
from cloud_agents.objectives.scoring import Answer, Scoring
from cloud_agents.objectives.sft import NextToken
from cloud_agents.objectives.tools import Toolbox
from cloud_agents.system import machine
from cloud_agents.system.text import NotTextError, decode, normalise
from cloud_agents.training.loading import TOOL_KEYS, load_toolbox, require_named_code, with_decoding
from cloud_agents.training.local_model import local_replica
from cloud_agents.training.workload import generation
from cloud_agents.work.request import Output, Request
from cloud_agents.work.rows import Leaf, TokenRow, in_parts

Prompt = str | Mapping[str, Any] | list[dict[str, Any]]

LONGEST_PROMPT = 2**20
BATCHES_A_ROUND = 64  # With tools, so many go through their rounds together.
ASKED = {"prompt", "messages", "context"}

log = logging.getLogger(__name__)


def toolbox_of(
    opened: InferenceModel, given: Settings, functions: Mapping[str, Function] | None = None
) -> Toolbox | None:
    """Return the run's tools, which the user must have named."""
    require_named_code(opened.config, given, TOOL_KEYS)
    return load_toolbox(opened.config, functions, {})


class Prompter:
    """A prompter turns texts and files into a model's questions, and its tokens into answers."""

    def __init__(
        self,
        opened: InferenceModel,
        max_new_tokens: int | None = None,
        toolbox: Toolbox | None = None,
    ) -> None:
        limit = {"max_new_tokens": max_new_tokens or opened.config.max_new_tokens}
        self.opened = opened._replace(config=opened.config.model_copy(update=limit))
        config, source = self.opened.asked, opened.source
        source.folder = source.locate()
        most, timeout = config.max_new_tokens, config.reward_timeout
        unscored = Scoring(toolbox=toolbox, max_new_tokens=most, timeout=timeout)
        self.encoder = Encoder(opened.tokenizer, config, unscored.schemas)
        self.size = ANSWERS_FOR_A_ROW * config.BATCH_SIZE
        self.context = context_of(config_of(source.recipe, source.folder))
        self._template = PromptTemplate(text) if (text := config.prompt_template) else None
        if config.labels == "auto":
            raise ConfigError("labels: auto needs training rows. Set data, or list the labels.")
        self.scoring = with_decoding(unscored, config, source, self.encoder)

    def filled(self, prompt: str | Mapping[str, Any], place: str) -> str:
        """Return the user's turn for a text, or for the cells of the template's columns."""
        columns = self._template.columns if self._template else ["prompt"]
        if isinstance(prompt, str) and columns[1:]:
            raise ConfigError(
                f"one text cannot fill the columns of prompt_template: {', '.join(columns)}. Ask "
                "as you type with prompt_template=null, or give a file of rows to generate --file."
            )
        cells = {columns[0]: prompt} if isinstance(prompt, str) else prompt
        for name in (name for name in columns if cell_at(cells, name) is None):
            raise DataError(f'{place} has no "{name}"')
        texts = {name: text_of(cell_at(cells, name)) for name in columns}
        return (
            normalise(self._template.fill(texts.__getitem__)) if self._template else texts["prompt"]
        )

    def question(self, prompt: Prompt, place: str) -> Question:
        """Return the question for a text, a row's cells or a list of messages."""
        try:
            if isinstance(prompt, str):
                prompt.encode()
            if isinstance(prompt, str | Mapping):
                turns = [Turn(USER, self.filled(prompt, place))]
            else:
                turns = conversation_in(prompt, RowNotes(Notes(), Place(1)))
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
        asked, cells = (turns[-1].content, prompt) if isinstance(prompt, Mapping) else (prompt, {})
        whole = as_messages(Conversation(turns).with_system(self.encoder.system).turns)
        return Question(place, tokens, asked, None, dict(cells), messages=whole)

    def request(self, prompts: Sequence[Sequence[int]], temperature: float = 0.0) -> Request:
        labels = self.scoring.labels
        sampling = labels.sampling if labels else self.scoring.sampling()
        leaf = Leaf(
            list(map(TokenRow.uncounted, prompts)), secrets.randbits(32) if temperature else 0
        )
        return Request(
            "generation", [leaf], self.size, sampling=sampling.replace(temperature=temperature)
        )

    def answer_file(
        self, file: Path, backend: Backend, take: Callable[[Answer], None], on_progress: OnProgress
    ) -> None:
        """Give `take` the answer to each of a file's prompts, in their order."""
        count, question = self._questions_in(file)
        parts, digest, longest = in_parts(range(count), self.size), hashlib.sha256(), 1
        for tokens in (question(index).tokens for index in range(count)):
            digest.update(repr(tokens).encode())
            longest = max(longest, len(tokens))
        answered = iter(parts)

        def request(number: int) -> Request:
            prompts = [question(index).tokens for index in parts[number]]
            return self.request(prompts)._replace(name="answers", first=number)

        def hand_on(output: Output) -> None:
            for answer in self.scoring.answers(list(map(question, next(answered))), output.rows):
                take(answer)

        config, source = self.opened.config, self.opened.source
        workload = Workload(
            passes=[generation(config, source, longest, min(count, self.size) or 1)]
        )
        rows = [digest.hexdigest(), config.labels]
        with inference(self.opened, workload, rows, backend, on_progress) as model:
            if not self.scoring.tools:
                model.each(len(parts), request, hand_on)
                return
            for numbers in in_parts(range(len(parts)), BATCHES_A_ROUND):
                leaves = [request(number).leaves[0] for number in numbers]
                questions = [question(index) for number in numbers for index in parts[number]]
                whole = request(numbers[0])._replace(leaves=leaves)
                for answer in answers_to(questions, whole, model, self.scoring):
                    take(answer)

    def _questions_in(self, file: Path) -> tuple[int, Callable[[int], Question]]:
        """Return their number, and each by its index. A text file has one on each line."""
        if file.suffix.lower() in (".txt", ".text"):
            try:
                lines = enumerate(decode(file.read_bytes()).split("\n"), 1)
            except (OSError, NotTextError) as error:
                raise DataError(f"{file}: {getattr(error, 'strerror', error)}") from None
            asked = [self.question(text, f"{file}, line {n}") for n, text in lines if text.strip()]
            return len(asked), asked.__getitem__
        whole = {"objective": "grpo", "max_length": self.context or LONGEST_PROMPT}

        def as_prompts(parts: set[str], config: Settings) -> Settings:
            columns = Columns(**config.columns.model_dump(include=parts))
            return config.model_copy(update=whole | {"columns": columns})

        # Prompts need not come under the training data's headings.
        adaptations = [partial(as_prompts, parts) for parts in (ASKED, set())]
        _, corpus = read_all(self.opened, str(file), adaptations, self.scoring.schemas)
        for note in corpus.notes:
            log.warning("%s", note)

        def question(index: int) -> Question:
            found = corpus.train.question(index)
            assert found
            return found

        return len(corpus.train), question


class Generator(Prompter):
    """A generator holds a run's model as its agents do, so a quantised base stays quantised."""

    def __init__(
        self,
        opened: InferenceModel,
        device: torch.device,
        max_new_tokens: int | None = None,
        toolbox: Toolbox | None = None,
    ) -> None:
        super().__init__(opened, max_new_tokens, toolbox)
        self.on_tokens: Callable[[torch.Tensor], None] | None = None
        config, source = opened.config, opened.source
        one = Workload(passes=[generation(config, source, config.max_length, 1)])
        self._replica = local_replica(
            config, source, one, device, machine.cores(), NextToken(), trains=False
        )
        self.load(opened)

    def load(self, opened: InferenceModel) -> None:
        """Take the weights of another step of the same run."""
        checkpoint = opened.checkpoint
        self._replica.weights.fill(checkpoint.weights if checkpoint else opened.weights().named)

    def run(self, *requests: Request) -> list[Output]:
        """Generate. `on_tokens` gets each answer's newest token."""
        return [self._replica.generate(each, lambda: None, self.on_tokens) for each in requests]

    def answers(self, questions: Sequence[Question], temperature: float = 0.0) -> Iterator[Answer]:
        """Yield the answers in order."""
        for part in in_parts(questions, self.size):
            request = self.request([question.tokens for question in part], temperature)
            yield from answers_to(part, request, self, self.scoring)
