"""When a run saves, where it resumes, and what it leaves when it is over."""

import json
import logging
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from cloud_agents.checkpoints.checkpoint import Checkpoint, storable
from cloud_agents.checkpoints.folder import SUMMARY, TermFolder
from cloud_agents.checkpoints.shards.files import run_key
from cloud_agents.checkpoints.shards.replicator import Replicator
from cloud_agents.checkpoints.shards.restore import Restorer
from cloud_agents.checkpoints.state import RunFingerprint, RunState
from cloud_agents.checkpoints.store import CheckpointStore
from cloud_agents.checkpoints.term import Term
from cloud_agents.config import Settings
from cloud_agents.engine import devices
from cloud_agents.errors import CloudAgentsError, ConfigError, DeposedError
from cloud_agents.system.ownership import OwnFiles
from cloud_agents.tensor_ops import Flat, TensorOps
from cloud_agents.training.plan import Plan
from cloud_agents.training.weights import MasterWeights
from cloud_agents.transport.vectors import CPU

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
    has_summary = OwnFiles(root).has(root / SUMMARY)
    if earlier is None:
        if has_summary and not CheckpointStore(root).paths():
            raise ConfigError(
                f"{root} holds a finished model but no checkpoint, and a run would replace it. "
                "Choose another output_dir, or empty this one."
            )
        return None
    fingerprint.require_continues(earlier.fingerprint, root)
    is_exported = OwnFiles(root).under(root / plan.config.exports[-1])
    if has_summary and plan.is_over(earlier.state) and is_exported:
        return dict(json.loads((root / SUMMARY).read_bytes()))
    return None


def perplexity(loss: float | None, config: Settings) -> float | None:
    """Return it where the loss is a cross-entropy."""
    is_defined = config.objective_settings.is_cross_entropy
    return math.exp(min(loss, 700)) if loss is not None and is_defined else None


class Saver:
    """The saver loads a term's state and weights, saves them, and at the end writes the summary.

    A folder that has no checkpoint first gets the holders' newest. `before_saving` must put on
    the disk all that a checkpoint may not get ahead of.
    """

    def __init__(self, plan: Plan, fingerprint: RunFingerprint, term: Term) -> None:
        config, folder, clock = plan.config, term.folder, term.clock
        self.plan, self.fingerprint, self.config, self.folder = plan, fingerprint, config, folder
        self.checkpoints = CheckpointStore(folder.root)
        self.before_saving: Callable[[], None] = lambda: None
        checkpoint, self.replicator = self.checkpoints.newest(), None
        if config.checkpoint_replicas:
            if checkpoint is None:
                Restorer(term, config, fingerprint).restore(self.checkpoints)
                checkpoint = self.checkpoints.newest()
            self.replicator = Replicator(term, config, run_key(config.name, fingerprint))
        self.state = self._starting_state(checkpoint)
        self.weights = MasterWeights(config, fingerprint, checkpoint)
        self._clock, self._began = clock, clock.now() - self.state.seconds
        self._saved, self._saved_at = self._position, self.state.seconds
        self._half_applied = False
        self._path: Path | None = None

    def start_replicating(self) -> None:
        if self.replicator:
            self.replicator.start(self.checkpoints.by_step().get(self.state.step))

    def elapsed(self) -> float:
        """Return the seconds that the run has taken, over all of its terms."""
        return round(self._clock.now() - self._began, 3)

    def is_due(self) -> bool:
        return (
            self._ends_epoch()
            or self.plan.is_over(self.state)
            or self.state.step == self.state.best_step
            or self.state.has_passed(self.config.save_steps)
            or self.elapsed() - self._saved_at >= 60 * self.config.save_minutes
        )

    def save(self) -> Path | None:
        """Save what is not saved yet, and return the term's last checkpoint, if it has one."""
        if not self.state.step or self._position == self._saved:
            return self._path
        self.before_saving()
        self.state.seconds = self.elapsed()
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
        self._saved, self._saved_at, self._path = self._position, self.elapsed(), path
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
            if path := self.save_if_possible():
                log.info("Saved step %d in %s.", self.state.step, path)
            raise

    def save_if_possible(self) -> Path | None:
        """Save on the way out. A failure to do so must not hide why the run ends."""
        try:
            return None if self._half_applied else self.save()
        except DeposedError:
            pass  # The successor has the run.
        except (CloudAgentsError, OSError) as error:
            log.warning("The steps since the last checkpoint are not saved: %s", error)
        return None

    def finish(self, export: Exporter) -> Summary:
        """Export the model. The summary comes last, since it is what says that the run is over."""
        self.before_saving()
        self.state.seconds = self.elapsed()
        export(self.weights.masters, self.state, self.folder)
        if self.replicator:
            self.replicator.wait()
        summary = self._summary()
        with self.folder.writing(SUMMARY) as partial:
            partial.write_text(json.dumps(summary, indent=2) + "\n", "utf-8")
        return summary

    def _starting_state(self, checkpoint: Checkpoint | None) -> RunState:
        """Return the state that the term starts from, marked with any end of bit equality."""
        coordinator = f"{devices.hardware(CPU)}, {devices.libraries()}"
        if checkpoint is None:
            self.checkpoints.require_none()
            return RunState(coordinator=coordinator)
        state, earlier = checkpoint.state, checkpoint.fingerprint
        self.fingerprint.require_continues(earlier, self.folder.root)
        state.note_resume(earlier, self.fingerprint, coordinator)
        if not self.plan.is_between_rounds(state.step):
            state.end_exactness(f"a round was cut short at step {state.step}")
        if self.config.rewards and checkpoint.settings().columns != self.config.columns:
            state.end_exactness(f"the rewards' columns changed after step {state.step}")
        for code in self.fingerprint.changed_code(earlier):
            log.warning("The %s have changed since step %d. The new ones count.", code, state.step)
        log.info("Resuming after step %d.", state.step)
        state.coordinator = coordinator
        return state

    def _summary(self) -> Summary:
        state = self.state
        copied = {"examples", "tokens", "eval_loss", "seconds", "bytes_up", "bytes_down"}
        copied |= {"jobs_reissued", "best_step", "best_eval_loss", "best_scores", "scores"}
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
