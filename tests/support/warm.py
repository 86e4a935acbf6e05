"""A command as a fork of a process that has already spent its seconds on importing torch."""

import multiprocessing
import os
import sys

import psutil

from cloud_agents.cli.entry import main
from cloud_agents.launch.ray_actor import SLOW_IMPORTS

FORKS = multiprocessing.get_context("forkserver")
FORKS.set_forkserver_preload(SLOW_IMPORTS)


def _run(arguments, log, environment, prepare):
    for stream in (sys.stdout, sys.stderr):
        os.dup2(os.open(log, os.O_WRONLY | os.O_APPEND), stream.fileno())
        stream.reconfigure(line_buffering=True)
    os.environ.clear()
    os.environ.update(environment)
    if prepare:
        prepare()
    main(arguments)


class WarmProcess(psutil.Process):
    """`prepare` is called in the new process, before the command."""

    def __init__(self, arguments, log, env=None, prepare=None):
        log.touch()
        environment = dict(env or os.environ)
        self._fork = FORKS.Process(target=_run, args=(arguments, log, environment, prepare))
        self._fork.start()
        super().__init__(self._fork.pid)

    def wait(self, timeout=None):
        self._fork.join(timeout)
        if self._fork.exitcode is None:
            raise psutil.TimeoutExpired(timeout, self.pid)
        return self._fork.exitcode
