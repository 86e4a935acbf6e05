"""Opening a run's model, with the settings that a user may change."""

import os
from pathlib import Path
from typing import Any, NamedTuple

from cloud_agents.checkpoints.checkpoint import Checkpoint, storable
from cloud_agents.checkpoints.store import CheckpointStore
from cloud_agents.config import Settings, load_settings
from cloud_agents.config.data_sources import DATA_KEYS, READ_BY, Data, DataSource, sources_in
from cloud_agents.config.schema import OBJECTIVE_GROUPS
from cloud_agents.data import prepare
from cloud_agents.engine.source import ModelSource
from cloud_agents.errors import ConfigError
from cloud_agents.objectives.labels import with_labels
from cloud_agents.system.files import ROWS
from cloud_agents.tensor_ops import Flat
from cloud_agents.training.loading import load_model
from cloud_agents.training.run_model import find_checkpoint, open_checkpoint

UNTRAINED = "0"
# Where the user gives these, they beat the checkpoint's. None of them is part of the model.
OPEN_TO_CHANGE = {
    *("data", "eval_data", "eval_fraction", "max_eval_examples", "columns", "encoding"),
    *("objective", *OBJECTIVE_GROUPS, "rewards", "scores", "max_new_tokens", "reward_timeout"),
    *("max_length", "batch_size", "prompt_template", "labels"),
}
OF_THE_MODEL = ("model_id", "architecture", "tokenizer", "chat_template", "system_prompt")


class InferenceModel(NamedTuple):
    """This is a checkpoint, or without one the model before training.

    `overrides` are the user's ways of reading and asking, which beat those of the run's sources.
    """

    config: Settings
    source: ModelSource
    tokenizer: Any
    checkpoint: Checkpoint | None = None
    overrides: dict[str, Any] = {}  # noqa: RUF012

    @property
    def step(self) -> int:
        return self.checkpoint.state.step if self.checkpoint else 0

    @property
    def asked(self) -> Settings:
        return self.config.for_prompts.model_copy(update=self.overrides)

    def weights(self) -> Flat:
        if self.checkpoint:
            return Flat(self.source.layout).fill(self.checkpoint.weights)
        return self.source.initial_weights()


def open_model(given: Settings, which: str) -> InferenceModel:
    """Open a checkpoint, or with 0 the model before training, which needs no run."""
    opened = _open(given, which)
    config, source, tokenizer = opened.config, opened.source, opened.tokenizer
    if config.labels == "auto" and config.data:
        rows = prepare(config, tokenizer, vocab_size=source.vocab_size).train
        return opened._replace(config=with_labels(config, rows))
    return opened


def _open(given: Settings, which: str) -> InferenceModel:
    if which == UNTRAINED:
        checkpoint = CheckpointStore(given.output_dir).peek()
    else:
        checkpoint = Checkpoint.read(find_checkpoint(given, which))
    others = _unlike(given, checkpoint) if checkpoint else []
    if checkpoint is None or (which == UNTRAINED and {"model_id", "architecture"} & set(others)):
        return InferenceModel(*load_model(given))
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
    if given.labels == "auto" and stored.labels:
        names.remove("labels")
    files = {key: _found(getattr(stored, key), given.output_dir) for key in DATA_KEYS}
    changes = {name: getattr(given, name) for name in names}
    if changes.get("objective", stored.objective) == stored.objective:
        for group in names.intersection(OBJECTIVE_GROUPS):
            changes[group] = getattr(stored, group).with_keys_of(changes[group])
    config = stored.model_copy(update=files | changes)
    overrides = {
        name: value
        for name in given.model_fields_set & set(READ_BY)
        if (value := getattr(given, name)) is None or value != getattr(stored, name)
    }
    return InferenceModel(
        config, source, tokenizer, None if which == UNTRAINED else checkpoint, overrides
    )


def _found(data: Data, root: Path) -> Data:
    """Return where the files are now. Rows that a program gave move with the run's folder."""

    def placed(source: DataSource) -> DataSource:
        kept = root / ROWS / Path(source.path).name
        is_moved = kept.is_file() and not Path(source.path).exists()
        return source.model_copy(update={"path": str(kept)}) if is_moved else source

    return list(map(placed, sources_in(data))) or None


def _unlike(given: Settings, checkpoint: Checkpoint) -> list[str]:
    """Return the settings that the user gave for the model, and that are not the run's."""
    anchored, stored = storable(given), checkpoint.config
    systems = [source.system_prompt for source in sources_in(checkpoint.settings().data)]

    def is_same(name: str) -> bool:  # A checkpoint's paths are absolute, and may have moved.
        tail = f"{os.sep}{getattr(given, name)}"
        if name == "system_prompt" and given.system_prompt in systems:
            return True
        return anchored[name] == stored.get(name) or str(stored.get(name)).endswith(tail)

    return [name for name in OF_THE_MODEL if name in given.model_fields_set and not is_same(name)]
