"""From the settings to a run's corpus."""

import hashlib
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate, islice
from pathlib import Path

from transformers import PreTrainedTokenizerBase

from cloud_agents.config import Settings
from cloud_agents.data.cache import CacheEntry, CacheManifest, cached
from cloud_agents.data.conversation import Schemas
from cloud_agents.data.encoder import SPARE_TOKENS
from cloud_agents.data.example import Corpus, Example, Examples, MixedRows
from cloud_agents.data.sources import Source, open_sources, require_named_columns, write_examples
from cloud_agents.data.split import Selection, SourceSpan, WeightedRows, hold_out, rows_of
from cloud_agents.errors import ConfigError, DataError
from cloud_agents.work.rows import in_parts

OnBytesRead = Callable[[int, int], None]

_PROGRESS_STEPS = 1000


def prepare(
    config: Settings,
    tokenizer: PreTrainedTokenizerBase,
    *,
    vocab_size: int,
    progress: OnBytesRead | None = None,
    tools: Schemas = (),
) -> Corpus:
    """Tokenises the data, unless the cache has it. `progress` is told bytes done and in all."""
    if not config.data:
        raise ConfigError("data is not set. Name the file to train on:  data: rows.jsonl")
    notes: list[str] = []
    groups = open_sources(config, tokenizer, notes, tools)
    meter = _Meter(sum(source.size for sources in groups for source in sources), progress)
    entries = []
    for sources in groups:
        entries.append(_entry(sources, meter.reach))
        meter.finish(sum(source.size for source in sources))
    inputs = [(source, each) for group in groups for source in group for each in source.inputs]
    reports = [report for entry in entries for report in entry.manifest.inputs]
    for (_, each), report in zip(inputs, reports, strict=True):
        _check_vocabulary(each.name, report.highest_token, vocab_size)
        notes += [f"{each.name}: {note}" for note in report.notes]
    require_named_columns([source for source, _ in inputs], reports)

    (train, held_out), together = _split(config, groups, entries), config.rows_together
    held_rows = _listed(MixedRows(held_out))
    used = len(MixedRows(train)) + len(held_rows)
    if unused := sum(len(entry.examples) for entry in entries) - used:
        notes.append(
            f"{unused // together:,} of the held-out examples not used, "
            f"being beyond max_eval_examples ({config.max_eval_examples})"
        )
    start = f"{entries[0].manifest.sha256} {len(MixedRows(train))}"
    for number, source in enumerate(groups[0]):
        if source.weight != 1 and len(rows := train[source.name]):
            weighted = WeightedRows(rows, source.weight, together, seed=[config.seed, number])
            train[source.name], start = weighted, f"{start} {number} {weighted.fingerprint}"
    held_out = _without_copies(held_out, held_rows, entries, together, notes)
    evaluated = MixedRows({name: rows for name, rows in held_out.items() if len(rows)})
    return Corpus(
        MixedRows(train),
        evaluated,
        sha256=_sha256(start, held_rows),
        held_out_sha256=_sha256(config.objective, _listed(evaluated)),
        notes=tuple(notes),
        lengths=_lengths(entries, config.max_length),
        newly_read=dict(sorted(each for report in reports for each in report.newly_read.items())),
    )


def _split(
    config: Settings, groups: Sequence[Sequence[Source]], entries: Sequence[CacheEntry]
) -> tuple[dict[str, Examples], dict[str, Examples]]:
    def spans(sources: Sequence[Source], entry: CacheEntry) -> Iterator[SourceSpan]:
        reports, start = iter(entry.manifest.inputs), 0
        for source in sources:
            own = list(islice(reports, len(source.inputs)))
            rows = range(start, start := start + sum(report.rows for report in own))
            yield SourceSpan(
                source.name, rows, all(report.is_stream for report in own), source.kind
            )

    fractions = (0.0, None) if config.eval_data else (config.eval_fraction,)
    splits = [
        hold_out(entry.examples, list(spans(sources, entry)), fraction, config)
        for sources, entry, fraction in zip(groups, entries, fractions, strict=True)
    ]
    return splits[0][0], splits[-1][1]


