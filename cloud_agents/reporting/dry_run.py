"""What a run would do, told without starting it."""

from collections.abc import Iterator
from typing import Any

import yaml

from cloud_agents.config import Settings
from cloud_agents.data import Examples, render_example
from cloud_agents.engine.devices import bytes_per_weight
from cloud_agents.engine.source import ModelSource
from cloud_agents.reporting.units import size
from cloud_agents.training.plan import Plan
from cloud_agents.training.preflight import checkpoint_size, coordinator_memory, disk_needed
from cloud_agents.transport.codecs import CODECS, for_updates

BARE_PROCESS = 500e6  # Python with torch and transformers imported
ACTIVATIONS_PER_WIDTH = 28  # values that a layer keeps, for each token and unit of width
LOGIT_COPIES = 3
ROWS_MEASURED = 50_000  # Among more than these, one is taken to be of full length.


def describe_run(
    config: Settings, plan: Plan, source: ModelSource, tokenizer: Any
) -> Iterator[str]:
    corpus = plan.corpus
    shown = config.model_dump(mode="json", exclude={"couchdb_url", "couchdb_password"})
    shown["learning_rate"] = config.peak_learning_rate
    shown["local"] = config.local_settings if config.mode == "local" else None
    if config.architecture:
        del shown["model_id"]
    shown = {key: value for key, value in shown.items() if value is not None}
    yield "# Settings\n" + yaml.safe_dump(shown, sort_keys=False, allow_unicode=True)

    trained = source.trained_weights
    jobs = min(config.jobs_per_step, len(corpus.train))
    yield "# Plan"
    yield f"steps: {plan.steps} ({plan.steps_per_epoch} an epoch)"
    yield f"global batch: {config.global_batch} sequences in {jobs} jobs"
    yield f"weights: {trained:,} trained, {source.frozen_weights:,} frozen"
    agent = _agent_memory(config, source, corpus.train, trained)
    yield f"memory of an agent: up to about {size(agent)}"
    coordinator = BARE_PROCESS + coordinator_memory(config, source) + 4 * trained
    export = coordinator + 4 * (trained + source.frozen_weights)
    yield f"memory of the coordinator: about {size(coordinator)}, {size(export)} to export"
    up = jobs * CODECS[config.compression].size(trained) / config.steps_per_round
    down = for_updates(config.compression).size(trained) / config.steps_per_round
    yield f"bytes a step: {size(up)} up, {size(down)} down to each agent"
    disk, each = disk_needed(config, plan, source), checkpoint_size(config, source)
    yield f"disk: up to {size(disk)}, in checkpoints of {size(each)} and the exported model"

    yield "\n# The first example\n" + render_example(corpus.train[0], tokenizer) + "\n"
    yield from (f"note: {note}" for note in corpus.notes)
    yield f"held out: {len(corpus.held_out)}"
    yield f"examples: {len(corpus.train)}"
    yield f"data_sha256: {corpus.sha256}"


def _agent_memory(config: Settings, source: ModelSource, rows: Examples, trained: int) -> float:
    """Return the bytes for a micro-batch of the longest rows, as if all tokens counted."""
    value = 2 if config.precision in ("bf16", "fp16") else 4
    layers = 2 if config.gradient_checkpointing else source.layers
    per_token = value * ACTIVATIONS_PER_WIDTH * source.width * layers
    per_token += 4 * LOGIT_COPIES * source.vocab_size * (1 + source.recipe.mtp_heads)
    longest = config.max_length
    if len(rows) <= ROWS_MEASURED:
        longest = max(len(rows[index].tokens) for index in range(len(rows)))
    activations = per_token * config.batch_size * longest
    per_weight = bytes_per_weight(local=config.mode == "local")
    return BARE_PROCESS + per_weight * trained + value * source.frozen_weights + activations
