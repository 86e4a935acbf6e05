"""Loading the functions that judge answers: built in, in a user's file, or given by a program."""

import ast
import hashlib
import importlib.util
import inspect
import re
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from importlib.machinery import PathFinder
from itertools import product
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from cloud_agents import scores as built_in
from cloud_agents.errors import ScoreError
from cloud_agents.scores.parsers import READINGS, AnswerParser, Completion, text_of

Function = Callable[..., Any]
Modules = dict[Path, ModuleType]

BUILT_IN_VERSION = 2  # Raise it when one of them would judge an answer in another way.
KINDS = "exact, number, json, regex:PATTERN or FILE.py:FUNCTION"
LIBRARIES = (str(Path(__file__).parents[1]), sys.prefix, sys.base_prefix, "<frozen")
IN_A_FILE = re.compile(r"(?!regex:)(?P<file>.+\.py):(?P<name>\w+)")


class Score(NamedTuple):
    """A score's function has TRL's form. One that compares with a reference has its `reading`.

    `source` changes whenever the function does, or a module of the user's that it imports.
    """

    name: str
    function: Function
    source: str
    reading: AnswerParser | None = None


def load_scores(
    setting: str,
    texts: Sequence[str],
    given: Mapping[str, Function],
    modules: Modules | None = None,
) -> list[Score]:
    """Return the scores that a setting names. A program may have `given` functions by name.

    A file that is among the `modules` is not run again.
    """
    modules = {} if modules is None else modules
    scores = {text: _load(setting, text, given, modules) for text in texts}
    names = [score.name for score in scores.values()]
    return [
        score._replace(name=text) if names.count(score.name) > 1 else score
        for text, score in scores.items()
    ]


def explained(error: BaseException) -> str:
    """Return the error with the last line of the user's own code that it passed through."""
    frames = traceback.extract_tb(error.__traceback__)
    own = [frame for frame in frames if not frame.filename.startswith(LIBRARIES)]
    place = f" ({own[-1].filename}, line {own[-1].lineno})" if own else ""
    return f"{type(error).__name__}: {error}{place}"


def _matches(pattern: re.Pattern[str], completions: Sequence[Completion]) -> list[float]:
    return [float(bool(pattern.search(text_of(each)))) for each in completions]


def _load(setting: str, text: str, given: Mapping[str, Function], modules: Modules) -> Score:
    if text in READINGS and text not in given:
        return Score(text, getattr(built_in, text), f"{text} {BUILT_IN_VERSION}", READINGS[text])
    if text.startswith("regex:"):
        try:
            pattern = re.compile(text.removeprefix("regex:"))
        except re.error as error:
            raise ScoreError(f"{setting}: {text} is no regular expression: {error}") from None
        return Score(text, partial(_matches, pattern), text)
    return Score(*load_named(setting, text, given, modules, KINDS))


def load_named(
    setting: str, text: str, given: Mapping[str, Function], modules: Modules, kinds: str
) -> tuple[str, Function, str]:
    """Return the name, the object and the source's hash of a user's function or class."""
    if text in given:
        return text, given[text], short_hash(_source_of(given[text]))
    if not (found := IN_A_FILE.fullmatch(text)):
        raise ScoreError(
            f'{setting}: "{text}" is not {kinds}. Write several as [a, b]. '
            "A function that a program gave to the run must be given again."
        )
    path = Path(found["file"]).expanduser().resolve()
    if not path.is_file():
        raise ScoreError(f"{setting}: {found['file']} does not exist")
    if path not in modules:
        modules[path] = _run(setting, path)
    if not callable(function := getattr(modules[path], found["name"], None)):
        raise ScoreError(f"{setting}: {found['file']} has no function {found['name']}")
    return found["name"], function, short_hash(found["name"] + "".join(_sources(path, set())))


def _run(setting: str, path: Path) -> ModuleType:
    """Run the file as it is now, and not from a cache. It may import the modules beside it."""
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))
    # A process that it spawns imports it by name, so it has its own unless another has that.
    found, taken = PathFinder.find_spec(path.stem), sys.modules.get(path.stem)
    is_free = found and found.origin == str(path) and not (taken and taken.__spec__)
    module = ModuleType(path.stem if is_free else f"cloud_agents_scores_{short_hash(str(path))}")
    module.__file__, sys.modules[module.__name__] = str(path), module
    try:
        exec(compile(path.read_bytes(), path, "exec"), vars(module))
    except (Exception, SystemExit) as error:
        raise ScoreError(f"{setting}: cannot load {path}: {explained(error)}") from None
    return module


def _sources(path: Path, seen: set[Path]) -> Iterator[str]:
    """Yield a file's text, and that of the user's own modules which it imports at any place."""
    seen.add(path)
    yield (text := importlib.util.decode_source(path.read_bytes()))
    for node in ast.walk(ast.parse(text)):
        if not isinstance(node, ast.Import | ast.ImportFrom):
            continue
        package, level = getattr(node, "module", None) or "", getattr(node, "level", 0)
        roots = [path.parents[level - 1]] if level else map(Path, sys.path)
        for alias, root in product(node.names, roots):
            for part in filter(None, f"{package}.{alias.name}".split(".")):
                for file in (root / f"{part}.py", (root := root / part) / "__init__.py"):
                    is_own = not str(file.absolute()).startswith(LIBRARIES)
                    if is_own and file.is_file() and file.resolve() not in seen:
                        with suppress(SyntaxError, UnicodeError):  # Its import may be optional.
                            yield from _sources(file.resolve(), seen)


def _source_of(function: Function) -> str:
    """Return its text, with the modules of the user's that its file imports."""
    if inspect.isclass(function):
        methods = inspect.getmembers(function, inspect.isfunction)
        return "".join(name + _source_of(method) for name, method in methods)
    try:
        text, path = inspect.getsource(function), Path(inspect.getfile(function)).resolve()
        return "".join([text, *(list(_sources(path, set()))[1:] if path.is_file() else ())])
    except (OSError, TypeError):  # It was typed at a prompt, or is an object.
        if not (code := getattr(function, "__code__", None)):
            return type(function).__qualname__
        constants = [each for each in code.co_consts if isinstance(each, str | int | float)]
        return f"{code.co_code.hex()} {code.co_names} {constants}"


def short_hash(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]
