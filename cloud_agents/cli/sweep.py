"""`cloud-agents sweep`"""

import logging
from argparse import Namespace
from collections.abc import Callable
from contextlib import closing
from functools import partial
from pathlib import Path

from cloud_agents.checkpoints.folder import SUMMARY, note_failure
from cloud_agents.cli.detaching import detach, save_on_signals
from cloud_agents.config import Settings
from cloud_agents.config.sweep import Sweep, load_sweep
from cloud_agents.coordinator import Coordinator
from cloud_agents.errors import CloudAgentsError, ConfigError, StoppedError
from cloud_agents.launch.embedded import InUseError
from cloud_agents.launch.running import announced
from cloud_agents.launch.services import Services, with_agent_threads
from cloud_agents.pool.discovery import standing_pool_for
from cloud_agents.reporting.console import Display, display
from cloud_agents.system import machine
from cloud_agents.system.files import IDENTITY

log = logging.getLogger(__name__)


def run(arguments: Namespace) -> int:
    sweep = load_sweep(arguments.config, arguments.overrides)
    root = sweep.shared.output_dir
    if (root / IDENTITY).exists() and not any(each.output_dir.exists() for each in sweep.runs):
        raise ConfigError(f"{root} holds a run. Give the sweep a folder of its own: output_dir=")
    if arguments.detach:
        return detach(arguments, root)
    machine.keep_freed_memory()
    with display() as shown, announced(root) as begin, closing(_services(sweep)) as services:
        if not all((config.output_dir / SUMMARY).exists() for config in sweep.runs):
            services.launch()
        _check(sweep, shown)
        failures = 0
        for number, config in enumerate(sweep.runs, 1):
            log.info("Run %d of %d: %s", number, len(sweep.runs), config.output_dir.name)
            failures += not _train(config, services, begin)

    from cloud_agents.cli.runs import records_of, show
    from cloud_agents.reporting.runs import Comparison

    show(Comparison(records_of([config.output_dir for config in sweep.runs]), root))
    return int(failures > 0)


def _services(sweep: Sweep) -> Services:
    """Keep the whole sweep off the standing pool if one of its runs was begun off it."""
    threads = with_agent_threads(sweep.runs[0]).agent_threads
    is_on = all(standing_pool_for(config, of_run=True) for config in sweep.runs)
    changes = {"agent_threads": threads} | ({} if is_on else {"pool": False})
    return Services(sweep.shared.model_copy(update=changes))


def _check(sweep: Sweep, shown: Display) -> None:
    from cloud_agents.reporting.trackers import require_trackers
    from cloud_agents.training.loading import load_run
    from cloud_agents.training.preflight import preflight

    log.info("Checking all %d runs.", len(sweep.runs))
    for config in sweep.runs:
        try:
            require_trackers(config)
            plan, fingerprint, _ = load_run(config, shown.tokenising)
            preflight(plan.config, plan, fingerprint)
        except CloudAgentsError as error:
            raise ConfigError(f"{config.output_dir.name}: {error}\nNo run was started.") from None


def _train(config: Settings, services: Services, begin: Callable[[Path], None]) -> bool:
    """Train one run, and say whether it is finished. Only a stop or a lost pool ends the sweep."""
    root = config.output_dir
    coordinator = Coordinator(config, services=services, on_begun=partial(begin, root))
    signals = save_on_signals(coordinator)
    try:
        coordinator.train()
    except (StoppedError, InUseError):
        raise
    except CloudAgentsError as error:
        services.halt.check()
        log.warning("%s has failed: %s", root.name, error)
        note_failure(root, error)
        return False
    finally:
        coordinator.loaded = None  # From here on a signal has nothing to save.
    if signals:  # It came during the export.
        raise StoppedError(signals[0])
    return True
