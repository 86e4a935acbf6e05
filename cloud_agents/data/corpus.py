"""From the settings to a run's corpus."""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path

from transformers import PreTrainedTokenizerBase

from cloud_agents.config import Settings
from cloud_agents.data.cache import Entry, Manifest, cached
from cloud_agents.data.encoder import Encoder
from cloud_agents.data.example import Corpus
from cloud_agents.data.shapes import Shapes
from cloud_agents.data.sources import DataSource, find_sources
from cloud_agents.data.split import Selection, Split, split_rows, split_stream, spread
from cloud_agents.data.tokenising import Tokenising
from cloud_agents.errors import ConfigError, DataError

OnBytesRead = Callable[[int, int], None]

_PROGRESS_STEPS = 1000


def prepare(
    config: Settings,
    tokenizer: PreTrainedTokenizerBase,
    *,
    vocab_size: int,
    progress: OnBytesRead | None = None,
) -> Corpus:
    """Tokenises the data, unless the cache has it. `progress` is told bytes done and in all."""
    if not config.data:
        raise ConfigError("data is not set. Name the file to train on:  data: rows.jsonl")
    notes: list[str] = []
    groups = [find_sources("data", config.data, notes)]
    if config.eval_data:
        groups.append(find_sources("eval_data", config.eval_data, notes))

    encoder = Encoder(tokenizer, config.chat_template)
    tokenising = Tokenising(encoder, Shapes(config.columns), config.max_length)
    recipe = [encoder.fingerprint(), config.columns.model_dump(), config.max_length]
    meter = _Meter(sum(source.size for group in groups for source in group), progress)
    entries = []
    for sources in groups:
        entry = _entry(recipe, sources, partial(tokenising.write, sources, on_bytes=meter.reach))
        meter.finish(sum(source.size for source in sources))
        _check_vocabulary(sources, entry, vocab_size)
        notes += _notes(sources, entry)
        entries.append(entry)

    split = _split(config, *entries)
    if unused := sum(len(entry.examples) for entry in entries) - sum(map(len, split)):
        notes.append(
            f"{unused:,} of the held-out examples not used, "
            f"being beyond max_eval_examples ({config.max_eval_examples})"
        )
    return Corpus(*split, sha256=_sha256(entries[0], split), notes=tuple(notes))


def _entry(
    recipe: object, sources: Sequence[DataSource], write: Callable[[Path], Manifest]
) -> Entry:
    """Return the cache's entry. It is kept only if it was made from the bytes that key it."""
    stamps = [source.stamp() for source in sources]
    fingerprints = [source.fingerprint() for source in sources]

    def write_unless_changed(folder: Path) -> Manifest:
        try:
            return write(folder)
        finally:  # A change also explains any error in the reading.
            for source, stamp, fingerprint in zip(sources, stamps, fingerprints, strict=True):
                if source.stamp() != stamp or source.fingerprint() != fingerprint:
                    raise DataError(
                        f"{source.name} changed while it was read. "
                        "Run the same command again once nothing writes to it."
                    )

    return cached([recipe, fingerprints], write_unless_changed)


class _Meter:
    """Reports progress over several passes, forwards only and not for every row."""

    def __init__(self, total: int, progress: OnBytesRead | None) -> None:
        self._total = total
        self._progress = progress or (lambda done, total: None)
        self._finished = 0
        self._reported = 0

    def reach(self, position: int) -> None:
        done = min(self._finished + position, self._total)
        if done > self._reported + self._total // _PROGRESS_STEPS:
            self._reported = done
            self._progress(done, self._total)

    def finish(self, size: int) -> None:
        self._reported = self._finished = self._finished + size
        self._progress(self._finished, self._total)


def _check_vocabulary(sources: Sequence[DataSource], entry: Entry, vocab_size: int) -> None:
    for source, report in zip(sources, entry.manifest.sources, strict=True):
        if report.highest_token >= vocab_size:
            raise DataError(
                f"{source.name} has the token id {report.highest_token}, but the model's "
                f"vocabulary has only {vocab_size} tokens. Use the model's own tokenizer, "
                "or a model with a larger vocab_size."
            )


def _notes(sources: Sequence[DataSource], entry: Entry) -> Iterator[str]:
    for source, report in zip(sources, entry.manifest.sources, strict=True):
        yield from (f"{source.name}: {note}" for note in report.notes)


def _split(config: Settings, data: Entry, eval_data: Entry | None = None) -> Split:
    most = config.max_eval_examples
    if eval_data is None:
        split = split_stream if _is_stream(data) else split_rows
        return split(data.examples, config.eval_fraction, most)
    total = len(eval_data.examples)
    count = min(total, most)
    chosen = range(count) if _is_stream(eval_data) else spread(total, count)
    return Split(data.examples, Selection(eval_data.examples, chosen))


def _is_stream(entry: Entry) -> bool:
    return all(report.is_stream for report in entry.manifest.sources)


def _sha256(data: Entry, split: Split) -> str:
    """What is trained on follows from all of the data, its count, and what is held out."""
    digest = hashlib.sha256(f"{data.manifest.sha256} {len(split.train)}".encode())
    for index in range(len(split.held_out)):
        tokens, counted = split.held_out[index]
        digest.update(b" %d " % len(tokens) + tokens.astype("<i4").tobytes() + counted.tobytes())
    return digest.hexdigest()
