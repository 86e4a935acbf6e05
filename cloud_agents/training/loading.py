"""Reading and checking a run's model and data, before anything is started."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from cloud_agents.checkpoints.base import kept_base, with_kept_base
from cloud_agents.checkpoints.checkpoint import Checkpoint
from cloud_agents.checkpoints.export import require_exportable
from cloud_agents.checkpoints.state import RunFingerprint
from cloud_agents.checkpoints.store import CheckpointStore
from cloud_agents.config import Settings
from cloud_agents.config.schema import OBJECTIVE_GROUPS, listed
from cloud_agents.data import Corpus, Encoder, load_tokenizer, prepare
from cloud_agents.data.tokenizer import adapt, has_tokenizer, template_of
from cloud_agents.engine.adapters import base_named_by
from cloud_agents.engine.files import folder_sha256
from cloud_agents.engine.generation import end_tokens
from cloud_agents.engine.pretrained import locate_pretrained
from cloud_agents.engine.source import ModelSource, describe
from cloud_agents.errors import ConfigError
from cloud_agents.jobs import Base
from cloud_agents.objectives.evaluation import require_questions
from cloud_agents.objectives.score_functions import IN_A_FILE, KINDS, Function, load_scores
from cloud_agents.objectives.scoring import Scoring
from cloud_agents.training.plan import Plan
from cloud_agents.training.room import require_fit


class LoadedRun(NamedTuple):
    """This is what `load_run` finds. No class is handed all of it."""

    plan: Plan
    fingerprint: RunFingerprint
    tokenizer: Any


class RunModel(NamedTuple):
    """`config` has the settings that follow from the model too, such as an adapter's."""

    config: Settings
    source: ModelSource
    tokenizer: Any


def load_run(
    config: Settings,
    progress: Callable[[int, int], None] | None = None,
    functions: Mapping[str, Function] | None = None,
    *,
    alone: bool = False,
    dry: bool = False,
) -> LoadedRun:
    """Return the plan of the run's jobs, its fingerprint and its tokenizer.

    A run is `alone` if it has only the agents that it starts. A new `dry` one downloads no weights.
    """
    scoring = load_scoring(config, functions)
    model = config, source, tokenizer = describe_model(config)
    corpus = prepare(config, tokenizer, vocab_size=source.vocab_size, progress=progress)
    require_exportable(config, source, tokenizer)
    if source.download_bytes and not dry:
        require_fit(config, source, plan_of(model, corpus, scoring).workload(source), alone=alone)
    if not (dry and source.download_bytes) or CheckpointStore(config.output_dir).paths():
        model = _with_weights(model)
    source, plan = model.source, plan_of(model, corpus, scoring)
    fingerprint = RunFingerprint.from_settings(config, source, corpus.sha256, plan.steps)
    fingerprint.newly_read, fingerprint.held_out_sha256 = corpus.newly_read, corpus.held_out_sha256
    fingerprint.rewards = {reward.name: reward.source for reward in scoring.rewards}
    fingerprint.has_fixed_jobs = plan.leaves.are_jobs
    return LoadedRun(plan, fingerprint, tokenizer)


def load_scoring(config: Settings, functions: Mapping[str, Function] | None) -> Scoring:
    objective, has_rewards = config.objective, config.objective_settings.has_rewards
    for name in OBJECTIVE_GROUPS:
        if name != objective and getattr(config, name) != Settings.model_fields[name].default:
            raise ConfigError(f"{name} is for objective: {name}, and this is {objective}")
    if config.rewards and not has_rewards:
        raise ConfigError(f"rewards are for objective: grpo, and this is {objective}")
    if has_rewards and not config.rewards:
        raise ConfigError(f"objective: {objective} needs rewards: {KINDS}")
    rewards, scores = (
        load_scores(setting, listed(getattr(config, setting)), functions or {})
        for setting in ("rewards", "scores")
    )
    return Scoring(
        rewards, scores, max_new_tokens=config.max_new_tokens, timeout=config.reward_timeout
    )


