"""The user's tools and environment, in the forms that TRL takes, and calling them."""

import asyncio
import inspect
import logging
import random
import re
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np

from cloud_agents.config import Settings
from cloud_agents.config.schema import listed
from cloud_agents.data.conversation import Call
from cloud_agents.errors import ScoreError
from cloud_agents.objectives.score_functions import (
    Function,
    Modules,
    Score,
    explained,
    load_named,
    short_hash,
)
from cloud_agents.system import user_code
from cloud_agents.system.clock import Halt

RESET, REWARD = "reset", "get_reward"
# Signals, SQLite and asyncio say so in a thread, also through a tool that returns its errors.
_WRONG_THREAD = re.compile(
    r"(?is)\W*error.*(only works in main thread|created in a thread|no current event loop in)"
)

log = logging.getLogger(__name__)


class BeginAgainError(Exception):
    """The environments lack the state that their episodes have come to, so those begin anew."""


def error_result(text: str) -> str:
    return str({"error": text})


class Toolbox:
    """A toolbox has all that a model may call: functions, and an environment's public methods.

    `source` changes whenever their code does. `timeouts` counts the calls that were given up.
    """

    def __init__(self, config: Settings, given: Mapping[str, Function], modules: Modules) -> None:
        settings, self._timeout = config.grpo, config.reward_timeout
        self.max_rounds, self.timeouts = settings.max_tool_rounds, 0
        named = [
            load_named("grpo.tools", text, given, modules, "FILE.py:FUNCTION")
            for text in listed(settings.tools)
        ]
        tools = [function for _, function, _ in named]
        self.environment: Any = None
        self._instances: dict[int, Any] = {}
        if text := settings.environment:
            named.append(load_named("grpo.environment", text, given, modules, "FILE.py:CLASS"))
            self._factory = factory = named[-1][1]
            self.environment = factory if inspect.isclass(factory) else self._class_of(text)
        self._methods = _methods_of(self.environment) if self.environment else {}
        self.schemas = [_schema(each) for each in (*tools, *self._methods.values())]
        names = [schema["function"]["name"] for schema in self.schemas]
        if twice := {name for name in names if names.count(name) > 1}:
            raise ScoreError(f"grpo.tools: two tools are called {min(twice)}. Rename one.")
        self._functions = dict(zip(names, tools, strict=False))
        self.source = short_hash("".join(source for _, _, source in named))
        self._on_the_main_thread: set[str] = set()

    def _class_of(self, factory: str) -> type:
        try:
            return type(self._instance(0))
        except Exception as error:
            raise ScoreError(f"grpo.environment: {factory} raised {explained(error)}") from None

    def _instance(self, number: int) -> Any:
        if number not in self._instances:
            with _seeded(number):  # A resumed run builds it at another step.
                self._instances[number] = self._factory()
        return self._instances[number]

    @property
    def rewards(self) -> list[Score]:
        """Return the environment's own, which has the name of its class."""
        if not hasattr(self.environment, REWARD):
            return []

        async def awaited(environments: Sequence[Any]) -> list[float]:
            return list(await asyncio.gather(*(each.get_reward() for each in environments)))

        def plain(environments: Sequence[Any]) -> list[float]:
            return [each.get_reward() for each in environments]

        is_async = inspect.iscoroutinefunction(self.environment.get_reward)
        return [Score(self.environment.__name__, awaited if is_async else plain, self.source)]

    def reset(
        self, number: int, row: Mapping[str, Any], seed: int, place: str, halt: Halt
    ) -> tuple[Any, str]:
        """Return an episode's environment and its first observation. Each `number` is built once.

        Its draws from the global generators follow from the seed, so that a resume repeats them.
        """
        with _seeded(seed):
            found = self._on_this_thread(lambda: self._instance(number).reset(**row), halt)
        if error := found.exception():
            is_late = isinstance(error, user_code.Interrupted)
            did = (
                f"did not return within {self._timeout:g} s"
                if is_late
                else f"raised {explained(error)}"
            )
            raise ScoreError(
                f"{self.environment.__name__}.{RESET} {did} for {place}.\n"
                "Fix it, and run the same command again."
            )
        return self._instances[number], "" if found.result() is None else _as_text(found.result())

    def results(self, turns: Sequence[tuple[Any, Sequence[Call]]], halt: Halt) -> list[list[str]]:
        """Run each turn's calls on its environment. Only one environment's wait for each other."""
        waves: dict[int, list[tuple[int, int]]] = {}
        for turn, (_, calls) in enumerate(turns):
            wave = 0
            for index, call in enumerate(calls):
                is_method = call.name in self._methods
                waves.setdefault(wave if is_method else 0, []).append((turn, index))
                wave += is_method
        results = [[""] * len(calls) for _, calls in turns]
        for places in waves.values():
            found = self._side_by_side([(turns[t][0], turns[t][1][i]) for t, i in places], halt)
            for (turn, index), result in zip(places, found, strict=True):
                results[turn][index] = result
        return results

    def _side_by_side(self, calls: Sequence[tuple[Any, Call]], halt: Halt) -> Iterator[str]:
        apart = [n for n, (_, c) in enumerate(calls) if c.name not in self._on_the_main_thread]
        functions = [partial(self._call, *calls[number]) for number in apart]
        done = dict(
            zip(apart, user_code.call_side_by_side(functions, self._ending(halt)), strict=True)
        )
        halt.check()
        for number, (environment, call) in enumerate(calls):
            result = self._result(done[number], environment) if number in done else None
            if result is None or _WRONG_THREAD.match(result):
                result = self._in_turn(environment, call, halt)
            yield result

    def _in_turn(self, environment: Any, call: Call, halt: Halt) -> str:
        """Make the call on the main thread, as all of this tool's will be from now on."""
        if call.name not in self._on_the_main_thread:
            log.warning("The tool %s needs the main thread, so its calls take turns.", call.name)
            self._on_the_main_thread.add(call.name)
            if call.name in self._methods:  # It may have changed its state before it failed.
                raise BeginAgainError
        done = self._on_this_thread(partial(self._call, environment, call), halt)
        if _WRONG_THREAD.match(result := self._result(done, environment)):
            raise ScoreError(
                f"the tool {call.name} uses what belongs to another thread: {result:.200}\n"
                "Make that when its file is loaded, or anew in each call."
            )
        return result

    def _call(self, environment: Any, call: Call) -> Any:
        if call.name in self._methods:
            return getattr(environment, call.name)(**call.arguments)
        if call.name in self._functions:
            return self._functions[call.name](**call.arguments)
        raise LookupError(f"Tool {call.name} not found.")

    def _result(self, done: Future[Any], environment: Any) -> str:
        try:
            return _as_text(done.result())
        except user_code.Interrupted:
            self.timeouts += 1
            # The call may yet go on, so no later episode gets its environment.
            self._instances = {n: e for n, e in self._instances.items() if e is not environment}
            return error_result(f"The tool did not return within {self._timeout:g} s.")
        except BaseException as error:
            return error_result(str(error))

    def _on_this_thread(self, function: Callable[[], Any], halt: Halt) -> Future[Any]:
        future: Future[Any] = Future()
        stuck = partial(ScoreError, "a tool or an environment did not return. Fix it.")
        try:
            future.set_result(user_code.call(function, self._ending(halt), stuck))
        except (Exception, SystemExit, user_code.Interrupted) as error:
            halt.check()
            future.set_exception(error)
        return future

    def _ending(self, halt: Halt) -> Callable[[], bool]:
        deadline = time.monotonic() + self._timeout
        return lambda: bool(halt.reason) or time.monotonic() > deadline


