"""What a run would do, told without starting it."""

import json
import re
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
import yaml

from cloud_agents.checkpoints.gguf.families import gguf_refusal
from cloud_agents.config import Settings
from cloud_agents.config.data_sources import sources_in
from cloud_agents.config.schema import OBJECTIVE_GROUPS
from cloud_agents.data import Corpus, Examples, render_example
from cloud_agents.data.split import WeightedRows
from cloud_agents.engine.architecture import config_of
from cloud_agents.engine.devices import choose_device
from cloud_agents.engine.memory import BARE
from cloud_agents.engine.source import ModelSource
from cloud_agents.reporting.fit import describe_disk, fit, judged
from cloud_agents.system.units import size, upper_bound
from cloud_agents.training.memory import budget_of_an_agent, planners_of_a_run
from cloud_agents.training.plan import Plan
from cloud_agents.training.preflight import (
    checkpoint_size,
    coordinator_memory,
    disk_needed,
    top_k_size,
)
from cloud_agents.transport.codecs import CODECS, for_updates

TEACHER_ADVICE = ". Set distill.teacher_quantization: nf4 or a lower max_length, or give it more"


def describe_run(
    config: Settings, plan: Plan, source: ModelSource, tokenizer: Any
) -> Iterator[str]:
    corpus = plan.corpus
    shown = config.model_dump(mode="json", exclude={"couchdb_url", "couchdb_password"})
    shown["learning_rate"] = config.peak_learning_rate
    shown["local"] = config.local_settings if config.mode == "local" else None
    shown |= {name: None for name in OBJECTIVE_GROUPS if name != config.objective}
    if config.architecture:
        del shown["model_id"]
    shown = {key: value for key, value in shown.items() if value is not None}
    yield "# Settings\n" + yaml.safe_dump(shown, sort_keys=False, allow_unicode=True)

    trained = source.trained_weights
    leaves = len(plan.split(1, trains=not config.is_on_policy).leaves)
    yield "# Plan"
    yield f"steps: {plan.steps} ({plan.steps_per_epoch} an epoch)"
    unit = f"{config.objective_settings.example}s"
    parts = f"{leaves} part(s), so a step has work for up to {leaves} agent(s)"
    yield f"global batch: {config.global_batch} {unit} in {parts}"
    yield f"weights: {trained:,} trained, {source.frozen_weights:,} frozen"
    if left_out := {re.sub(r"\.\d+\b", ".*", path) for path in source.recipe.left_out}:
        yield f"left as they are: {', '.join(sorted(left_out))}"
    device = choose_device(config.agent_device)
    agent = fit(config, source, tokenizer, plan.longest_row, device)
    yield f"memory of an agent: {upper_bound(agent.needed)}, so {agent.text}"
    buffers = max(1, plan.leaves.levels(leaves))
    coordinator = BARE["cpu"] + coordinator_memory(config, source) + 4 * trained * buffers
    yield f"memory of the coordinator: about {size(coordinator)}"
    up = CODECS[config.compression].size(trained) / config.steps_per_round
    down = for_updates(config.compression).size(trained) / config.steps_per_round
    yield f"bytes a step: {size(up)} up for each job, {size(down)} down to each agent"
    disk, each = disk_needed(config, plan, source), checkpoint_size(config, source)
    yield f"disk: up to {size(disk)}, in checkpoints of {size(each)} and the export"
    yield f"disk for the base: {describe_disk(agent)}"
    if source.teacher:
        yield from _teacher(plan, source, source.teacher, device)
    refusal = gguf_refusal(config_of(source.recipe, source.folder), tokenizer)
    yield f"export to GGUF: {f'no, since {refusal}' if refusal else 'yes'}"

    yield from _sources(config, corpus, tokenizer)
    if config.labels:
        yield f"labels: {json.dumps(config.labels, ensure_ascii=False)}"
    yield from (f"note: {note}" for note in corpus.notes)
    if corpus.lengths:
        yield f"lengths: {corpus.lengths}"
    yield f"held out: {len(corpus.held_out) // config.rows_together}"
    yield f"examples: {plan.examples}"
    yield f"data_sha256: {corpus.sha256}"


def _teacher(
    plan: Plan, source: ModelSource, teacher: ModelSource, device: torch.device
) -> Iterator[str]:
    config = plan.config
    planner = planners_of_a_run(source, plan, budget_of_an_agent(config, device))[-1]
    found = judged(config, teacher, planner, lambda: TEACHER_ADVICE)
    when = "beside the student" if config.is_on_policy else "before the first step"
    yield f"the teacher: {teacher.frozen_weights:,} weights, which agents hold {when}"
    yield f"memory of an agent with the teacher: {upper_bound(found.needed)}, so {found.text}"
    yield f"disk for the teacher: {describe_disk(found)}"
    if kept := top_k_size(plan):
        yield f"disk for the teacher's top k: about {size(kept)}, which the run's disk includes"


def _sources(config: Settings, corpus: Corpus, tokenizer: Any) -> Iterator[str]:
    """Yield an example of each source. Of several, also say how much of a pass each one is."""
    together, sources = config.rows_together, corpus.train.sources

    def example(rows: Examples) -> str:
        first = (render_example(rows[row], tokenizer) for row in range(min(together, len(rows))))
        return "\n\nrather than\n\n".join(first) + "\n"

    entries = sources_in(config.data)
    if len(entries) == 1 and entries[0].weight == 1:
        yield f"\n# The first example\n{example(corpus.train)}"
        return
    tokens = np.zeros((len(sources), 2), np.int64)
    for own, rows in zip(tokens, sources.values(), strict=True):
        for row in (rows[index] for index in range(len(rows))):
            own += len(row.tokens), row.counted.sum()
    shares = tokens / tokens.sum(0).clip(1)
    for entry, (name, rows), share in zip(entries, sources.items(), shares, strict=True):
        held_out = () if config.eval_data else corpus.held_out.sources.get(name, ())
        distinct = len(rows.rows if isinstance(rows, WeightedRows) else rows)
        yield f"\n# The source {name}"
        yield (
            f"rows: {distinct // together:,} with a weight of {entry.weight:g}, so "
            f"{len(rows) // together:,} in a pass, and {len(held_out) // together:,} more held out"
        )
        yield "share of tokens: {:.1%}, and {:.1%} of those that count in the loss".format(*share)
        yield example(rows)
