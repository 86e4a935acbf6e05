"""One pass over the sources, in bounded memory, that writes their examples to a folder."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from cloud_agents.data.cache import Manifest, SourceReport
from cloud_agents.data.chat import TemplateRefusedError
from cloud_agents.data.encoder import Encoder
from cloud_agents.data.files import DataFile, Format
from cloud_agents.data.notes import Notes
from cloud_agents.data.packed import Block, PackedWriter
from cloud_agents.data.readers.record import Reading
from cloud_agents.data.readers.streams import read_text, read_tokens
from cloud_agents.data.rows import read_rows
from cloud_agents.data.shapes import Shapes
from cloud_agents.data.sources import DataSource
from cloud_agents.errors import DataError


@dataclass(frozen=True)
class Tokenising:
    encoder: Encoder
    shapes: Shapes
    max_length: int

    def write(
        self, sources: Sequence[DataSource], folder: Path, on_bytes: Callable[[int], None]
    ) -> Manifest:
        """`on_bytes` is told how many of the sources' bytes have been read."""
        reports, done = [], 0
        with PackedWriter(folder) as writer:
            for source in sources:
                reading = Reading(source.name, Notes(), self.shapes.is_header)
                is_stream, blocks = self._blocks(source, reading)
                highest = -1
                for block in blocks:
                    writer.write(block)
                    highest = max(highest, int(block.tokens.max()))
                    on_bytes(done + source.position)
                notes = list(reading.notes) or (["empty"] if highest < 0 else [])
                reports.append(
                    SourceReport(is_stream=is_stream, highest_token=highest, notes=notes)
                )
                done += source.size
        if not writer.examples:
            raise _nothing_to_train_on(sources, reports)
        return Manifest(
            examples=writer.examples, tokens=writer.tokens, sha256=writer.sha256, sources=reports
        )

    def _blocks(self, source: DataSource, reading: Reading) -> tuple[bool, Iterator[Block]]:
        if isinstance(source, DataFile) and not source.holds_rows(reading):
            return True, _windows(self._stream(source), self.max_length, reading.notes)
        return False, self._rows(source, reading)

    def _stream(self, file: DataFile) -> Iterator[NDArray[np.int32]]:
        with file.open() as stream:
            if file.format is Format.TOKENS:
                yield from read_tokens(stream, file.name)
            else:
                yield from self.encoder.stream(read_text(stream))

    def _rows(self, source: DataSource, reading: Reading) -> Iterator[Block]:
        limit = f"max_length ({self.max_length} tokens)"
        for place, content in read_rows(source.records(reading), self.shapes, reading):
            try:
                example, was_cut = self.encoder.row(content, self.max_length)
            except TemplateRefusedError as error:
                raise reading.error(
                    place, f"the chat template refuses the row: {error}. Mend or remove the row."
                ) from None
            if example.counted.any():
                if was_cut:
                    reading.notes.row(place, f"cut to {limit}")
                yield Block.of(example)
            elif was_cut:
                reading.notes.row(place, f"dropped, having no answer within {limit}")
            else:
                reading.notes.row(place, "dropped, having no token to learn")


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
