"""What a run starts from: its settings, data and model, read and checked before it starts."""

from collections.abc import Callable
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any, Self

import torch

from cloud_agents.checkpoints.export import Export
from cloud_agents.checkpoints.folder import TermFolder
from cloud_agents.checkpoints.state import RunFingerprint, RunState
from cloud_agents.checkpoints.store import CheckpointStore
from cloud_agents.config import Settings
from cloud_agents.data import Corpus, load_tokenizer, prepare
from cloud_agents.engine.batch import Task
from cloud_agents.engine.network import initial_weights
from cloud_agents.engine.replica import Replica
from cloud_agents.engine.source import ModelSource, describe, locate_pretrained
from cloud_agents.errors import ConfigError
from cloud_agents.jobs import Inner, Outcome
from cloud_agents.tensor_ops import Flat
from cloud_agents.training.plan import JobSpec, Plan
from cloud_agents.transport.codecs import CODECS
from cloud_agents.transport.vectors import round_trip


def tokenizer_for(config: Settings, commit: str | None) -> Any:
    if config.tokenizer is None and config.architecture is not None:
        raise ConfigError(
            "a model from scratch needs a tokenizer. Set tokenizer: bytes, a Hub id or a folder."
        )
    return load_tokenizer(
        config.tokenizer or config.model_id,
        revision=None if config.tokenizer else commit or config.model_revision,
        trust_remote_code=config.trust_remote_code,
    )


@dataclass
class Inputs:
    config: Settings
    corpus: Corpus
    source: ModelSource
    tokenizer: Any

    @classmethod
    def load(cls, config: Settings, progress: Callable[[int, int], None] | None = None) -> Self:
        earlier = CheckpointStore(config.output_dir).peek()
        pinned = None
        if earlier and earlier.config["model_revision"] == config.model_revision:
            pinned = earlier.fingerprint.source.base
        pretrained = locate_pretrained(config, pinned)
        tokenizer = tokenizer_for(config, pretrained.base.commit if pretrained else None)
        source = describe(config, tokenizer, pretrained)
        corpus = prepare(config, tokenizer, vocab_size=source.vocab_size, progress=progress)
        return cls(config, corpus, source, tokenizer)

    @cached_property
    def plan(self) -> Plan:
        return Plan(self.config, self.corpus)

    @cached_property
    def fingerprint(self) -> RunFingerprint:
        return RunFingerprint.of(self.config, self.source, self.corpus.sha256, self.plan.steps)

    @cached_property
    def inner(self) -> Inner | None:
        config = self.config
        if config.mode != "local":
            return None
        local = config.local_settings
        return Inner(
            **{key: local[key] for key in local.keys() & Inner.model_fields},
            beta2=config.adam_beta2,
            epsilon=config.adam_epsilon,
            weight_decay=config.weight_decay,
            max_grad_norm=config.max_grad_norm,
            schedule=asdict(self.fingerprint.schedule),
        )

    def compute(self, replica: Replica, share: JobSpec) -> Outcome:
        """Do a job here, and leave its gradient as an agent's would arrive."""
        task = Task(share.hands, self.config.batch_size, share.seed, True, share.step, self.inner)
        outcome = replica.perform(task)
        round_trip(CODECS[self.config.compression], replica.gradients)
        return outcome

    def initial_weights(self) -> Flat:
        return initial_weights(self.source.recipe, self.source.layout, self.source.folder)

    def replica(self, device: torch.device, threads: int) -> Replica:
        recipe = self.source.recipe
        return Replica.build(recipe, self.source.folder if recipe.base else None, device, threads)

    def export(self, weights: Flat, state: RunState, folder: TermFolder) -> None:
        folder.require_space(2 * weights.values.nbytes + 4 * self.source.frozen_weights)
        export = Export(self.fingerprint, state, weights.named, self.tokenizer)
        if export.has_adapter:
            with folder.writing("adapter") as partial:
                export.write_adapter(partial)
        with folder.writing("model") as partial:
            export.write_model(partial)
