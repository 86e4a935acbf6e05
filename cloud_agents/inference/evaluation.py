"""Measuring a run's model on rows."""

import logging
from collections.abc import Mapping
from functools import partial
from typing import NamedTuple

from cloud_agents.checkpoints.store import CheckpointStore
from cloud_agents.config import Columns, Settings
from cloud_agents.config.data_sources import Data
from cloud_agents.data import Corpus, prepare
from cloud_agents.errors import ConfigError
from cloud_agents.inference.batches import Backend, OnProgress, inference
from cloud_agents.inference.model import open_model
from cloud_agents.inference.rows import Adaptation, read_all
from cloud_agents.objectives.evaluation import Evaluation, evaluate
from cloud_agents.objectives.labels import with_labels
from cloud_agents.objectives.score_functions import Function
from cloud_agents.training.loading import describe_model, load_scoring, plan_of, require_named_code
from cloud_agents.training.run_model import RunModel
from cloud_agents.training.teacher import locate_teacher, with_teacher, with_teachers_weights
from cloud_agents.training.workload import largest_teacher_pass

log = logging.getLogger(__name__)


class EvaluationResult(NamedTuple):
    step: int
    corpus: Corpus
    config: Settings
    evaluation: Evaluation


def measure(
    given: Settings,
    data: Data,
    which: str,
    backend: Backend,
    on_progress: OnProgress,
    functions: Mapping[str, Function] | None = None,
) -> EvaluationResult:
    """Evaluate a model on all rows of some files, or else on the run's held-out rows."""
    opened = open_model(given, which)
    config, source, tokenizer = opened.config, opened.source, opened.tokenizer
    if source.recipe.base or not opened.checkpoint or config.objective_settings.has_reference:
        source.folder = source.locate()
    require_named_code(config, given)
    scoring = load_scoring(config, functions)
    if data is None:
        corpus = prepare(config, tokenizer, vocab_size=source.vocab_size, tools=scoring.schemas)
    else:
        config, corpus = read_all(opened, data, _adaptations(config), scoring.schemas)
        if config.objective != opened.config.objective:
            log.info("These rows are no pairs, so eval_loss is their answers' cross-entropy.")
    if not len(corpus.held_out):
        raise ConfigError("the run holds no rows out. Name a file:  cloud-agents evaluate FILE")
    config = with_labels(config, corpus.train)
    stored = opened.checkpoint or CheckpointStore(config.output_dir).peek()
    taught = with_teacher(RunModel(config, source, tokenizer), stored, describe_model)
    source = with_teachers_weights(config, taught.source)
    plan = plan_of(taught._replace(source=source), corpus, scoring)
    workload = plan.workload(source)
    if workload.teacher_pass or plan.objective().teacher_requests(trains=False):
        locate_teacher(config, source)
        workload = workload.replace(teacher_pass=largest_teacher_pass(plan, workload))
    opened, rows = opened._replace(config=config, source=source), [corpus.sha256, config.labels]
    with inference(opened, workload, rows, backend, on_progress) as model:
        found = evaluate(plan.objective(), model, opened.step)
    return EvaluationResult(opened.step, plan.corpus, config, found)


def _adaptations(run: Settings) -> list[Adaptation]:
    """Return how to read a file. For a run on pairs, it may have just one answer in a row."""

    def single(config: Settings, keeps_columns: bool) -> Settings:
        named = config.columns.model_copy(update={"chosen": None, "rejected": None})
        columns = named if keeps_columns else Columns()
        return config.model_copy(update={"objective": "sft", "columns": columns})

    singles = [partial(single, keeps_columns=each) for each in (True, False)]
    return [lambda config: config, *(singles if run.rows_together > 1 else ())]
