"""One pass over the sources, in bounded memory, that writes their examples to a folder."""

import json
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from cloud_agents.config import Settings
from cloud_agents.config.schema import listed
from cloud_agents.data.cache import Manifest, SourceReport
from cloud_agents.data.cells import MalformedError, is_empty, text_of, typed
from cloud_agents.data.conversation import ASSISTANT, USER, Conversation
from cloud_agents.data.encoder import Encoder
from cloud_agents.data.example import Example, Question
from cloud_agents.data.files import DataFile
from cloud_agents.data.notes import Notes, RowNotes
from cloud_agents.data.packed import Block, PackedWriter
from cloud_agents.data.readers.record import Reading
from cloud_agents.data.readers.streams import read_text, read_tokens
from cloud_agents.data.references import ReferenceCheck
from cloud_agents.data.rows import Content, Row, UnusableError, read_rows
from cloud_agents.data.shapes import Shapes
from cloud_agents.data.sources import DataSource
from cloud_agents.data.template import TemplateRefusedError, as_messages
from cloud_agents.errors import DataError
from cloud_agents.scores.readings import READINGS


class Tokenising:
    """In a run that generates, each row also keeps what a model is asked for it."""

    def __init__(self, encoder: Encoder, config: Settings, shapes: Shapes) -> None:
        self._encoder, self._config = encoder, config
        self._shapes, self._example = shapes, config.objective_settings.example
        self._limit = f"max_length ({config.max_length} tokens)"
        self._lengths: Counter[int] = Counter()
        self._has_named_columns: bool | None = None
        self.judges = sorted(READINGS.keys() & {*listed(config.rewards), *listed(config.scores)})

    def write(
        self, sources: Sequence[DataSource], folder: Path, on_bytes: Callable[[int], None]
    ) -> Manifest:
        """`on_bytes` is told how many of the sources' bytes have been read."""
        reports, done = [], 0
        self._lengths.clear()
        with PackedWriter(folder) as writer:
            for source in sources:
                notes, self._has_named_columns = Notes(), None
                reading = Reading(source.name, notes, self._shapes.is_header, self._config.encoding)
                is_stream, blocks = self._blocks(source, reading)
                highest = -1
                for block in blocks:
                    writer.write(block)
                    highest = max(highest, int(block.tokens.max()))
                    on_bytes(done + source.position)
                reports.append(
                    SourceReport(
                        is_stream=is_stream,
                        highest_token=highest,
                        notes=list(notes) or (["empty"] if highest < 0 else []),
                        newly_read=notes.newly_read,
                        has_named_columns=self._has_named_columns,
                    )
                )
                done += source.size
        if not writer.examples:
            raise _nothing_to_train_on(sources, reports)
        return Manifest(
            examples=writer.examples,
            tokens=writer.tokens,
            sha256=writer.sha256,
            sources=reports,
            lengths=self._lengths,
        )

    def _blocks(self, source: DataSource, reading: Reading) -> tuple[bool, Iterator[Block]]:
        if not isinstance(source, DataFile) or source.holds_rows(reading):
            return False, self._rows(source, reading)
        if self._example != "sequence":
            raise DataError(
                f"{source.name} is one long text, and this objective needs rows with prompts."
            )
        return True, _windows(self._stream(source), self._config.max_length, reading.notes)

    def _stream(self, file: DataFile) -> Iterator[NDArray[np.int32]]:
        with file.open() as stream:
            if file.format == "tokens":
                yield from read_tokens(stream, file.name)
            else:
                yield from self._encoder.stream(read_text(stream, self._config.encoding))

    def _rows(self, source: DataSource, reading: Reading) -> Iterator[Block]:
        references = ReferenceCheck(self.judges, reading)
        for row in read_rows(source.records(reading), self._shapes, reading):
            self._has_named_columns = row.is_named
            try:
                yield (block := self._block(row, source.name))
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

    def _block(self, row: Row, source: str) -> Block:
        config = self._config
        contents = row.read(config)
        question = self._question(row, contents[0], source) if config.generates else None
        if self._example == "prompt":
            examples = self._prompt(question)
        else:
            examples = self._examples(contents, row.notes)
        if question and len(question.tokens) >= config.max_length:
            row.notes.add(f"left out of the scores, having a last prompt that fills {self._limit}")
            question = None
        tokens, counted = (np.concatenate(parts) for parts in zip(*examples, strict=True))
        return Block(tokens, counted, np.array([len(each.tokens) for each in examples]), question)

    def _question(self, row: Row, conversation: Content, source: str) -> Question | None:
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
        prompt = row.shape.get("prompt")
        self._encoder.report_if_rendered(conversation, row.notes)
        return Question(
            place=f"{source}, {row.place}",
            tokens=self._encoder.prompt(conversation._replace(turns=turns)),
            prompt=as_messages(turns) if row.is_chat else text,
            reference=reference,
            columns={name: typed(cell) for name, cell in row.cells.items() if name != prompt},
        )

    def _examples(self, contents: list[Content], notes: RowNotes) -> list[Example]:
        examples, needs = zip(*(self._encoder.row(each, notes) for each in contents), strict=True)
        self._lengths[needed := max(needs)] += 1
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
        self._lengths[needed := len(question.tokens) + 1] += 1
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


def _nothing_to_train_on(
    sources: Sequence[DataSource], reports: Sequence[SourceReport]
) -> DataError:
    reasons = [
        f"{source.name}: {note[:300]}"
        for source, report in zip(sources, reports, strict=True)
        for note in report.notes
    ]
    remedy = "Raise max_length." if "max_length" in "".join(reasons) else "Check the file."
    return DataError("\n".join([f"There is nothing to train on. {remedy}", *reasons[:10]]))
