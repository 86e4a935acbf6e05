"""From the settings to a run's corpus."""

import hashlib
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate
from pathlib import Path

from transformers import PreTrainedTokenizerBase

from cloud_agents.config import Settings
from cloud_agents.data.cache import Entry, Manifest, cached
from cloud_agents.data.encoder import SPARE_TOKENS, Encoder
from cloud_agents.data.example import Corpus, Example
from cloud_agents.data.shapes import Shapes
from cloud_agents.data.sources import DataSource, find_sources
from cloud_agents.data.split import Selection, rows_of, split
from cloud_agents.data.tokenising import Tokenising
from cloud_agents.errors import ColumnsError, ConfigError, DataError
from cloud_agents.work.rows import in_parts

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

    encoder = Encoder(tokenizer, config)
    has_several = sum(map(len, groups)) > 1
    tokenising = Tokenising(encoder, config, Shapes(config, has_several=has_several))
    decisive = config.model_dump(include={"columns", "max_length", "encoding", "objective"})
    # A question names its file, so it does not outlast a renaming as the tokens do.
    names = config.generates and [source.name for group in groups for source in group]
    recipe = [
        encoder.fingerprint(),
        decisive,
        names,
        config.rewards_read_columns,
        has_several,
        tokenising.judges,
    ]
    meter = _Meter(sum(source.size for group in groups for source in group), progress)
    entries = []
    for sources in groups:
        entry = _entry(recipe, sources, partial(tokenising.write, sources, on_bytes=meter.reach))
        meter.finish(sum(source.size for source in sources))
        for source, report in zip(sources, entry.manifest.sources, strict=True):
            _check_vocabulary(source.name, report.highest_token, vocab_size)
            notes += [f"{source.name}: {note}" for note in report.notes]
        entries.append(entry)

    reports = [report for entry in entries for report in entry.manifest.sources]
    if {report.has_named_columns for report in reports} - {None} == {False}:
        named = ", ".join(config.columns.model_dump(exclude_none=True).values())
        raise ColumnsError(f"columns names {named}, and none of the files has that. Check it.")
    train, held_out = split(config, *entries)
    held_rows, together = [held_out[index] for index in range(len(held_out))], config.rows_together
    if unused := sum(len(entry.examples) for entry in entries) - len(train) - len(held_out):
        notes.append(
            f"{unused // together:,} of the held-out examples not used, "
            f"being beyond max_eval_examples ({config.max_eval_examples})"
        )
    sha256 = _sha256(f"{entries[0].manifest.sha256} {len(train)}", held_rows)
    unseen = _unseen_in_training(entries, held_rows, together)
    if seen := len(held_rows) // together - len(unseen):
        fate = ", so the evaluation flatters the model (name other rows in eval_data)"
        if unseen and not config.eval_data:
            fate, held_out = " are not evaluated on", Selection(held_out, rows_of(unseen, together))
        count = f"{seen:,} of the {len(held_rows) // together:,} held-out examples"
        notes.append(f"{count} also in the training data{fate}")
    return Corpus(
        train,
        held_out,
        sha256=sha256,
        held_out_sha256=_sha256(config.objective, [held_out[n] for n in range(len(held_out))]),
        notes=tuple(notes),
        lengths=_lengths(entries, config.max_length),
        newly_read=dict(sorted(each for report in reports for each in report.newly_read.items())),
    )


def _unseen_in_training(entries: Sequence[Entry], rows: list[Example], together: int) -> list[int]:
    """Return which of the held-out examples have no copy among those that are trained on."""
    keys = [(row.tokens.tobytes(), row.counted.tobytes()) for row in rows]
    own = Counter(keys if len(entries) == 1 else ())
    copies = entries[0].examples.copies_of(rows)
    seen = [count > own[key] for count, key in zip(copies, keys, strict=True)]
    return [n for n, example in enumerate(in_parts(seen, together)) if not all(example)]


def _lengths(entries: Sequence[Entry], max_length: int) -> str | None:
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
