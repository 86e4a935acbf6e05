"""Calling a user's function as its author expects, and getting out of it if it does not return.

Such code may set a signal's handler, so it runs on the main thread wherever that is ours to use.
Coroutines may share locks and clients between calls, so they all run on one event loop.
"""

import asyncio
import ctypes
import inspect
import logging
import signal
import threading
from collections.abc import Awaitable, Callable, Iterator, Sequence
from concurrent.futures import Future, InvalidStateError, wait
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import cache
from typing import Any

CHECK_SECONDS = 0.5
STUCK_SECONDS = 5.0  # A function that outlasts its interruptions by so long will never end.

log = logging.getLogger(__name__)

_ON_MAIN_THREAD = ContextVar[Callable[[Callable[[], None]], object] | None]("main", default=None)
_STARTING = threading.Lock()


class Interrupted(BaseException):
    """This is raised inside the user's function, where no `except Exception` catches it."""


def abandon(error: Exception) -> None:
    """Tell of a main thread that is lost. A command replaces this with its own exit."""
    log.error("%s\nThe function does not let itself be interrupted, so end this process.", error)


def call(
    function: Callable[[], Any],
    should_end: Callable[[], bool],
    if_stuck: Callable[[], Exception],
) -> Any:
    """Return the function's result, awaited if need be. Raise `Interrupted` once it `should_end`.

    If it then goes on all the same, `if_stuck` is called in another thread, and gives the error.
    """
    if _is_interruptible():
        with _interrupting(should_end, if_stuck), _without_a_running_loop():
            found = function()
    else:
        found = _result(_start_on_another_thread(function, should_end, if_stuck), should_end)
    return _awaited(found, should_end) if inspect.isawaitable(found) else found


def call_side_by_side(
    functions: Sequence[Callable[[], Any]], should_end: Callable[[], bool]
) -> list[Future[Any]]:
    """Give each a thread, and wait. One that is not done once they `should_end` is interrupted."""
    futures: list[Future[Any]] = [Future() for _ in functions]

    def work(function: Callable[[], Any], future: Future[Any]) -> None:
        with suppress(Interrupted, InvalidStateError):
            try:
                found = function()
                future.set_result(
                    _awaited(found, future.done) if inspect.isawaitable(found) else found
                )
            except BaseException as error:
                future.set_exception(error)

    pairs = zip(functions, futures, strict=True)
    threads = [threading.Thread(target=work, args=p, name="user code", daemon=True) for p in pairs]
    for thread in threads:
        thread.start()
    while wait(futures, CHECK_SECONDS).not_done and not should_end():
        pass
    for thread, future in zip(threads, futures, strict=True):
        with suppress(InvalidStateError):
            future.set_exception(Interrupted())
            # A loop that never ends would otherwise slow this process for good.
            ident, kind = ctypes.c_ulong(thread.ident or 0), ctypes.py_object(Interrupted)
            ctypes.pythonapi.PyThreadState_SetAsyncExc(ident, kind)
    return futures


@contextmanager
def offering_this_thread() -> Iterator[None]:
    """Have the tasks that a coroutine starts in this block send user code back to its thread."""
    start = asyncio.get_running_loop().call_soon_threadsafe
    token = _ON_MAIN_THREAD.set(start if _is_interruptible() else None)
    try:
        yield
    finally:
        _ON_MAIN_THREAD.reset(token)


def _is_interruptible() -> bool:
    return threading.current_thread() is threading.main_thread() and hasattr(signal, "setitimer")


@contextmanager
def _interrupting(
    should_end: Callable[[], bool], if_stuck: Callable[[], Exception]
) -> Iterator[None]:
    """Interrupt by a signal that user code leaves alone, unlike SIGALRM.

    A thread sends it to a function that waits. A timer of the processor's time sends it to one
    that lets no thread run, such as a regular expression.
    """
    ended, main, is_inside = threading.Event(), threading.get_ident(), True

    def on_signal(*_: object) -> None:
        if is_inside and should_end():
            raise Interrupted

    def watch() -> None:
        overdue = 0.0
        while overdue < STUCK_SECONDS:
            if ended.wait(CHECK_SECONDS):
                return
            if should_end():
                overdue += CHECK_SECONDS
                signal.pthread_kill(main, signal.SIGVTALRM)
        abandon(if_stuck())

    watcher = threading.Thread(target=watch, name="user code", daemon=True)
    before = signal.signal(signal.SIGVTALRM, on_signal)
    watcher.start()
    try:
        signal.setitimer(signal.ITIMER_VIRTUAL, CHECK_SECONDS, CHECK_SECONDS)
        yield
    finally:
        is_inside = False
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        ended.set()
        watcher.join()
        # A last signal may be on its way, and by default it would end the process.
        signal.signal(signal.SIGVTALRM, before or signal.SIG_IGN)


@contextmanager
def _without_a_running_loop() -> Iterator[None]:
    """Hide the loop that a notebook's cell runs in, since it would forbid `asyncio.run`."""
    running = asyncio._get_running_loop()
    asyncio._set_running_loop(None)
    try:
        yield
    finally:
        asyncio._set_running_loop(running)
        if running:
            asyncio.set_event_loop(running)


def _start_on_another_thread(
    function: Callable[[], Any], should_end: Callable[[], bool], if_stuck: Callable[[], Exception]
) -> Future[Any]:
    """Start it on the main thread if that is offered, or else on one that can be left behind."""
    future: Future[Any] = Future()

    def work() -> None:
        try:
            is_main = _is_interruptible()
            future.set_result(call(function, should_end, if_stuck) if is_main else function())
        except BaseException as error:
            future.set_exception(error)

    if start := _ON_MAIN_THREAD.get():
        start(work)
    else:
        threading.Thread(target=work, name="user code", daemon=True).start()
    return future


def _result(future: Future[Any], should_end: Callable[[], bool]) -> Any:
    while not wait([future], CHECK_SECONDS).done:
        if should_end():
            raise Interrupted
    return future.result()


def _awaited(pending: Awaitable[Any], should_end: Callable[[], bool]) -> Any:
    async def finish() -> Any:
        try:
            return await pending
        except SystemExit as error:  # It would end the loop.
            raise RuntimeError(f"it called exit({error})") from error

    with _STARTING:
        loop = _event_loop()
    future = asyncio.run_coroutine_threadsafe(finish(), loop)
    try:
        return _result(future, should_end)
    except Interrupted:
        future.cancel()
        probe = asyncio.run_coroutine_threadsafe(asyncio.sleep(0), loop)
        if not wait([probe], CHECK_SECONDS).done:  # It blocks the loop, so we need another.
            _event_loop.cache_clear()
        raise


@cache
def _event_loop() -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="user code", daemon=True).start()
    return loop