def _methods_of(environment: Any) -> dict[str, Function]:
    if not callable(getattr(environment, RESET, None)):
        raise ScoreError(f"grpo.environment must be a class with a method {RESET}(self, **row)")
    members = inspect.getmembers(environment, inspect.isfunction)
    return {n: f for n, f in members if n not in (RESET, REWARD) and not n.startswith("_")}


def _schema(tool: Function) -> dict[str, Any]:
    from transformers.utils.chat_template_utils import get_json_schema

    try:
        return dict(get_json_schema(tool))
    except Exception as error:  # Hints may name anything.
        name = getattr(tool, "__name__", tool)
        raise ScoreError(
            f"the tool {name} cannot be described to the model: {error}\n"
            'Give it type hints, and a docstring that has each argument under "Args:".'
        ) from None


def _as_text(found: object) -> str:
    """Return what the model sees. A list of text blocks is its texts."""
    blocks: list[Any] = found if isinstance(found, list) and found else [None]
    if all(isinstance(block, dict) and block.get("type") == "text" for block in blocks):
        found = "".join(str(block.get("text", "")) for block in blocks)
    return str(found).encode(errors="replace").decode()


@contextmanager
def _seeded(seed: int) -> Iterator[None]:
    before = random.getstate(), np.random.get_state()
    random.seed(seed)
    np.random.seed(seed)
    try:
        yield
    finally:
        random.setstate(before[0])
        np.random.set_state(before[1])
