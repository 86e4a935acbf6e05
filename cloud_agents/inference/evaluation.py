"""A run's model in this process: opening it, and measuring it on rows."""

import logging
import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import NamedTuple

import torch

from cloud_agents.checkpoints.checkpoint import Checkpoint, storable
from cloud_agents.checkpoints.store import CheckpointStore
from cloud_agents.config import Columns, Settings, load_settings
from cloud_agents.config.schema import OBJECTIVE_GROUPS, listed
from cloud_agents.data import Corpus, prepare
from cloud_agents.engine.tree_sum import TreeSum
from cloud_agents.errors import ColumnsError, ConfigError
from cloud_agents.jobs import Workload
from cloud_agents.objectives.evaluation import Evaluation, evaluate
from cloud_agents.objectives.score_functions import Function
from cloud_agents.system import machine
from cloud_agents.system.files import ROWS
from cloud_agents.tensor_ops import Flat
from cloud_agents.training.loading import (
    RunModel,
    load_model,
    load_scoring,
    open_checkpoint,
    plan_of,
    require_named_code,
)
from cloud_agents.training.local_model import LocalModel
from cloud_agents.training.room import local_replica
from cloud_agents.transport.codecs import CODECS

UNTRAINED = "0"
# Where the user gives these, they beat the checkpoint's. None of them is part of the model.
OPEN_TO_CHANGE = {
    *("data", "eval_data", "eval_fraction", "max_eval_examples", "columns", "encoding"),
    *("objective", *OBJECTIVE_GROUPS, "rewards", "scores", "max_new_tokens", "reward_timeout"),
    *("max_length", "batch_size"),
}
OF_THE_MODEL = ("model_id", "architecture", "tokenizer", "chat_template", "system_prompt")

log = logging.getLogger(__name__)


class Measured(NamedTuple):
    step: int
    corpus: Corpus
    config: Settings
    evaluation: Evaluation


def open_model(given: Settings, which: str) -> tuple[RunModel, Checkpoint | None]:
    """Open a checkpoint, or with 0 the model before training, which needs no run and has none."""
    store = CheckpointStore(given.output_dir)
    checkpoint = store.peek() if which == UNTRAINED else Checkpoint.read(store.find(which))
    others = _unlike(given, checkpoint) if checkpoint else []
    if checkpoint is None or (which == UNTRAINED and {"model_id", "architecture"} & set(others)):
        return load_model(given), None
    ambient = load_settings().model_dump(exclude_unset=True)
    if given.model_id == ambient.get("model_id"):  # MODEL_ID is for new runs, and names none.
        others = [name for name in others if name != "model_id"]
    if others:
        instead = " For that model itself, add --checkpoint 0." if "model_id" in others else ""
        raise ConfigError(
            f"the run in {given.output_dir} has another {' and '.join(others)}. "
            f"Leave that out, or name another run with output_dir=.{instead}"
        )
    stored, source, tokenizer = open_checkpoint(checkpoint, given)
    names = given.model_fields_set & OPEN_TO_CHANGE | {"output_dir"}
    if "objective" in names and given.objective != stored.objective:
        names |= {*OBJECTIVE_GROUPS, "rewards", "columns"}
    files = {
        name: _found(getattr(stored, name), given.output_dir) for name in ("data", "eval_data")
    }
    config = stored.model_copy(update=files | {name: getattr(given, name) for name in names})
    return RunModel(config, source, tokenizer), None if which == UNTRAINED else checkpoint


def _found(files: str | list[str] | None, root: Path) -> list[str] | None:
    """Return where the files are now. Rows that a program gave move with the run's folder."""

    def place(file: str) -> str:
        kept = root / ROWS / Path(file).name
        return str(kept) if kept.is_file() and not Path(file).exists() else file

    return list(map(place, listed(files))) or None


def _unlike(given: Settings, checkpoint: Checkpoint) -> list[str]:
    """Return the settings that the user gave for the model, and that are not the run's."""
    anchored, stored = storable(given), checkpoint.config

    def is_same(name: str) -> bool:  # A checkpoint's paths are absolute, and may have moved.
        tail = f"{os.sep}{getattr(given, name)}"
        return anchored[name] == stored.get(name) or str(stored.get(name)).endswith(tail)

    return [name for name in OF_THE_MODEL if name in given.model_fields_set and not is_same(name)]


def _all_rows(model: RunModel, files: list[str]) -> tuple[Settings, Corpus]:
    """Hold out every row of the files. Those of a run on pairs may have just one answer each."""

    def read(config: Settings) -> tuple[Settings, Corpus]:
        whole = config.model_copy(update={"data": files, "eval_data": None, "eval_fraction": 0})
        corpus = prepare(whole, model.tokenizer, vocab_size=model.source.vocab_size)
        return config, replace(corpus, held_out=corpus.train)

    try:
        return read(model.config)
    except ColumnsError:
        named = model.config.columns.model_copy(update={"chosen": None, "rejected": None})
        for columns in (named, Columns()) if model.config.rows_together > 1 else ():
            with suppress(ColumnsError):
                found = read(
                    model.config.model_copy(update={"objective": "sft", "columns": columns})
                )
                log.info("These rows are no pairs, so eval_loss is their answers' cross-entropy.")
                return found
        raise


def measure(
    given: Settings,
    files: list[str] | None,
    which: str,
    device: torch.device,
    on_leaf: Callable[[int, int], None],
    functions: Mapping[str, Function] | None = None,
) -> Measured:
    """Evaluate a model on all rows of some files, or else on the run's held-out rows."""
    opened, checkpoint = open_model(given, which)
    config, source, tokenizer = opened
    if source.recipe.base or which == UNTRAINED or config.objective_settings.has_reference:
        source.folder = source.locate()
    require_named_code(config, given)
    scoring = load_scoring(config, functions)
    if files is None:
        corpus = prepare(config, tokenizer, vocab_size=source.vocab_size)
    else:
        config, corpus = _all_rows(opened, files)
        opened = opened._replace(config=config)
    if not len(corpus.held_out):
        raise ConfigError("the run holds no rows out. Name a file:  cloud-agents evaluate FILE")
    plan = plan_of(opened, corpus, scoring)
    objective, passes = plan.objective(), plan.workload(source).passes
    workload = Workload(passes=[each.without_gradient() for each in passes])
    replica = local_replica(
        config, source, workload, device, machine.cores(), objective.loss, trains=False
    )
    tree, initial = TreeSum(source.layout, CODECS["none"]), cache(source.initial_weights)
    if checkpoint:
        step, weights = checkpoint.state.step, Flat(source.layout).fill(checkpoint.weights)
    else:
        step, weights = 0, initial()
    model = LocalModel(replica, tree, weights, initial, on_leaf)
    return Measured(step, corpus, config, evaluate(objective, model, step))
