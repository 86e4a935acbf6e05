"""One pass over a file, in bounded memory, that writes its examples."""

import json
from collections import Counter
from collections.abc import Callable, Iterable, Iterator

import numpy as np
from numpy.typing import NDArray

from cloud_agents.config import Settings
from cloud_agents.config.schema import listed
from cloud_agents.data.cache import InputReport
from cloud_agents.data.cells import MalformedError, is_empty, text_of, typed
from cloud_agents.data.conversation import ASSISTANT, USER, Conversation
from cloud_agents.data.encoder import Encoder
from cloud_agents.data.example import Example, Question
from cloud_agents.data.files import DOCUMENTS, DataFile
from cloud_agents.data.inputs import Input
from cloud_agents.data.notes import Notes, RowNotes
from cloud_agents.data.packed import Block, PackedWriter
from cloud_agents.data.readers.documents import read_document
from cloud_agents.data.readers.record import ReadContext
from cloud_agents.data.readers.streams import read_text, read_tokens
from cloud_agents.data.references import ReferenceCheck
from cloud_agents.data.rows import Content, Row, UnusableError, read_rows
from cloud_agents.data.shapes import Shapes
from cloud_agents.data.template import TemplateRefusedError, as_messages
from cloud_agents.errors import DataError
from cloud_agents.scores.parsers import READINGS


