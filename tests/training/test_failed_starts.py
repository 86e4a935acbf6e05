"""A start that fails, for whatever reason, leaves the checkpoints and metrics as they were."""

import errno
import itertools
import logging
import os
import re
import sys

import pytest
import torch

from cloud_agents.errors import CloudAgentsError, DamagedError, DiskError, StoppedError
from tests.support.lab import wait_until

pytestmark = pytest.mark.two_jobs

FILE_EVENTS = ("open", "os.listdir", "os.scandir", "os.mkdir", "os.rename", "os.remove", "os.link")


class Saboteur:
    """Fails one of the operations on files under a folder. An audit hook can never be removed."""

    def __init__(self):
        self.folder, self.struck = None, None
        sys.addaudithook(self._update)

    def arm(self, folder, number):
        self.struck, self._left, self.folder = None, itertools.count(number, -1), str(folder)

    def operation(self, what):
        if self.folder and next(self._left) == 0:
            self.struck = what
            number = errno.EACCES if "dir" in what else errno.EIO
            raise OSError(number, os.strerror(number))

    def _update(self, event, arguments):
        if self.folder and event in FILE_EVENTS and str(arguments[0]).startswith(self.folder):
            self.operation(f"{event} {arguments[0]}")


@pytest.fixture
def stopped(lab):
    """A run that went on for a step after its last checkpoint, and what must stay of it."""

    def contents():
        paths = [lab.output / "metrics.jsonl", *(lab.output / "checkpoints").iterdir()]
        return {path.name: path.read_bytes() for path in paths}

    lab.train_until(6, save_steps=1)
    (lab.output / "checkpoints/checkpoint_step_6.pt").unlink()
    before = contents()
    yield lambda: contents() == before


def test_each_file_operation_of_a_resume_may_fail(lab, calm, stopped, caplog, monkeypatch):
    caplog.set_level(logging.INFO)
    saboteur, fsync, failures = Saboteur(), os.fsync, 0
    monkeypatch.setattr(os, "fsync", lambda file: saboteur.operation("fsync") or fsync(file))
    for number in itertools.count():
        caplog.clear()
        saboteur.arm(lab.output, number)
        run = lab.start()
        wait_until(lambda run=run: run.done() or "Waiting for an agent" in caplog.text)
        saboteur.folder = None
        run.coordinator.stop()
        error = run.exception(60)
        assert isinstance(error, CloudAgentsError) and stopped(), saboteur.struck
        if not isinstance(error, StoppedError):
            failures += 1
            assert re.search("again|Choose|choose|may not read", str(error)), saboteur.struck
        if not saboteur.struck:
            break
    assert failures > 20
    lab.add_agent()
    assert lab.train()["weights_sha256"] == calm["weights_sha256"]
    assert lab.losses() == calm["losses"]


@pytest.mark.parametrize(
    "error", [RuntimeError("unable to mmap: Cannot allocate memory (12)"), MemoryError()]
)
def test_a_lack_of_address_space_is_no_damage(lab, stopped, monkeypatch, error):
    def load(*_, **__):
        raise error

    monkeypatch.setattr(torch, "load", load)
    with pytest.raises(DiskError, match="shows no damage"):
        lab.train()
    assert stopped()


def test_a_damaged_checkpoint_that_the_user_then_removes_does_not_stop_the_run(
    lab, stopped, calm, caplog
):
    (path := lab.output / "checkpoints/checkpoint_step_5.pt").write_bytes(b"PK")
    run = lab.start()
    wait_until(lambda: "Going back to the checkpoint before it" in caplog.text)
    path.unlink()
    lab.add_agent()
    assert run.result(120)["weights_sha256"] == calm["weights_sha256"]


def test_a_run_whose_agents_fail_it_keeps_the_metrics_after_its_checkpoint(lab, stopped):
    lab.add_agent(meddle=lambda job, compute: 1 / 0)
    with pytest.raises(CloudAgentsError, match="failed 3 times"):
        lab.train()
    assert stopped()


@pytest.mark.parametrize(
    "damage", [lambda data: data[:999], lambda data: data.replace(b"loss", b"lost")]
)
def test_a_run_whose_checkpoints_are_all_damaged_is_refused(lab, stopped, damage):
    files = [lab.output / "metrics.jsonl", *sorted((lab.output / "checkpoints").iterdir())]
    for path in files[1:]:
        path.write_bytes(damage(path.read_bytes()))
    before = [path.read_bytes() for path in files]
    with pytest.raises(DamagedError, match=r"every checkpoint .* start anew"):
        lab.train()
    assert [path.read_bytes() for path in files] == before
