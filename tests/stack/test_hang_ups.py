"""A terminal that closes, or a reader that leaves, costs no step."""

import os
import signal
import sys
from functools import partial

import pytest

from cloud_agents.checkpoints.store import CheckpointStore

ENDLESS = {"max_steps": 10**5, "steps_per_epoch": 10**5, "save_steps": 10**5}


def write_to(path):
    sys.stdout = sys.stderr = os.fdopen(os.open(path, os.O_WRONLY), "w")


def hear_hang_ups(then=lambda: None):
    signal.signal(signal.SIGHUP, signal.SIG_DFL)
    then()


@pytest.fixture
def is_saved(lab):
    lab.add_agent()
    return lambda: CheckpointStore(lab.output).peek().state.step == lab.losses()[-1][0]


def test_a_closing_terminal_saves_the_run(lab, spawn, is_saved):
    terminal, its_end = os.openpty()
    on_terminal = partial(hear_hang_ups, partial(write_to, os.ttyname(its_end)))
    run = spawn("train", *lab.command_line(**ENDLESS), prepare=on_terminal)
    run.wait_for_step(lab.output, 2)
    for descriptor in (terminal, its_end):
        os.close(descriptor)
    for _ in range(2):  # The shell sends one, and so does the system.
        run.process.send_signal(signal.SIGHUP)
    assert (run.process.wait(60), is_saved()) == (129, True)


def test_a_reader_that_leaves_saves_the_run(lab, spawn, is_saved, tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    reader = os.open(pipe, os.O_RDONLY | os.O_NONBLOCK)
    run = spawn("train", *lab.command_line(**ENDLESS), prepare=partial(write_to, pipe))
    run.wait_for_step(lab.output, 2)
    os.close(reader)
    assert (run.process.wait(60), is_saved()) == (141, True)


def test_under_nohup_the_run_goes_on(lab, spawn, is_saved):
    nohup = partial(signal.signal, signal.SIGHUP, signal.SIG_IGN)
    run = spawn("train", *lab.command_line(**ENDLESS), prepare=nohup)
    run.wait_for_step(lab.output, 1)
    run.process.send_signal(signal.SIGHUP)
    run.wait_for_step(lab.output, len(lab.losses()) + 3)
    run.process.terminate()
    assert (run.process.wait(60), is_saved()) == (143, True)
