"""The coordinator: it wires a run together, and trains until the run is over."""

if __name__ == "__main__":
    import sys

    from cloud_agents.cli import main

    main(["train", *sys.argv[1:]])

import asyncio
import logging
import textwrap
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, closing, suppress
from functools import partial
from typing import TYPE_CHECKING, Any

from cloud_agents.checkpoints.folder import SUMMARY, note_failure
from cloud_agents.checkpoints.identity import Identity, establish, read_identity
from cloud_agents.config import Settings, load_settings
from cloud_agents.config.loader import ConfigSource, Overrides
from cloud_agents.errors import CloudAgentsError, DiskError, StoppedError, explaining_the_system
from cloud_agents.launch.services import Services, with_agent_threads
from cloud_agents.pool.discovery import admit
from cloud_agents.reporting.console import Display, display
from cloud_agents.system.clock import Clock, Halt
from cloud_agents.system.signals import BROKEN_PIPE
from cloud_agents.system.user_code import offering_this_thread

if TYPE_CHECKING:
    from cloud_agents.training.loading import LoadedRun

__all__ = ["Coordinator"]

log = logging.getLogger("cloud_agents.coordinator")


class Coordinator:
    """Trains one run. `config` is a YAML file, a mapping or `Settings`, or else the environment.

    `rewards` and `scores` may name the `functions`, and each of the `callbacks` gets every line
    of `metrics.jsonl`. `loaded` is set once the run has begun, and `stop` would save it.
    """

    def __init__(
        self,
        config: ConfigSource = None,
        *,
        functions: Mapping[str, Callable[..., Any]] | None = None,
        callbacks: Sequence[Callable[[dict[str, Any]], object]] = (),
        services: Services | None = None,
        on_begun: Callable[[], None] = lambda: None,
    ) -> None:
        self._source, self._functions, self._callbacks = config, functions, callbacks
        self._services, self._on_begun = services, on_begun
        self._halt = Halt()
        self.loaded: LoadedRun | None = None

    async def coordinate_training(self, overrides: Overrides = ()) -> dict[str, Any]:
        """Run `train` in a thread. Cancelling it saves a checkpoint and stops the run."""
        with offering_this_thread():
            run = asyncio.ensure_future(asyncio.to_thread(self.train, overrides))
        try:
            return await asyncio.shield(run)
        except asyncio.CancelledError:
            self.stop()
            with suppress(CloudAgentsError):
                await run
            raise

    def train(self, overrides: Overrides = ()) -> dict[str, Any]:
        """Train or resume, and return what `summary.json` holds."""
        self.loaded = None
        try:
            on_lost = partial(self.stop, BROKEN_PIPE)
            with explaining_the_system(), display(on_lost) as shown, ExitStack() as stack:
                config = with_agent_threads(load_settings(self._source, overrides))
                services = self._services or stack.enter_context(closing(Services(config)))
                return self._train(config, services, shown, stack)
        finally:
            self._halt = Halt()

    def stop(self, signal_number: int = 2) -> None:
        """Have `train` save a checkpoint and raise `StoppedError`. Any thread may call this."""
        self._halt.request(StoppedError(signal_number))

    def _train(
        self, config: Settings, services: Services, shown: Display, stack: ExitStack
    ) -> dict[str, Any]:
        root, clock, halt = config.output_dir, Clock(), Halt(self._halt, services.halt)
        if not (root / SUMMARY).exists():
            services.launch()

        from cloud_agents.checkpoints.agreement import agreeing
        from cloud_agents.checkpoints.base import keep_base
        from cloud_agents.checkpoints.export import export_run
        from cloud_agents.reporting.reports import reports
        from cloud_agents.reporting.trackers import require_trackers, tracking
        from cloud_agents.teacher_pass import run_teacher
        from cloud_agents.training.agent_monitor import Launch
        from cloud_agents.training.leader import TrainingRun, lead_run
        from cloud_agents.training.loading import load_run
        from cloud_agents.training.preflight import preflight
        from cloud_agents.training.terms import Candidate

        require_trackers(config)
        alone = services.external is None
        loaded = load_run(config, shown.tokenising, self._functions, alone=alone)
        plan, fingerprint, tokenizer = loaded
        config = plan.config
        if summary := preflight(config, plan, fingerprint):
            with suppress(DiskError):  # Version 0.1.0 kept none, and a later export needs it.
                keep_base(config, fingerprint.source)
            if identity := read_identity(root):  # A tracker may still lack the last metrics.
                stack.enter_context(tracking(config, identity.run_id))
            self.loaded = loaded
            return summary
        if plan.corpus.lengths:
            log.info("The %s.", plan.corpus.lengths)
        for note in plan.corpus.notes:
            log.warning("%s", textwrap.shorten(note, 300, placeholder=" ... (--dry-run lists all)"))
        services.launch()
        new = Identity(run_id=clock.nonce(), agent_threads=config.agent_threads or 1)
        run_id = establish(root, new).run_id
        stack.enter_context(agreeing(root, fingerprint))
        keep_base(config, fingerprint.source)
        serve = partial(services.serve, fingerprint.source.folders)
        if services.standing:  # Its agents wait for the run's turn, as another's have the device.
            admit(root)
        else:
            serve()
        claim, store = services.claim(config, run_id, halt)

        run = TrainingRun(
            plan,
            fingerprint,
            store,
            export=partial(export_run, config, fingerprint, tokenizer),
            launch=Launch(services.launcher, services.command_to_add_an_agent(), serve),
            reports=partial(reports, plan, shown, self._callbacks),
        )
        stack.enter_context(tracking(config, run_id))
        self.loaded, candidate = loaded, Candidate(services.lease, claim, halt, alone)
        self._on_begun()
        note_failure(root, None)
        if not self._services:  # The next in the queue need not wait for our trackers.
            stack.callback(services.release)
        try:
            run_teacher(run, candidate, shown.computing)
            return lead_run(run, candidate)
        except CloudAgentsError as error:
            if not isinstance(error, StoppedError | DiskError):  # Those touch nothing.
                note_failure(root, error)
            raise
