"""What a run needs, and all that is said before it starts. `--dry-run` says the same."""

import logging
import math
from pathlib import Path
from statistics import fmean

import psutil

from cloud_agents.checkpoints.checkpoint import Checkpoint
from cloud_agents.checkpoints.export import export_dtype
from cloud_agents.checkpoints.folder import PICTURE, REPORT, SUMMARY
from cloud_agents.checkpoints.journal import ANSWERS, EVENTS, LEDGER, METRICS
from cloud_agents.checkpoints.state import RunFingerprint
from cloud_agents.checkpoints.store import FOLDER as CHECKPOINTS
from cloud_agents.checkpoints.store import CheckpointStore
from cloud_agents.config import Settings
from cloud_agents.engine.source import ModelSource
from cloud_agents.errors import ConfigError
from cloud_agents.system import machine
from cloud_agents.system.files import EXPORTED, TERMS
from cloud_agents.system.ownership import OwnFiles
from cloud_agents.training.plan import Plan
from cloud_agents.training.saver import Summary, finished_summary
from cloud_agents.training.teacher import FOLDER as TEACHER

RATE_JUMP = 1.5
ROWS_SAMPLED = 2000

log = logging.getLogger(__name__)


def preflight(config: Settings, plan: Plan, fingerprint: RunFingerprint) -> Summary | None:
    """Refuse or warn, and change nothing. Return the summary if the run is already finished."""
    root, source = config.output_dir, fingerprint.source
    for path in filter(None, (root.resolve(), source.folder)):
        _require_utf8(path)
    checkpoints = CheckpointStore(root)
    earlier = checkpoints.peek()
    if summary := finished_summary(root, earlier, plan, fingerprint):
        length = "max_steps" if config.max_steps else "num_epochs"
        how = f"raise {'early_stopping_patience' if summary['stopped_early'] else length}"
        log.info("The run in %s is already finished. To go on, %s.", root, how)
        return summary
    require_free_names(config)
    _warn_of_unused_factors(plan)
    if earlier:
        _warn_of_a_jump(earlier, fingerprint)
    elif not config.checkpoint_replicas:
        checkpoints.require_none()
    needed, has = coordinator_memory(config, source), machine.memory() + psutil.swap_memory().total
    if needed > has:
        raise ConfigError(
            f"the coordinator needs {needed / 1e9:.3g} GB for the trained weights and their "
            f"optimizer, and this machine has {has / 1e9:.3g} GB. Use lora, or a smaller model."
        )
    written = [*checkpoints.paths(), *(root / TEACHER).glob("*/*")]
    more = disk_needed(config, plan, source) - sum(path.stat().st_size for path in written)
    if more > (free := machine.free_disk(root)):
        log.warning(
            "The run will need %.3g GB more in %s, which has %.3g GB free. "
            "Make room, or keep fewer checkpoints with keep_epochs and save_total_limit.",
            more / 1e9,
            root,
            free / 1e9,
        )
    return None


def require_free_names(config: Settings) -> None:
    """Refuse a folder in which the run would have to replace a file of the user's."""
    root, own = config.output_dir, OwnFiles(config.output_dir)
    objective = config.objective_settings
    names = [TERMS, METRICS, LEDGER, EVENTS, SUMMARY, REPORT, PICTURE, objective.journal]
    names += [ANSWERS if config.generates else None, TEACHER if objective.has_teacher else None]
    paths = [root / name for name in names if name]
    exports = [root / name for name in config.exports]
    paths += [path for path in (*exports, root / CHECKPOINTS) if not path.is_dir()]
    for folder in exports:
        paths += sorted({*own.under(folder), *(folder / name for name in EXPORTED)})
    # One that we wrote is damaged, and is set aside. One that opens may be resumed, and stays.
    paths += [path for path in CheckpointStore(root).unreadable() if not own.knows(path)]
    own.require_free(paths)


def checkpoint_size(config: Settings, source: ModelSource) -> int:
    moments = 1 if config.mode == "local" else (2 + config.overlap) * (config.optimizer == "adamw")
    versions = 1 + (config.compression != "none") + config.overlaps_rounds
    return 4 * (versions + moments) * source.trained_weights


def coordinator_memory(config: Settings, source: ModelSource) -> int:
    """Return the bytes for all that a checkpoint holds, the gradients' sum and any reference."""
    has_reference = config.objective_settings.has_reference
    return checkpoint_size(config, source) + 4 * (1 + has_reference) * source.trained_weights


def disk_needed(config: Settings, plan: Plan, source: ModelSource) -> int:
    """Return the most bytes of checkpoints, exports and top k that `output_dir` holds at once."""
    epochs, rest = divmod(plan.steps, plan.steps_per_epoch)
    in_mid_epoch = min(config.save_total_limit, plan.steps - epochs + bool(rest))
    best_and_newest = 2
    count = min(epochs, config.keep_epochs or math.inf) + in_mid_epoch + best_and_newest
    value = export_dtype(source.recipe, config.export_dtype).itemsize
    adapter = 4 * source.trained_weights if config.lora else 0
    export = adapter + (value * source.exported_weights if "model" in config.exports else 0)
    return int(min(count, plan.steps) * checkpoint_size(config, source) + export + top_k_size(plan))


def top_k_size(plan: Plan) -> int:
    """Return about the bytes of a teacher's outputs, judging by some of the rows."""
    if not plan.teacher or plan.config.is_on_policy:
        return 0
    rows, train = min(plan.examples, plan.steps * plan.config.global_batch), plan.corpus.train
    each = fmean(train[int(index)].counted.sum() for index in plan.order(0)[:ROWS_SAMPLED])
    return int((rows + len(plan.corpus.held_out)) * each * (4 + 8 * plan.teacher.top.k))


def _warn_of_unused_factors(plan: Plan) -> None:
    """Tell of settings that would have made the batch larger, but for `global_batch_size`."""
    config = plan.config
    has_jobs = config.jobs_per_step and not plan.leaves.are_jobs
    has_factors = has_jobs or config.gradient_accumulation_steps
    if has_factors and config.global_batch != config.batch_product:
        log.warning(
            "A step has %d examples, since global_batch_size is set. "
            "gradient_accumulation_steps and jobs_per_step do not change that.",
            config.global_batch,
        )


def _warn_of_a_jump(earlier: Checkpoint, fingerprint: RunFingerprint) -> None:
    step, before = earlier.state.step, earlier.fingerprint.schedule
    was, now = before.rate_at(step), fingerprint.schedule.rate_at(step + 1)
    if fingerprint.schedule.end > before.end and step > before.warmup and now > RATE_JUMP * was:
        log.warning(
            "The run is now longer, so its learning rate jumps from %.2g to %.2g at step %d. "
            "With lr_decay_steps=%d it would keep its course, and then stay at min_lr (%g).",
            was,
            now,
            step + 1,
            before.end,
            before.floor,
        )


def _require_utf8(path: Path) -> None:
    """Refuse a path that no document or checkpoint could hold."""
    try:
        str(path).encode()
    except UnicodeEncodeError:
        raise ConfigError(
            f"the path {str(path)!a} has a name that is not UTF-8. Rename it, or use another."
        ) from None
