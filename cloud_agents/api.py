"""The package's functions. Each takes any setting as a keyword, and a YAML file as `config`."""

import filecmp
import hashlib
import json
import signal
import tempfile
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from difflib import get_close_matches
from pathlib import Path
from types import FrameType
from typing import Any, Literal, overload

from cloud_agents.config import Settings, load_settings
from cloud_agents.config.data_sources import DataSource
from cloud_agents.config.loader import ConfigSource
from cloud_agents.coordinator import Coordinator
from cloud_agents.errors import DataError, StoppedError, explaining_the_system
from cloud_agents.launch.running import announced
from cloud_agents.reporting.console import display
from cloud_agents.system.files import ROWS, partial_in, temporary
from cloud_agents.system.libraries import quieten
from cloud_agents.system.ownership import numbered

Metrics = dict[str, Any]
Data = str | Path | Iterable[str | Path | Mapping[str, Any]]
Function = Callable[..., Any]
Scores = str | Function | Sequence[str | Function]
Prompt = str | Mapping[str, Any] | list[dict[str, Any]]


def train(
    config: ConfigSource = None,
    *,
    data: Data | None = None,
    eval_data: Data | None = None,
    rewards: Scores | None = None,
    scores: Scores | None = None,
    tools: Scores | None = None,
    environment: str | type | None = None,
    callback: Callable[[Metrics], object] | None = None,
    on_evaluation: Callable[[Metrics], object] | None = None,
    **settings: Any,
) -> dict[str, Any]:
    """Train or resume a run, and return its summary. An interrupt saves it.

    Data may be files, a list of rows or a `datasets.Dataset`. Rewards, scores and tools may be
    functions, and the environment a class.
    `callback` gets each step's line of `metrics.jsonl`, and `on_evaluation` each evaluation's.
    """

    def tell(line: Metrics) -> None:
        if listener := on_evaluation if "eval_loss" in line else callback:
            listener(line)

    functions: dict[str, Function] = {}
    settings |= _named(functions, tools, environment, rewards=rewards, scores=scores)
    root = _settings(config, settings).output_dir
    for key, given in {"data": data, "eval_data": eval_data}.items():
        settings |= {} if given is None else {key: _as_files(given, root)}
    coordinator = Coordinator(_settings(config, settings), functions=functions, callbacks=[tell])
    with announced(root, is_command=False), _saving_on_interrupt(coordinator):
        return coordinator.train()


def evaluate(
    data: Data | None = None,
    *,
    config: ConfigSource = None,
    checkpoint: str | int = "last",
    rewards: Scores | None = None,
    scores: Scores | None = None,
    tools: Scores | None = None,
    environment: str | type | None = None,
    **settings: Any,
) -> dict[str, Any]:
    """Measure a checkpoint on these rows, or on those held out. 0 is the model before training.

    It returns `step`, `examples`, `eval_loss`, the mean `scores`, and with scores the `answers`.
    """
    functions: dict[str, Function] = {}
    settings |= _named(functions, tools, environment, rewards=rewards, scores=scores)
    given = _settings(config, settings)

    from cloud_agents.engine.devices import choose_device, keeping_torch_state
    from cloud_agents.inference.batches import on_device
    from cloud_agents.inference.evaluation import measure
    from cloud_agents.reporting.evaluations import figures_of

    with explaining_the_system(), display() as shown, tempfile.TemporaryDirectory() as scratch:
        named = None if data is None else _as_files(data, Path(scratch))
        files = load_settings({"eval_data": named}).eval_data
        with keeping_torch_state(device := choose_device(given.agent_device)):
            found = measure(
                given, files, str(checkpoint), on_device(device), shown.computing, functions
            )
    return figures_of(found) | {"answers": [each.as_record() for each in found.evaluation.answers]}


@overload
def generate(prompts: str | Mapping[str, Any], **settings: Any) -> str: ...


@overload
def generate(prompts: list[Prompt], **settings: Any) -> list[str]: ...


def generate(
    prompts: str | Mapping[str, Any] | list[Prompt],
    *,
    config: ConfigSource = None,
    checkpoint: str | int = "last",
    tools: Scores | None = None,
    environment: str | type | None = None,
    **settings: Any,
) -> str | list[str]:
    """Return the greedy answer to a text or a row, or to each of a list of those or of chats."""
    functions: dict[str, Function] = {}
    given = _settings(config, settings | _named(functions, tools, environment))

    from cloud_agents.engine.devices import choose_device, keeping_torch_state
    from cloud_agents.inference.generation import Generator, toolbox_of
    from cloud_agents.inference.model import open_model

    with explaining_the_system(), keeping_torch_state(device := choose_device(given.agent_device)):
        opened = open_model(given, str(checkpoint))
        generator = Generator(opened, device, toolbox=toolbox_of(opened, given, functions))
        each: list[Prompt] = [prompts] if isinstance(prompts, str | Mapping) else prompts
        questions = [generator.question(prompt, f"prompt {n}") for n, prompt in enumerate(each, 1)]
        answers = [answer.text for answer in generator.answers(questions)]
    return answers[0] if isinstance(prompts, str | Mapping) else answers


