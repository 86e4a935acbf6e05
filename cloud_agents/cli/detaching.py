"""What `train` and `sweep` share: going on without the terminal, and saving on a signal."""

import codecs
import shlex
import subprocess
import sys
import time
from argparse import Namespace
from pathlib import Path
from typing import BinaryIO

from cloud_agents.cli.entry import Interrupt, interrupt
from cloud_agents.coordinator import Coordinator
from cloud_agents.errors import ConfigError
from cloud_agents.launch.running import running
from cloud_agents.launch.services import program
from cloud_agents.system.ownership import OwnFiles
from cloud_agents.system.signals import HANG_UP, on_stop_signals

LOG = "train.log"


def save_on_signals(coordinator: Coordinator) -> list[int]:
    """Have a signal ask for a checkpoint and a stop. A second one does not wait for it.

    It returns the list that the signals are put in. A closing terminal is no sign of impatience,
    and may send its signal twice.
    """
    heard: list[int] = []

    def stop(number: int) -> None:
        if coordinator.loaded is None or (heard and number != HANG_UP):
            interrupt(number)
        heard.append(number)
        coordinator.stop(number)

    on_stop_signals(stop)
    return heard


def detach(arguments: Namespace, root: Path) -> int:
    """Run the command again in a session of its own. Stay until it has begun, or has failed to."""
    if any(each.has(root) for each in running()):
        raise ConfigError(f"{root} is being trained already. `cloud-agents stop` ends that.")
    config = ["--config", arguments.config] if arguments.config else []
    words = [sys.executable, "-P", "-u", "-m", "cloud_agents.cli", arguments.command]
    root.mkdir(parents=True, exist_ok=True)
    with OwnFiles(root).open_log(root / LOG) as log, Path(log.name).open("rb") as written:
        written.seek(0, 2)
        child = subprocess.Popen(
            [*words, *config, *arguments.overrides],
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
        try:
            status = _follow(child, written)
        except Interrupt as signalled:
            if signalled.number != HANG_UP:
                child.terminate()
                child.wait()
            raise
    if status is None:
        stop = shlex.join([program(), "stop", f"output_dir={root}"])
        print(f"It goes on as process {child.pid}, and its log is {log.name}. To stop it: {stop}")
    return status or 0


def _follow(child: subprocess.Popen[bytes], log: BinaryIO) -> int | None:
    """Show its log until it has begun. Return its exit status if it ends first."""
    decoder, has_begun, status = codecs.getincrementaldecoder("utf-8")("replace"), False, None
    while not has_begun and status is None:
        time.sleep(0.1)
        has_begun = any(each.pid == child.pid and each.run for each in running())
        status = child.poll()
        print(decoder.decode(log.read()), end="", file=sys.stderr, flush=True)
    return status
