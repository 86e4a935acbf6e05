"""Reading and checking a run's model and data, before anything is started."""

import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from operator import attrgetter
from typing import Any, NamedTuple

from cloud_agents.checkpoints.base import own_copy
from cloud_agents.checkpoints.export import require_exportable
from cloud_agents.checkpoints.state import RunFingerprint
from cloud_agents.checkpoints.store import CheckpointStore
from cloud_agents.config import Settings
from cloud_agents.config.schema import OBJECTIVE_GROUPS, listed
from cloud_agents.data import Corpus, Encoder, prepare
from cloud_agents.data.example import questions_sha256
from cloud_agents.data.tokenizer import adapt, template_of
from cloud_agents.engine.architecture import config_of, context_of
from cloud_agents.engine.end_tokens import end_tokens
from cloud_agents.engine.pretrained import locate_pretrained
from cloud_agents.engine.source import ModelSource, describe
from cloud_agents.errors import ConfigError
from cloud_agents.objectives.evaluation import require_metric, require_questions
from cloud_agents.objectives.labels import Labels, unknown_labels, with_labels
from cloud_agents.objectives.score_functions import IN_A_FILE, KINDS, Function, Modules, load_scores
from cloud_agents.objectives.scoring import Scoring, Tools
from cloud_agents.objectives.tools import Toolbox
from cloud_agents.scores.classification import ACCURACY, MACRO_F1
from cloud_agents.training.memory import require_fit
from cloud_agents.training.plan import Plan
from cloud_agents.training.run_model import RunModel, tokenizer_of
from cloud_agents.training.starting_point import labels_taught, starting_point
from cloud_agents.training.teacher import teacher_of, with_teacher, with_teachers_weights

TOOL_KEYS = ("grpo.tools", "grpo.environment")


class LoadedRun(NamedTuple):
    """This is what `load_run` finds. No class is handed all of it."""

    plan: Plan
    fingerprint: RunFingerprint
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
    corpus = prepare(
        config, tokenizer, vocab_size=source.vocab_size, progress=progress, tools=scoring.schemas
    )
    config = with_labels(config, corpus.train, labels_taught(source))
    model = model._replace(config=config)
    require_exportable(config, source, tokenizer)
    downloads = any(each.download_bytes for each in source.unread)
    if downloads and not dry:
        require_fit(config, source, plan_of(model, corpus, scoring), alone=alone)
    if not (dry and downloads) or CheckpointStore(config.output_dir).paths():
        model = _with_weights(model)
    source, plan = model.source, plan_of(model, corpus, scoring)
    require_metric(plan.objective())
    fingerprint = RunFingerprint.from_settings(config, source, corpus.sha256, plan.steps)
    fingerprint.newly_read, fingerprint.held_out_sha256 = corpus.newly_read, corpus.held_out_sha256
    fingerprint.questions_sha256 = questions_sha256(corpus.held_out)
    fingerprint.rewards = {reward.name: reward.source for reward in scoring.rewards}
    fingerprint.tools = scoring.toolbox.source if scoring.toolbox else None
    fingerprint.has_fixed_jobs = plan.leaves.are_jobs
    return LoadedRun(plan, fingerprint, tokenizer)


def load_scoring(config: Settings, functions: Mapping[str, Function] | None) -> Scoring:
    objective, has_rewards = config.objective, config.objective_settings.has_rewards
    for name in OBJECTIVE_GROUPS:
        if name != objective and getattr(config, name) != Settings.model_fields[name].default:
            raise ConfigError(f"{name} is for objective: {name}, and this is {objective}")
    if config.rewards and not has_rewards:
        raise ConfigError(f"rewards are for objective: grpo, and this is {objective}")
    modules: Modules = {}  # A reward may read what a tool of its file has noted.
    toolbox = load_toolbox(config, functions, modules)
    rewards = load_scores("rewards", listed(config.rewards), functions or {}, modules)
    rewards += toolbox.rewards if toolbox else []
    if has_rewards and not rewards:
        raise ConfigError(f"objective: {objective} needs rewards: {KINDS}")
    scores = load_scores(
        "scores", listed(config.scores), functions or {}, modules if toolbox else {}
    )
    taken = {score.name for score in (*rewards, *scores)} & {ACCURACY, MACRO_F1}
    if config.labels and taken:
        raise ConfigError(f"labels gives a score called {min(taken)}. Rename your function.")
    most, timeout = config.max_new_tokens, config.reward_timeout
    return Scoring(rewards, scores, toolbox=toolbox, max_new_tokens=most, timeout=timeout)


