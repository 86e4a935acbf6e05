"""Reading a file to evaluate on or to answer, as the run read the rows that are most like it."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from cloud_agents.config import Settings
from cloud_agents.config.data_sources import DATA_KEYS, READ_BY, Data, DataSource, sources_in
from cloud_agents.data import Corpus, prepare
from cloud_agents.data.conversation import Schemas
from cloud_agents.data.inputs import Input, find_inputs
from cloud_agents.data.sources import can_read
from cloud_agents.inference.model import InferenceModel

# It turns a way in which the run has read rows into one to try on the file.
Adaptation = Callable[[Settings], Settings]


def read_all(
    opened: InferenceModel, data: Data, adaptations: Sequence[Adaptation], tools: Schemas
) -> tuple[Settings, Corpus]:
    """Hold out all these rows, under the first adaptation that finds the columns of each file."""
    entries = [
        (entry, find_inputs("data", entry.path, [], with_documents=True))
        for entry in sources_in(data)
    ]

    def chosen(adapt: Adaptation, entry: DataSource, file: Input) -> tuple[Settings, bool]:
        ways = [adapt(way).for_source(entry) for way in _ways(opened, file)]
        return next(((way, True) for way in ways if can_read(file, way)), (ways[0], False))

    tries = [
        [[chosen(adapt, entry, file) for file in files] for entry, files in entries]
        for adapt in adaptations
    ]
    found = max(tries, key=lambda each: sum(fits for own in each for _, fits in own))
    sources = []
    for (entry, files), own in zip(entries, found, strict=True):
        each = [way.model_dump(include=set(READ_BY)) for way, _ in own]
        paths = [entry.path] if each.count(each[0]) == len(each) else [file.name for file in files]
        for path, settings in zip(paths, each, strict=False):
            given = {k: v for k, v in settings.items() if v or k != "system_prompt"}
            sources.append(DataSource(path=path, **given))
    config = found[0][0][0]
    whole = {"data": sources, "eval_data": None, "eval_fraction": 0}
    whole_run = config.model_copy(update=whole | {"system_prompt": opened.config.system_prompt})
    corpus = prepare(whole_run, opened.tokenizer, vocab_size=opened.source.vocab_size, tools=tools)
    return config, replace(corpus, held_out=corpus.train)


def _ways(opened: InferenceModel, file: Input) -> Iterator[Settings]:
    """Yield the run's ways to read rows, the likeliest for this file first."""
    config, path = opened.config, Path(file.name).resolve()
    sources = [each for key in reversed(DATA_KEYS) for each in sources_in(getattr(config, key))]

    def has_it(source: DataSource) -> bool:
        own = Path(source.path).resolve()
        return own == path or own in path.parents or path.match(source.path)

    ways = [config.for_source(source) for source in sources if has_it(source)]
    ways += [config.for_prompts] if config.for_prompts.prompt_template else []
    for way in (*ways, *map(config.for_source, sources), config):
        yield way.model_copy(update=opened.overrides)
