from typing import NamedTuple

import pytest

from cloud_agents.cli.entry import execute


class Ended(NamedTuple):
    status: int
    out: str
    err: str


@pytest.fixture
def command(capsys, monkeypatch):
    """Runs a command in this process, which keeps its own signal handlers and allocator."""
    monkeypatch.setattr("signal.signal", lambda *_: None)
    monkeypatch.setattr("cloud_agents.machine.keep_freed_memory", lambda: None)

    def run(*arguments):
        capsys.readouterr()
        status = execute([str(argument) for argument in arguments])
        return Ended(status, *capsys.readouterr())

    return run