class SourceEncoder:
    """This is how one source's files become examples.

    In a run that generates, each row also keeps what a model is asked for it.
    """

    def __init__(self, encoder: Encoder, config: Settings, shapes: Shapes) -> None:
        self._encoder, self._config = encoder, config
        self._shapes, self._example = shapes, config.objective_settings.example
        self._limit = f"max_length ({config.max_length} tokens)"
        self._has_named_columns: bool | None = None
        self.lengths: Counter[int] = Counter()
        self.judges = sorted(READINGS.keys() & {*listed(config.rewards), *listed(config.scores)})

    def write(self, file: Input, writer: PackedWriter, on_block: Callable[[], None]) -> InputReport:
        notes, self._has_named_columns = Notes(), None
        reading = ReadContext(file.name, notes, self._shapes.is_header, self._config.encoding)
        is_stream, blocks = self._blocks(file, reading)
        highest, first = -1, writer.examples
        for block in blocks:
            writer.write(block)
            highest = max(highest, int(block.tokens.max()))
            on_block()
        return InputReport(
            rows=writer.examples - first,
            is_stream=is_stream,
            highest_token=highest,
            notes=list(notes) or (["empty"] if highest < 0 else []),
            newly_read=notes.newly_read,
            has_named_columns=self._has_named_columns,
        )

    def _blocks(self, file: Input, reading: ReadContext) -> tuple[bool, Iterator[Block]]:
        if not isinstance(file, DataFile) or file.holds_rows(reading):
            return False, self._rows(file, reading)
        if self._example != "sequence":
            raise DataError(
                f"{file.name} is one long text, and this objective needs rows with prompts."
            )
        return True, _windows(self._stream(file, reading), self._config.max_length, reading.notes)

    def _stream(self, file: DataFile, reading: ReadContext) -> Iterator[NDArray[np.int32]]:
        with file.open() as stream:
            if file.format == "tokens":
                yield from read_tokens(stream, file.name)
            elif file.format in DOCUMENTS:
                yield from self._encoder.stream(read_document(stream, file.format, reading))
            else:
                yield from self._encoder.stream(read_text(stream, reading.encoding))

    def _rows(self, file: Input, reading: ReadContext) -> Iterator[Block]:
        references = ReferenceCheck(self.judges, reading)
        for row in read_rows(file.records(reading), self._shapes, reading):
            self._has_named_columns = row.is_named
            try:
                yield (block := self._block(row, file.name))
                if block.question:
                    references.see(block.question.reference, row)
            except UnusableError as reason:
                row.notes.add(f"dropped, having {reason.args[0]}", *reason.args[1:])
            except MalformedError as problem:
                raise reading.error(row.place, str(problem)) from None
            except TemplateRefusedError as error:
                problem_text = f"the chat template refuses the row: {error}. Fix or remove the row."
                raise reading.error(row.place, problem_text) from None
        references.finish()

    def _block(self, row: Row, file: str) -> Block:
        config = self._config
        contents = row.read(config)
        question = self._question(row, contents[0], file) if config.generates else None
        if self._example == "prompt":
            examples = self._prompt(question)
        else:
            examples = self._examples(contents, row.notes)
        if question and len(question.tokens) >= config.max_length:
            row.notes.add(f"left out of the scores, having a last prompt that fills {self._limit}")
            question = None
        tokens, counted = (np.concatenate(parts) for parts in zip(*examples, strict=True))
        return Block(tokens, counted, np.array([len(each.tokens) for each in examples]), question)

    def _question(self, row: Row, conversation: Content, file: str) -> Question | None:
        """Return the question that a row's last answer answers. A document or tokens have none."""
        if not isinstance(conversation, Conversation):
            return None
        turns, reference = list(conversation.turns), None
        if turns[-1].role == ASSISTANT:
            answer = turns.pop()
            calls = [{"name": call.name, "arguments": call.arguments} for call in answer.calls]
            reference = json.dumps(calls if calls[1:] else calls[0]) if calls else answer.content
        if not is_empty(given := row.cell("reference")):
            is_json = isinstance(given, list | dict)
            reference = json.dumps(typed(given)) if is_json else text_of(given)
        text = next((turn.content for turn in reversed(turns) if turn.role == USER), "")
        prompt = None if row.filling else row.shape.get("prompt")
        self._encoder.report_if_rendered(conversation, row.notes)
        if self._encoder.tools and conversation.tools:
            row.notes.add("asked with the run's tools in place of its own")
        asked = conversation._replace(turns=turns)
        whole = asked.with_system(self._encoder.system).turns if self._encoder.tools else ()
        return Question(
            place=f"{file}, {row.place}",
            tokens=self._encoder.prompt(asked),
            prompt=as_messages(turns) if row.is_chat else text,
            reference=reference,
            columns={name: typed(cell) for name, cell in row.cells.items() if name != prompt},
            filling="\n".join(row.filling.values()),
            messages=as_messages(whole),
        )

    def _examples(self, contents: list[Content], notes: RowNotes) -> list[Example]:
        examples, needs = zip(*(self._encoder.row(each, notes) for each in contents), strict=True)
        self.lengths[needed := max(needs)] += 1
        was_cut = needed > self._config.max_length
        if not all(example.counted.any() for example in examples):
            raise UnusableError(
                f"no answer within {self._limit}" if was_cut else "no token to learn"
            )
        if examples[1:] and np.array_equal(examples[0].tokens, examples[1].tokens):
            notes.newly_read("pairs whose answers have the same tokens", since=3)
            raise UnusableError(
                "the same answer twice" + (f" within {self._limit}" if was_cut else "")
            )
        if was_cut:
            notes.add(f"cut to {self._limit}")
        return list(examples)

    def _prompt(self, question: Question | None) -> list[Example]:
        assert question
        self.lengths[needed := len(question.tokens) + 1] += 1
        if needed > self._config.max_length:
            raise UnusableError(f"a prompt that fills {self._limit}")
        tokens = np.array(question.tokens, np.int32)
        return [Example(tokens, np.zeros(len(tokens), np.bool_))]


def _windows(pieces: Iterable[NDArray[np.int32]], length: int, notes: Notes) -> Iterator[Block]:
    held = np.empty(0, dtype=np.int32)
    for piece in pieces:
        held = np.concatenate([held, piece])
        if whole := len(held) // length * length:
            yield _block_of_windows(held[:whole], length)
            held = held[whole:]
    if len(held) > 1:
        yield _block_of_windows(held, len(held))
    elif len(held):
        notes.remark("the last token dropped, being alone in its window")


def _block_of_windows(tokens: NDArray[np.int32], length: int) -> Block:
    counted = np.ones(len(tokens), dtype=np.bool_)
    counted[::length] = False
    return Block(tokens, counted, np.full(len(tokens) // length, length))
