"""A term's hold on the output folder: where it resumes, what it logs, and when it saves."""

import json
import logging
from pathlib import Path

import torch

from cloud_agents.checkpoints.checkpoint import Checkpoint, storable
from cloud_agents.checkpoints.folder import SUMMARY, TermFolder
from cloud_agents.checkpoints.journal import EVENTS, LEDGER, METRICS, Journal, Line
from cloud_agents.checkpoints.shards.replicator import Replicator
from cloud_agents.checkpoints.state import RunState
from cloud_agents.checkpoints.store import CheckpointStore
from cloud_agents.clock import Clock
from cloud_agents.engine import devices
from cloud_agents.errors import ConfigError
from cloud_agents.tensor_ops import TensorOps
from cloud_agents.training.inputs import Inputs
from cloud_agents.training.metrics import Summary, summarise
from cloud_agents.training.weights import Model

log = logging.getLogger(__name__)


def is_over(inputs: Inputs, state: RunState) -> bool:
    patience = inputs.config.early_stopping_patience
    out_of_patience = patience is not None and state.evaluations_without_gain >= patience
    return state.step >= inputs.plan.steps or out_of_patience


def finished_summary(inputs: Inputs) -> Summary | None:
    """The summary, if the output folder holds this very run, finished. Refuses another run."""
    root = inputs.config.output_dir
    if not (earlier := CheckpointStore(root).peek()):
        if (root / SUMMARY).exists():
            raise ConfigError(
                f"{root} holds a finished model but no checkpoint, and a run would replace it. "
                "Choose another output_dir, or empty this one."
            )
        return None
    inputs.fingerprint.require_continues(earlier.fingerprint, root)
    try:
        summary: Summary = json.loads((root / SUMMARY).read_bytes())
    except (OSError, ValueError):
        return None
    return summary if is_over(inputs, earlier.state) and (root / "model").is_dir() else None


class Records:
    def __init__(
        self,
        inputs: Inputs,
        folder: TermFolder,
        clock: Clock,
        checkpoint: Checkpoint | None,
        replicator: Replicator | None,
    ) -> None:
        self._replicator = replicator
        self._inputs, self._folder, self._clock = inputs, folder, clock
        coordinator = f"{devices.hardware(torch.device('cpu'))}, {devices.libraries()}"
        self.state = checkpoint.state if checkpoint else RunState()
        if checkpoint:
            inputs.fingerprint.require_continues(checkpoint.fingerprint, folder.root)
            self.state.note_resume(checkpoint.fingerprint, inputs.fingerprint, coordinator)
            if not inputs.plan.is_between_rounds(self.state.step):
                self.state.end_exactness(f"a round was cut short at step {self.state.step}")
            log.info("Resuming after step %d.", self.state.step)
        self.state.coordinator = coordinator
        self.model = Model(inputs, checkpoint)

        folder.remove(folder.root / SUMMARY)
        self.metrics = Journal(folder, METRICS, self._is_in_checkpoint)
        self.ledger = Journal(folder, LEDGER, self._is_in_checkpoint)
        self._events = Journal(folder, EVENTS, self._happened_before_checkpoint)
        self._saved = self._position
        self._saved_at = clock.now()
        self._began = clock.now() - self.state.seconds
        if checkpoint:
            self.note("resumed")
        if replicator and checkpoint:
            replicator.offer(CheckpointStore(folder.root).by_step()[self.state.step])

    @property
    def elapsed(self) -> float:
        return round(self._clock.now() - self._began, 3)

    def note(self, event: str, **facts: object) -> None:
        self._events.append({"step": self.state.step, "at": self.elapsed, "event": event, **facts})

    def save_is_due(self) -> bool:
        config, step = self._inputs.config, self.state.step
        return (
            self._ends_epoch()
            or is_over(self._inputs, self.state)
            or step == self.state.best_step
            or self.state.has_passed(config.save_steps)
            or self._clock.now() - self._saved_at >= 60 * config.save_minutes
        )

    def save(self) -> Path | None:
        """Save, unless the last checkpoint already holds all that there is to keep."""
        if not self.state.step or self._position == self._saved:
            return None
        config = self._inputs.config
        self.state.seconds = self.elapsed
        checkpoint = Checkpoint(
            epoch=(self.state.step - 1) // self._inputs.plan.steps_per_epoch,
            state=self.state,
            fingerprint=self._inputs.fingerprint,
            config=storable(config),
            weights=self.model.weights.named,
            optimizer=self.model.masters.optimizer.torch.state_dict(),
            published=self.model.published(),
        )
        self.metrics.sync()
        self.ledger.sync()
        path = CheckpointStore(self._folder.root).save(
            self._folder, checkpoint, ends_epoch=self._ends_epoch(), limit=config.save_total_limit
        )
        self._saved, self._saved_at = self._position, self._clock.now()
        if self._replicator:
            self._replicator.offer(path)
        return path

    def finish(self) -> Summary:
        """Export the model. The summary comes last, since it is what says that the run is over."""
        inputs, weights = self._inputs, self.model.weights
        self.state.seconds = self.elapsed
        inputs.export(weights, self.state, self._folder)
        if self._replicator:
            self._replicator.wait()
        sha256 = TensorOps.sha256(weights.named)
        summary = summarise(self.state, inputs.corpus.sha256, sha256, inputs.plan.steps)
        with self._folder.writing(SUMMARY) as partial:
            partial.write_text(json.dumps(summary, indent=2) + "\n", "utf-8")
        return summary

    def close(self) -> None:
        self.metrics.close()
        self.ledger.close()
        self._events.close()

    @property
    def _position(self) -> tuple[int, int | None]:
        return self.state.step, self.state.evaluated_at

    def _ends_epoch(self) -> bool:
        return self.state.step % self._inputs.plan.steps_per_epoch == 0

    def _is_in_checkpoint(self, line: Line) -> bool:
        last = self.state.evaluated_at if "eval_loss" in line else self.state.step
        return last is not None and line["step"] <= last

    def _happened_before_checkpoint(self, line: Line) -> bool:
        return bool(line["at"] <= self.state.seconds)