def export(
    to: str | Path | None = None,
    *,
    config: ConfigSource = None,
    checkpoint: str | int = "last",
    adapter: bool = False,
    gguf: Literal["f16", "q8_0", "q4_0"] | bool = False,
    dtype: str | None = None,
    **settings: Any,
) -> Path:
    """Write a checkpoint as a merged model, an adapter or a GGUF file, and return the folder."""
    given = _settings(config, settings | ({"export_dtype": dtype} if dtype else {}))

    from cloud_agents.inference.export import export_checkpoint, refuse_dtype

    kind = "f16" if gguf is True else gguf or None
    refuse_dtype(dtype, adapter=adapter, gguf=kind)
    with explaining_the_system():
        return export_checkpoint(given, str(checkpoint), to, adapter=adapter, gguf=kind).folder


def _settings(config: ConfigSource, settings: Mapping[str, Any]) -> Settings:
    quieten()
    return load_settings(config, settings)


def _named(
    functions: dict[str, Function],
    tools: Scores | None,
    environment: str | type | None,
    **given: Scores | None,
) -> dict[str, object]:
    """Return the settings, with names in place of the functions, which are put in `functions`."""

    def name_of(score: str | Function) -> str:
        if isinstance(score, str):
            return score
        name = str(getattr(score, "__name__", type(score).__name__)).strip("<>")
        while functions.setdefault(name, score) is not score:
            name += "_"
        return name

    def names_of(some: Scores) -> list[str] | None:
        several = [some] if isinstance(some, str) or callable(some) else some
        return list(map(name_of, several)) or None

    given["grpo.tools"] = tools
    named: dict[str, object] = {k: names_of(some) for k, some in given.items() if some is not None}
    return named | ({"grpo.environment": name_of(environment)} if environment else {})


def _as_files(data: Data, root: Path) -> list[Any]:
    """Return the sources. Rows become a file in `root`, which is named by its content."""
    if isinstance(data, str | Path | Mapping):
        return [data]
    if isinstance(data, list | tuple) and data and _is_source(data[0]):
        return list(data)
    digest, folder = hashlib.sha256(), root / ROWS
    with explaining_the_system():
        folder.mkdir(parents=True, exist_ok=True)
        with temporary(partial_in(folder)) as partial:
            with partial.open("wb") as file:
                for number, row in enumerate(data, 1):
                    digest.update(line := _line(row, number))
                    file.write(line)
            names = numbered(folder / f"rows-{digest.hexdigest()[:12]}.jsonl")
            free = (p for p in names if not p.exists() or filecmp.cmp(p, partial, shallow=False))
            return [str(partial.replace(next(free)))]


def _is_source(entry: object) -> bool:
    """Tell a source from a row, which may have a column called `path` too."""
    if not isinstance(entry, Mapping):
        return isinstance(entry, str | Path)
    known = list(DataSource.model_fields)  # One that is misspelt is refused later, by its name.
    return "path" in entry and all(get_close_matches(str(key), known, 1, 0.75) for key in entry)


def _line(row: object, number: int) -> bytes:
    if not isinstance(row, Mapping):
        raise DataError(f"row {number} is a {type(row).__name__}. Give each row as a dict.")
    text = json.dumps(dict(row), default=lambda v: v.tolist() if hasattr(v, "tolist") else str(v))
    return f"{text}\n".encode()


@contextmanager
def _saving_on_interrupt(coordinator: Coordinator) -> Iterator[None]:
    """Put off a first KeyboardInterrupt, which in mid-step would leave nothing to save."""
    before, heard = signal.getsignal(signal.SIGINT), list[KeyboardInterrupt]()
    if threading.current_thread() is not threading.main_thread() or not callable(before):
        yield
        return

    def on_signal(number: int, frame: FrameType | None) -> None:
        try:
            before(number, frame)
        except KeyboardInterrupt as interrupt:
            if heard or coordinator.loaded is None:
                raise
            heard.append(interrupt)
            coordinator.stop()

    signal.signal(signal.SIGINT, on_signal)
    try:
        yield
    except StoppedError:
        if not heard:
            raise
    finally:
        signal.signal(signal.SIGINT, before)
    if heard:
        raise heard[0]