def plan_of(model: RunModel, corpus: Corpus, scoring: Scoring) -> Plan:
    plan = Plan(model.config, corpus, model.source.trained_weights)
    if scoring.all:
        encoder = Encoder(model.tokenizer, model.config)
        ends = end_tokens(model.source, encoder.end_tokens())
        plan.scoring = replace(
            scoring,
            decode=partial(encoder.decode, ends=ends),
            ends=ends,
            steps=plan.steps,
            steps_per_epoch=plan.steps_per_epoch,
        )
        require_questions(plan, scoring)
    return plan


def load_model(config: Settings) -> RunModel:
    return _with_weights(describe_model(config))


def describe_model(config: Settings) -> RunModel:
    """Refuse whatever can be refused without the weights, which the source does not yet have."""
    earlier, pinned = CheckpointStore(config.output_dir).peek(), None
    if earlier and earlier.config["model_revision"] == config.model_revision:
        pinned = earlier.fingerprint.source.base
    pretrained = locate_pretrained(kept := with_kept_base(config), pinned)
    if pretrained and pretrained.adapter:
        config = pretrained.adapter.applied_to(config)
    base, adapter = (pretrained.base, pretrained.adapter) if pretrained else (None, None)
    tokenizer = _tokenizer(kept, base, adapter.folder if adapter else None)
    template = template_of(config)
    tokens = adapt(tokenizer, config, template)
    resumed = earlier.fingerprint.source.recipe if earlier else None
    source = describe(config, tokenizer, pretrained, tokens, resumed)
    source.chat_template = template
    return RunModel(config, source, tokenizer)


def _with_weights(model: RunModel) -> RunModel:
    earlier = CheckpointStore(model.config.output_dir).peek()
    resumed = earlier.fingerprint.source.recipe if earlier else None
    return model._replace(source=model.source.with_weights(model.config, resumed))


def require_named_code(stored: Settings, given: Settings) -> None:
    """Refuse to run a file that only a checkpoint names. It may have come from anyone."""
    for setting in {"rewards", "scores"} - given.model_fields_set:
        for text in filter(IN_A_FILE.fullmatch, listed(getattr(stored, setting))):
            raise ConfigError(
                f"the run's {setting} are code in {text}. To allow it, give the run's --config, "
                f"or {setting}={text}"
            )


def open_checkpoint(checkpoint: Checkpoint, config: Settings) -> RunModel:
    """Return its settings, source and tokenizer. The source names the run's own copy of the base.

    Only the user, never the file, can allow a model's code.
    """
    source = checkpoint.fingerprint.source
    if source.recipe.remote_code and not config.trust_remote_code:
        raise ConfigError("this model brings code of its own. Allow it: trust_remote_code=true")
    own = config.model_dump(include={"trust_remote_code", "agent_memory_gb"})
    stored = checkpoint.settings(**own)
    kept, code = kept_base(config.output_dir), source.recipe.remote_code
    if kept and source.base and folder_sha256(kept, code) == source.base.sha256:
        source.folder, stored = kept, stored.model_copy(update={"model_id": str(kept)})
    tokenizer = _tokenizer(stored, source.base, source.adapter)
    adapt(tokenizer, stored, source.chat_template)
    return RunModel(stored, source, tokenizer)


def _tokenizer(config: Settings, base: Base | None, adapter: Path | None) -> Any:
    """Load the one that the settings name, or else the adapter's, or else the base's."""
    name, revision = config.tokenizer, None
    if name is None and config.architecture is not None:
        raise ConfigError(
            "a model from scratch needs a tokenizer. Set tokenizer: bytes, a Hub id or a folder."
        )
    if name is None and adapter and has_tokenizer(adapter):
        name = str(adapter)
    elif name is None:
        name = base_named_by(adapter) if adapter else config.model_id
        revision = (base and base.commit) or (None if adapter else config.model_revision)
    return load_tokenizer(name, revision=revision, trust_remote_code=config.trust_remote_code)
