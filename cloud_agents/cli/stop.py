"""`cloud-agents stop`"""

import time
from argparse import Namespace
from contextlib import suppress
from pathlib import Path

import psutil

from cloud_agents.checkpoints.journal import METRICS, read_journal
from cloud_agents.cli.arguments import settings_of
from cloud_agents.errors import CloudAgentsError, ConfigError
from cloud_agents.launch.running import running, running_here
from cloud_agents.reporting.console import plain


def run(arguments: Namespace) -> None:
    config = settings_of(arguments)
    root, is_named = config.output_dir, arguments.config or "output_dir" in config.model_fields_set
    going = running() if is_named else running_here()
    chosen = [each for each in going if each.has(root)] or ([] if is_named else going)
    folders = sorted({each.folder for each in going})
    if len({each.folder for each in chosen}) > 1:
        raise ConfigError(f"several are going: {', '.join(folders)}. Name one with output_dir=")
    if not chosen:
        others = f" These are going: {', '.join(folders)}" if folders else ""
        where = f" in {root}" if is_named else ""
        raise CloudAgentsError(f"no command of this machine is training{where}.{others}")
    if program := next((each for each in chosen if not each.is_command), None):
        raise CloudAgentsError(
            f"a Python program, process {program.pid}, trains {program.folder}. Interrupt it there."
        )
    for process in filter(None, (each.process() for each in chosen)):
        with suppress(psutil.NoSuchProcess):
            process.terminate()
    print(
        plain(f"Waiting for {chosen[0].folder} to save. A second stop does not wait."), flush=True
    )
    from cloud_agents.checkpoints.store import CheckpointStore  # torch loads while the run saves.

    while any(each.process() for each in chosen):
        time.sleep(0.1)
    root = Path(chosen[0].run or chosen[0].folder)
    saved = max(CheckpointStore(root).by_step(), default=0)
    if (last := max((line["step"] for line in read_journal(root / METRICS)), default=0)) > saved:
        print(f"Stopped without saving steps {saved + 1} to {last}. Its command does them again.")
    else:
        print("Stopped. Its command resumes it.")