def _without_copies(
    held_out: dict[str, Examples],
    rows: list[Example],
    entries: Sequence[CacheEntry],
    together: int,
    notes: list[str],
) -> dict[str, Examples]:
    """Leave out the held-out examples that are trained on too, unless the user has named them."""
    keys = [(row.tokens.tobytes(), row.counted.tobytes()) for row in rows]
    own, copies = Counter(() if entries[1:] else keys), entries[0].examples.copies_of(rows)
    is_copy = [count > own[key] for count, key in zip(copies, keys, strict=True)]
    seen = list(map(all, in_parts(is_copy, together)))
    if not any(seen):
        return held_out
    count = f"{sum(seen):,} of the {len(seen):,} held-out examples also in the training data"
    if all(seen) or entries[1:]:
        notes.append(
            f"{count}, so the evaluation flatters the model (name other rows in eval_data)"
        )
        return held_out
    notes.append(f"{count} are not evaluated on")
    flags = iter(seen)
    return {
        name: Selection(
            part, rows_of((n for n in range(len(part) // together) if not next(flags)), together)
        )
        for name, part in held_out.items()
    }


def _listed(rows: Examples) -> list[Example]:
    return [rows[index] for index in range(len(rows))]


def _lengths(entries: Sequence[CacheEntry], max_length: int) -> str | None:
    """Describe the rows' lengths before any was cut."""
    counts = sum((Counter(entry.manifest.lengths) for entry in entries), Counter[int]())
    if not counts:
        return None
    lengths = sorted(counts)
    totals = accumulate(counts[length] for length in lengths)
    median = next(
        n for n, total in zip(lengths, totals, strict=True) if 2 * total >= counts.total()
    )
    longest = lengths[-1]
    text = f"rows have {lengths[0]:,} to {longest:,} tokens, and {median:,} at the median"
    if longest <= max_length:
        return text
    if longest > max_length + SPARE_TOKENS:
        return f"{text}. A max_length of at least {longest} would keep them all"
    return f"{text}. max_length: {longest} would keep them all"


def _entry(sources: Sequence[Source], on_bytes: Callable[[int], None]) -> CacheEntry:
    """Return the cache's entry. It is kept only if it was made from the bytes that key it."""
    inputs = [each for source in sources for each in source.inputs]
    stamps = [each.stamp() for each in inputs]
    fingerprints = [each.fingerprint() for each in inputs]

    def write_unless_changed(folder: Path) -> CacheManifest:
        try:
            return write_examples(sources, folder, on_bytes)
        finally:  # A change also explains any error in the reading.
            for each, stamp, fingerprint in zip(inputs, stamps, fingerprints, strict=True):
                if each.stamp() != stamp or each.fingerprint() != fingerprint:
                    raise DataError(
                        f"{each.name} changed while it was read. "
                        "Run the same command again once nothing writes to it."
                    )

    return cached([[source.recipe for source in sources], fingerprints], write_unless_changed)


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


def _check_vocabulary(name: str, highest_token: int, vocab_size: int) -> None:
    if highest_token >= vocab_size:
        raise DataError(
            f"{name} has the token id {highest_token}, but the model's "
            f"vocabulary has only {vocab_size} tokens. Use the model's own tokenizer, "
            "or a model with a larger vocab_size."
        )


def _sha256(start: str, held_out: list[Example]) -> str:
    """Hash the held-out rows. With the data's hash and count, they decide what is trained on."""
    digest = hashlib.sha256(start.encode())
    for tokens, counted in held_out:
        digest.update(b" %d " % len(tokens) + tokens.astype("<i4").tobytes() + counted.tobytes())
    return digest.hexdigest()
