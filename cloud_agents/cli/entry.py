"""From the command line to a command, and from how it ended to a message and an exit status."""

import importlib
import io
import os
import sys
from argparse import Namespace
from collections.abc import Sequence
from contextlib import suppress
from typing import NoReturn

from cloud_agents.cli.parser import JOIN, build_parser
from cloud_agents.errors import CloudAgentsError, InputError, StoppedError, explaining_the_system
from cloud_agents.system import machine, user_code
from cloud_agents.system.libraries import quieten
from cloud_agents.system.signals import on_stop_signals

WITH_TORCH = {"train", "sweep", "agent", "evaluate", "generate", "chat", "export", "audit"}


class Interrupt(KeyboardInterrupt):
    """A signal at a moment when there is nothing to save. No `except Exception` swallows it."""

    def __init__(self, number: int) -> None:
        self.number = number


def interrupt(number: int) -> NoReturn:
    raise Interrupt(number)


def main(argv: Sequence[str] | None = None) -> NoReturn:
    if argv is None:
        _hide_token()
        if sys.argv[1:2] == ["agent"] and (heap := machine.compact_heap_environment()):
            os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], os.environ | heap)
    quieten()
    user_code.abandon = _exit_with
    on_stop_signals(interrupt)
    if isinstance(sys.stdout, io.TextIOWrapper):  # Its encoding may lack a letter of the user's.
        sys.stdout.reconfigure(errors="backslashreplace")
    status = 1
    with suppress(OSError):  # The reader, such as `head`, has seen enough, or the terminal is gone.
        status = execute(sys.argv[1:] if argv is None else argv)
        for stream in (sys.stdout, sys.stderr):
            stream.flush()
    # All is saved and closed. An orderly exit would abort if a thread were still inside torch.
    os._exit(status)


def execute(argv: Sequence[str]) -> int:
    arguments = _parse(argv)
    try:
        with explaining_the_system():
            if arguments.command in WITH_TORCH:
                machine.require_address_space()
            command = importlib.import_module(f"cloud_agents.cli.{arguments.command}")
            return int(command.run(arguments) or 0)
    except Interrupt as signalled:
        can_resume = arguments.command == "evaluate" or getattr(arguments, "file", None)
        _say("Stopped. Run the same command to resume." if can_resume else "Stopped.")
        return 128 + signalled.number
    except StoppedError as error:
        can_resume = arguments.command in ("train", "sweep")
        _say("Stopped. Run the same command to resume." if can_resume else "Stopped.")
        return error.exit_status
    except CloudAgentsError as error:
        _say(f"error: {error}")
        return error.exit_status


def _exit_with(error: Exception) -> None:
    _say(f"error: {error}")
    os._exit(InputError.exit_status)


def _hide_token() -> None:
    """Start again with the token in the environment, since every user can see the arguments."""
    for index, word in enumerate(sys.orig_argv):
        token = word.removeprefix("--join=")
        is_given = token != word or sys.orig_argv[index - 1] == "--join"
        if is_given and token.lstrip().startswith(("ca1.", "ca2.")) and os.name == "posix":
            words = [
                *sys.orig_argv[1:index],
                word.replace(token, f"${JOIN}"),
                *sys.orig_argv[index + 1 :],
            ]
            os.execve(sys.executable, [sys.executable, *words], os.environ | {JOIN: token})


def _parse(argv: Sequence[str]) -> Namespace:
    parser, commands = build_parser()
    if not argv or argv[0] not in commands:
        return parser.parse_args(argv or ["--help"])
    # This way a key=value may come before a flag or after it.
    return commands[argv[0]].parse_intermixed_args(argv[1:], Namespace(command=argv[0]))


def _say(text: str) -> None:
    from cloud_agents.reporting.console import plain

    with suppress(OSError):  # Nobody may be left to read it.
        print(plain(text), file=sys.stderr)