def load_toolbox(
    config: Settings, functions: Mapping[str, Function] | None, modules: Modules
) -> Toolbox | None:
    if not config.objective_settings.uses_tools:
        return None
    if config.labels:
        raise ConfigError("labels make every answer one of them, so no tool is called. Remove one.")
    return Toolbox(config, functions or {}, modules)


def plan_of(model: RunModel, corpus: Corpus, scoring: Scoring) -> Plan:
    config = model.config
    plan = Plan(config, corpus, model.source.trained_weights)
    plan.teacher = teacher_of(model)
    if config.generates:
        scoring = replace(scoring, steps=plan.steps, steps_per_epoch=plan.steps_per_epoch)
        plan.scoring = with_decoding(
            scoring, config, model.source, Encoder(model.tokenizer, config, scoring.schemas)
        )
        require_questions(plan, plan.scoring)
        if labels := plan.scoring.labels:
            plan.corpus = replace(corpus, notes=(*corpus.notes, *unknown_labels(corpus, labels)))
    return plan


def with_decoding(
    scoring: Scoring, config: Settings, source: ModelSource, encoder: Encoder
) -> Scoring:
    """Add where the model's answers end, and how they turn into texts, labels or calls."""
    ends = end_tokens(source, encoder.end_tokens())
    labels = Labels(listed(config.labels), encoder, ends) if config.labels else None
    if box := scoring.toolbox:
        context = context_of(config_of(source.recipe, source.folder)) or sys.maxsize
        scoring = replace(scoring, tools=Tools(box, encoder, encoder.call_reader(), context))
    return replace(scoring, decode=partial(encoder.decode, ends=ends), ends=ends, labels=labels)


def load_model(config: Settings) -> RunModel:
    return _with_weights(describe_model(config))


def describe_model(config: Settings) -> RunModel:
    """Refuse whatever can be refused without the weights, which the source does not yet have."""
    earlier, pinned = CheckpointStore(config.output_dir).peek(), None
    if earlier and earlier.config["model_revision"] == config.model_revision:
        pinned = earlier.fingerprint.source.base
    began = earlier.fingerprint.source if earlier else None
    start = starting_point(config, began)
    pretrained = locate_pretrained(start, pinned, partial(own_copy, config.output_dir, began))
    if pretrained and pretrained.adapter:
        config = pretrained.adapter.applied_to(config)
    base, adapter = (pretrained.base, pretrained.adapter) if pretrained else (None, None)
    tokenizer = tokenizer_of(start, base, adapter.folder if adapter else None)
    template = template_of(config)
    tokens = adapt(tokenizer, config, template)
    source = describe(config, tokenizer, pretrained, tokens, began.recipe if began else None)
    source.chat_template = template
    return with_teacher(RunModel(config, source, tokenizer), earlier, describe_model)


def _with_weights(model: RunModel) -> RunModel:
    earlier = CheckpointStore(model.config.output_dir).peek()
    resumed = earlier.fingerprint.source.recipe if earlier else None
    source = model.source.with_weights(model.config, resumed)
    return model._replace(source=with_teachers_weights(model.config, source))


def require_named_code(
    stored: Settings, given: Settings, settings: Sequence[str] = ("rewards", "scores", *TOOL_KEYS)
) -> None:
    """Refuse to run a file that only a checkpoint names. It may have come from anyone."""
    for setting in settings:
        texts = listed(attrgetter(setting)(stored))
        for text in filter(IN_A_FILE.fullmatch, () if attrgetter(setting)(given) else texts):
            raise ConfigError(
                f"the run's {setting} are code in {text}. To allow it, give the run's --config, "
                f"or {setting}={text}"
            )
