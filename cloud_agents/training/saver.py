"""When a run saves, where it resumes, and what it leaves when it is over."""

import json
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from cloud_agents.checkpoints.checkpoint import Checkpoint, storable
from cloud_agents.checkpoints.folder import SUMMARY, TermFolder
from cloud_agents.checkpoints.shards.replicator import Replicator
from cloud_agents.checkpoints.state import RunFingerprint, RunState
from cloud_agents.checkpoints.store import CheckpointStore
from cloud_agents.config import Settings
from cloud_agents.engine import devices
from cloud_agents.errors import CloudAgentsError, ConfigError, DeposedError
from cloud_agents.tensor_ops import Flat, TensorOps
from cloud_agents.training.events import Events, Stopwatch, perplexity
from cloud_agents.training.plan import Plan
from cloud_agents.training.weights import MasterWeights

SUMMARY_FORMAT = 1

Summary = dict[str, Any]
Exporter = Callable[[Flat, RunState, TermFolder], None]

log = logging.getLogger(__name__)


def finished_summary(
    root: Path, earlier: Checkpoint | None, plan: Plan, fingerprint: RunFingerprint
) -> Summary | None:
    """Return the summary if the folder holds this very run, finished. Refuse another run.

    `earlier` is the folder's newest checkpoint.
    """
    if earlier is None:
        if (root / SUMMARY).exists() and not CheckpointStore(root).paths():
            raise ConfigError(
                f"{root} holds a finished model but no checkpoint, and a run would replace it. "
                "Choose another output_dir, or empty this one."
            )
        return None
    fingerprint.require_continues(earlier.fingerprint, root)
    try:
        summary: Summary = json.loads((root / SUMMARY).read_bytes())
    except (FileNotFoundError, ValueError):
        return None
    return summary if plan.is_over(earlier.state) and (root / "model").is_dir() else None


def starting_state(
    checkpoint: Checkpoint | None, root: Path, plan: Plan, fingerprint: RunFingerprint
) -> RunState:
    """Return the state that a term starts from, marked with any end of bit equality."""
    coordinator = f"{devices.hardware(torch.device('cpu'))}, {devices.libraries()}"
    state = checkpoint.state if checkpoint else RunState()
    if checkpoint:
        fingerprint.require_continues(checkpoint.fingerprint, root)
        state.note_resume(checkpoint.fingerprint, fingerprint, coordinator)
        if not plan.is_between_rounds(state.step):
            state.end_exactness(f"a round was cut short at step {state.step}")
        if fingerprint.rewards != checkpoint.fingerprint.rewards:
            log.warning("The rewards have changed since step %d. The new ones count.", state.step)
        log.info("Resuming after step %d.", state.step)
    state.coordinator = coordinator
    return state


@dataclass
class Saver:
    """The saver writes a term's checkpoints, and at the end the model and the summary."""

    config: Settings
    plan: Plan
    fingerprint: RunFingerprint
    state: RunState
    weights: MasterWeights
    folder: TermFolder
    checkpoints: CheckpointStore
    export: Exporter
    replicator: Replicator | None
    stopwatch: Stopwatch
    events: Events
    _half_applied: bool = field(default=False, init=False)
    _path: Path | None = field(default=None, init=False)

    def __post_init__(self) -> None:
        self._saved, self._saved_at = self._position, self.state.seconds

    def is_due(self) -> bool:
        return (
            self._ends_epoch()
            or self.plan.is_over(self.state)
            or self.state.step == self.state.best_step
            or self.state.has_passed(self.config.save_steps)
            or self.stopwatch.elapsed() - self._saved_at >= 60 * self.config.save_minutes
        )

    def save(self) -> Path | None:
        """Save what is not saved yet, and return the term's last checkpoint, if it has one."""
        if not self.state.step or self._position == self._saved:
            return self._path
        self.events.phase("saving")
        self.state.seconds = self.stopwatch.elapsed()
        checkpoint = Checkpoint(
            epoch=(self.state.step - 1) // self.plan.steps_per_epoch,
            state=self.state,
            fingerprint=self.fingerprint,
            config=storable(self.config),
            weights=self.weights.masters.named,
            optimizer=self.weights.optimizer.torch.state_dict(),
            published=self.weights.published(),
        )
        self.folder.remove(self.folder.root / SUMMARY)  # It is that of a shorter run.
        ends_epoch = self._ends_epoch()
        path = self.checkpoints.save(self.folder, checkpoint, self.config, ends_epoch=ends_epoch)
        self._saved, self._saved_at, self._path = self._position, self.stopwatch.elapsed(), path
        if self.replicator:
            self.replicator.offer(path, is_last=self.plan.is_over(self.state))
        return path

    @contextmanager
    def all_or_nothing(self) -> Iterator[None]:
        """Mark a change of the weights. After an error in it, they must not be saved."""
        self._half_applied = True
        yield
        self._half_applied = False

    @contextmanager
    def saving_on_error(self) -> Iterator[None]:
        try:
            yield
        except Exception:
            try:
                if not self._half_applied and (path := self.save()):
                    log.info("Saved step %d in %s.", self.state.step, path)
            except DeposedError:
                pass  # The successor has the run.
            except (CloudAgentsError, OSError) as error:
                log.warning("The steps since the last checkpoint are not saved: %s", error)
            raise

    def finish(self) -> Summary:
        """Export the model. The summary comes last, since it is what says that the run is over."""
        self.events.phase("finishing")
        self.state.seconds = self.stopwatch.elapsed()
        self.export(self.weights.masters, self.state, self.folder)
        if self.replicator:
            self.replicator.wait()
        summary = self._summary()
        with self.folder.writing(SUMMARY) as partial:
            partial.write_text(json.dumps(summary, indent=2) + "\n", "utf-8")
        self.events.phase("finished")
        return summary

    def _summary(self) -> Summary:
        state = self.state
        copied = {"examples", "tokens", "eval_loss", "seconds", "bytes_up", "bytes_down"}
        copied |= {"jobs_reissued", "best_step", "best_eval_loss", "scores"}
        return {
            "format": SUMMARY_FORMAT,
            "steps": state.step,
            "stopped_early": state.step < self.plan.steps,
            **state.model_dump(include=copied),
            "eval_perplexity": perplexity(state.eval_loss, self.config),
            "data_sha256": self.plan.corpus.sha256,
            "weights_sha256": TensorOps.sha256(self.weights.masters.named),
            "bit_exact": not state.inexact,
            "bit_exact_reason": "; ".join(state.inexact) or None,
        }

    @property
    def _position(self) -> tuple[int, int | None]:
        return self.state.step, self.state.evaluated_at

    def _ends_epoch(self) -> bool:
        return self.state.step % self.plan.steps_per_epoch == 0
