"""The real commands, as processes."""

import json
import subprocess
import sys
from contextlib import suppress

import psutil

from tests.support.lab import losses, wait_until
from tests.support.processes import alive, alive_and_named
from tests.support.warm import WarmProcess

COMMAND = (sys.executable, "-m", "cloud_agents.cli")


class Launched:
    """A process of the test's own, with its output in a file."""

    def __init__(self, command, log, *, warm=False, **options):
        """A `warm` command is one of ours, given by its arguments alone."""
        self._log, self._seen = log, set()
        words = [str(word) for word in command]
        if warm:
            self.process = WarmProcess(words, log, **options)
        else:
            with log.open("wb") as file:
                self.process = psutil.Popen(words, stdout=file, stderr=subprocess.STDOUT, **options)

    @property
    def log(self):
        return self._log.read_text(errors="replace")

    def family(self, name=""):
        """Its living descendants whose name begins so, also those that it has left behind."""
        with suppress(psutil.NoSuchProcess):
            self._seen |= set(self.process.children(recursive=True))
        return alive_and_named(self._seen, name)

    def wait_until(self, condition):
        def met():
            ended = not alive(self.process)
            value = condition()
            assert value or not ended, f"it ended early:\n{self.log}"
            return value

        return wait_until(met, 240)

    def wait_for_step(self, output, step):
        self.wait_until(lambda: len(losses(output)) >= step)

    def summary(self, output):
        assert self.process.wait(240) == 0, self.log
        return json.loads((output / "summary.json").read_text())

    def close(self):
        for process in [*self.family(), self.process]:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        self.process.wait()
        print(f"{self._log.name} ends with:\n{self.log[-2000:]}")  # Shown if the test failed.
