"""Trackers as their run sees them. Each is a child process, so none can slow or stop it."""

import logging
import os
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib.util import find_spec

from cloud_agents.checkpoints.checkpoint import storable
from cloud_agents.config import Settings
from cloud_agents.config.schema import listed
from cloud_agents.errors import ConfigError
from cloud_agents.system.child import Child
from cloud_agents.system.ownership import OwnFiles

LAST_SECONDS = 20  # So long a run's end waits for a tracker to take the rest.
QUIET = {"WANDB_ERROR_REPORTING": "false", "MLFLOW_DISABLE_TELEMETRY": "true"}

log = logging.getLogger(__name__)


def require_trackers(config: Settings) -> None:
    for name in listed(config.report_to):
        if not find_spec(name):
            raise ConfigError(f"report_to needs {name}. Run: pip install 'cloud-agents[{name}]'")


@contextmanager
def tracking(config: Settings, run_id: str) -> Iterator[None]:
    """Send the run's metrics for the length of the block, from where each tracker last was."""
    with ExitStack() as stack:
        for name in dict.fromkeys(listed(config.report_to)):
            stack.enter_context(_tracker(name, config, run_id))
        yield


@contextmanager
def _tracker(name: str, config: Settings, run_id: str) -> Iterator[None]:
    own = OwnFiles(config.output_dir)
    with own.open_log(own.root / f"{name}.log", anew=True) as errors:
        child = Child("cloud_agents.reporting.tracker_process", env=QUIET | os.environ, log=errors)
    run = {"id": run_id, "name": config.name, "root": str(config.output_dir.absolute())}
    settings = storable(config)
    del settings["labels"]  # With `auto`, they are text of the rows.
    child.send({"tracker": name, **run, "settings": settings, "grace": LAST_SECONDS})

    def listen() -> None:
        for message in child.messages():
            log.warning("%s: %s. Training goes on.", name, message["problem"])

    threading.Thread(target=listen, name=name, daemon=True).start()
    try:
        yield
    finally:
        child.stop(LAST_SECONDS)
        if child.process.returncode:
            log.warning(
                "%s has not taken all metrics in time. Any error of its own is in %s. "
                "The same command sends the rest.",
                name,
                errors.name,
            )
