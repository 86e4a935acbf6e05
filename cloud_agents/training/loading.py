"""Reading and checking a run's model and data, before anything is started."""

from collections.abc import Callable
from typing import Any, NamedTuple

from cloud_agents.checkpoints.base import with_kept_base
from cloud_agents.checkpoints.state import RunFingerprint
from cloud_agents.checkpoints.store import CheckpointStore
from cloud_agents.config import Settings
from cloud_agents.data import load_tokenizer
from cloud_agents.engine.source import describe, locate_pretrained
from cloud_agents.errors import ConfigError
from cloud_agents.objectives import SFT
from cloud_agents.training.plan import Plan


class LoadedRun(NamedTuple):
    """This is what `load_run` finds. No class is handed all of it."""

    plan: Plan
    fingerprint: RunFingerprint
    tokenizer: Any


def load_run(config: Settings, progress: Callable[[int, int], None] | None = None) -> LoadedRun:
    """Return the plan of the run's jobs, its fingerprint and its tokenizer."""
    earlier, pinned = CheckpointStore(config.output_dir).peek(), None
    config = with_kept_base(config)
    if earlier and earlier.config["model_revision"] == config.model_revision:
        pinned = earlier.fingerprint.source.base
    pretrained = locate_pretrained(config, pinned)
    tokenizer = tokenizer_for(config, pretrained.base.commit if pretrained else None)
    source = describe(config, tokenizer, pretrained)
    plan = Plan(config, SFT.read(config, tokenizer, source.vocab_size, progress), SFT)
    fingerprint = RunFingerprint.of(config, source, plan.corpus.sha256, plan.steps)
    return LoadedRun(plan, fingerprint, tokenizer)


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
