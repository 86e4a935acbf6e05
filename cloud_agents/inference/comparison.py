"""Several runs and their base, each evaluated on the same rows and by the same scores."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from cloud_agents.checkpoints.base import kept_adapter, kept_base
from cloud_agents.checkpoints.runs import BASE, RunRecord
from cloud_agents.checkpoints.store import CheckpointStore
from cloud_agents.config import Columns, Settings
from cloud_agents.config.criterion import CRITERION_KEYS
from cloud_agents.config.data_sources import DATA_KEYS
from cloud_agents.config.schema import listed
from cloud_agents.errors import ColumnsError, ConfigError, InputError
from cloud_agents.inference.evaluation import EvaluationResult
from cloud_agents.inference.model import OF_THE_MODEL, UNTRAINED
from cloud_agents.objectives.evaluation import Evaluation
from cloud_agents.objectives.scoring import judged
from cloud_agents.scores import intervals
from cloud_agents.scores.classification import MACRO_F1
from cloud_agents.training.loading import require_named_code

# A config that is given for all runs has these of only one.
OF_ONE_RUN = {*OF_THE_MODEL, *DATA_KEYS, *CRITERION_KEYS, "prompt_template"}

log = logging.getLogger(__name__)


def evaluate_runs(
    runs: Sequence[RunRecord],
    given: Settings,
    which: str,
    measure: Callable[[Settings, str], EvaluationResult],
) -> list[RunRecord]:
    """Return the bases and the runs with the figures that `measure` finds for a checkpoint.

    Each is asked as it was trained. A base is asked as its first run was.
    """
    stored = {
        run.output_dir: last for run in runs if (last := CheckpointStore(run.output_dir).peek())
    }
    if not stored:
        raise ConfigError("none of these runs has a checkpoint yet")
    shared = _shared([each.settings() for each in stored.values()], given)
    # A run that goes on from another starts from no base.
    sources = {root: each.fingerprint.source for root, each in stored.items()}
    first = [r for r in stored if not (kept_base(r) or kept_adapter(r, sources[r]))] or list(stored)
    starts = {(repr(sources[r].base), sources[r].adapter): r for r in reversed(first)}
    columns: list[Columns] = []
    errors: list[str] = []

    def measured_by_any_columns(config: Settings, which: str) -> EvaluationResult:
        try:
            return measure(config, which)
        except ColumnsError:  # A later stage may never have read a file like this one.
            if not columns:
                raise
            return measure(config.model_copy(update={"columns": columns[0]}), which)

    def measured(record: RunRecord, root: Path, which: str) -> RunRecord:
        config = shared.model_copy(update={"output_dir": root})
        log.info("Evaluating %s.", f"the base of {root}" if record.state == BASE else root)
        try:
            found = measured_by_any_columns(config, which)
        except InputError as error:
            errors.append(f"{root}: {error}")
            return _blank(record)
        columns.append(found.config.columns)
        return replace(
            _blank(record),
            step=found.step,
            eval_loss=found.evaluation.loss,
            scores=found.evaluation.scores,
            intervals=_intervals(found.evaluation),
            rows={"the file"},
        )

    bases = []
    for root in sorted(starts.values()):
        name = stored[root].config["model_id"] if sources[root].base else "untrained"
        record = RunRecord(Path(name), BASE, criterion=stored[root].settings().criterion)
        bases.append(measured(record, root, UNTRAINED))
    own = [measured(r, r.output_dir, which) if r.output_dir in stored else _blank(r) for r in runs]
    if not columns:
        raise ConfigError(errors[0])
    for error in dict.fromkeys(errors):
        log.warning("%s", error)
    return bases + own


def _shared(configs: Sequence[Settings], given: Settings) -> Settings:
    """Return the user's settings, with all the runs' scores and labels where they name none."""
    own = {name: getattr(given, name) for name in given.model_fields_set - OF_ONE_RUN}
    is_alike = len({(each.objective, *listed(each.rewards)) for each in configs}) == 1
    names = ("scores",) if is_alike else ("scores", "rewards")
    scores = [text for each in configs for name in names for text in listed(getattr(each, name))]
    labels = [label for each in configs for label in listed(each.labels)]
    found: dict[str, object] = {
        "scores": list(dict.fromkeys(scores)) or None,
        "labels": sorted(set(labels)) or None,
    }
    require_named_code(Settings().model_copy(update=found), given)
    if own.get("labels") == "auto" and labels:
        del own["labels"]
    if not is_alike:  # Then the loss is the cross-entropy of the file's answers.
        found["objective"] = "sft"
    return Settings().model_copy(update=found | own)


def _blank(run: RunRecord) -> RunRecord:
    """Return the run without the figures of its own held-out rows."""
    kept = ("step", "seconds", "weights_sha256", "settings", "criterion")
    return RunRecord(run.output_dir, run.state, **{name: getattr(run, name) for name in kept})


def _intervals(found: Evaluation) -> dict[str, intervals.Interval]:
    each = {name: intervals.of_a_mean(values) for name, values in judged(found.answers).items()}
    if confusion := found.confusion:
        each[MACRO_F1] = intervals.of_macro_f1(confusion)
    return {name: interval for name, interval in each.items() if interval}
