"""A run's sources, each with its files and its way of reading them."""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path

from transformers import PreTrainedTokenizerBase

from cloud_agents.config import Settings
from cloud_agents.config.data_sources import DATA_KEYS, READ_BY, DataSource, sources_in
from cloud_agents.config.prompt_template import PromptTemplate
from cloud_agents.data.cache import CacheManifest, InputReport
from cloud_agents.data.conversation import Schemas
from cloud_agents.data.encoder import Encoder
from cloud_agents.data.files import DOCUMENTS, DataFile
from cloud_agents.data.inputs import Input, find_inputs
from cloud_agents.data.notes import Notes
from cloud_agents.data.packed import PackedWriter
from cloud_agents.data.readers.record import ReadContext
from cloud_agents.data.rows import read_rows
from cloud_agents.data.shapes import Shapes
from cloud_agents.data.tokenising import SourceEncoder
from cloud_agents.errors import ColumnsError, DataError


class Source:
    """`recipe` has all that decides its examples, apart from the bytes of its `inputs`.

    The run's `columns` may be for only some of its `files`, and a source's for some of its own.
    """

    def __init__(
        self, name: str, entry: DataSource, inputs: list[Input], run: Encoder, files: int
    ) -> None:
        self.name, self.weight, self.inputs = name, entry.weight, inputs
        self.size, self.config = sum(each.size for each in inputs), run.config.for_source(entry)
        self.names_columns = bool(entry.own.keys() & {"columns", "prompt_template"})
        config, has_several = self.config, (len(inputs) if self.names_columns else files) > 1
        try:
            shapes = Shapes(config, has_several=has_several)
        except ColumnsError as error:
            raise ColumnsError(f"{name}: {error}" if self.names_columns else str(error)) from None
        encoder = run.with_system(config.system_prompt)
        self.tokenising = SourceEncoder(encoder, config, shapes)
        has_documents = any(isinstance(f, DataFile) and f.format in DOCUMENTS for f in inputs)
        self.kind = config.model_dump(include=set(READ_BY)), has_documents
        self.recipe = [
            run.fingerprint,
            config.model_dump(include={*READ_BY, "max_length", "encoding", "objective"}),
            # A question names its file, so it does not outlast a renaming as the tokens do.
            [config.generates and each.name for each in inputs],
            [config.rewards_read_columns, bool(config.labels), has_several, config.is_on_policy],
            self.tokenising.judges,
        ]


def open_sources(
    config: Settings, tokenizer: PreTrainedTokenizerBase, notes: list[str], tools: Schemas
) -> list[list[Source]]:
    """Return those of `data`, and those of `eval_data` if it is set."""
    is_text = config.objective_settings.example == "sequence"
    groups = [
        [(each, find_inputs(key, each.path, notes, with_documents=is_text)) for each in entries]
        for key in DATA_KEYS
        if (entries := sources_in(getattr(config, key)))
    ]
    encoder = Encoder(tokenizer, config, tools)
    files = sum(len(inputs) for group in groups for _, inputs in group)
    opened: list[list[Source]] = []
    for group in groups:
        seen, sources = Counter[str](), []
        for entry, inputs in group:
            seen[entry.path] += 1
            name = entry.path + (f" ({seen[entry.path]})" if seen[entry.path] > 1 else "")
            sources.append(Source(name, entry, inputs, encoder, files))
        opened.append(sources)
    return opened


def write_examples(
    sources: Sequence[Source], folder: Path, on_bytes: Callable[[int], None]
) -> CacheManifest:
    """Fill an entry of the cache. `on_bytes` is told how many of the files' bytes are read."""
    reports, done = [], 0
    inputs = [(source.tokenising, each) for source in sources for each in source.inputs]
    with PackedWriter(folder) as writer:
        for tokenising, each in inputs:
            reports.append(tokenising.write(each, writer, lambda: on_bytes(done + each.position)))  # noqa: B023
            done += each.size
    if not writer.examples:
        notes = zip(inputs, reports, strict=True)
        reasons = [f"{each.name}: {n[:300]}" for (_, each), report in notes for n in report.notes]
        remedy = "Raise max_length." if "max_length" in "".join(reasons) else "Check the file."
        raise DataError("\n".join([f"There is nothing to train on. {remedy}", *reasons[:10]]))
    return CacheManifest(
        examples=writer.examples,
        tokens=writer.tokens,
        sha256=writer.sha256,
        inputs=reports,
        lengths=sum((source.tokenising.lengths for source in sources), Counter[int]()),
    )


def require_named_columns(sources: Sequence[Source], reports: Sequence[InputReport]) -> None:
    """Refuse columns or a template that fit none of their files. Each report has its source."""
    fits: dict[Source | None, list[tuple[Source, bool]]] = defaultdict(list)
    for source, report in zip(sources, reports, strict=True):
        if report.has_named_columns is not None:
            fits[source if source.names_columns else None].append(
                (source, report.has_named_columns)
            )
    for owner, found in fits.items():
        if not any(is_named for _, is_named in found):
            config = found[0][0].config
            columns = ", ".join(config.columns.model_dump(exclude_none=True).values())
            named = [f"columns names {columns}"] if columns else []
            if config.prompt_template:
                slots = ", ".join(PromptTemplate(config.prompt_template).columns)
                named.append(f"prompt_template names {slots}")
            where = f"{owner.name}: " if owner else ""
            raise ColumnsError(
                f"{where}{' and '.join(named)}, and none of the files has that. Check it."
            )


def can_read(file: Input, config: Settings) -> bool:
    """Say whether these settings find their columns in the file. Only its start is read."""
    try:
        reading = ReadContext(
            file.name, Notes(), (shapes := Shapes(config)).is_header, config.encoding
        )
        if not isinstance(file, DataFile) or file.holds_rows(reading):
            next(read_rows(file.records(reading), shapes, reading), None)
    except DataError:
        return False
    return True
