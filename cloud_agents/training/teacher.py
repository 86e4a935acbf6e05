"""Finding the teacher that the settings name, and checking that it can teach this student."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from cloud_agents.checkpoints.base import starts_folder
from cloud_agents.checkpoints.checkpoint import Checkpoint
from cloud_agents.config import Lora, Settings
from cloud_agents.config.objectives import Distill
from cloud_agents.engine import architecture
from cloud_agents.engine.adapters import adapter_sha256, plain_name
from cloud_agents.engine.pretrained import Pretrained
from cloud_agents.engine.source import ModelSource, describe
from cloud_agents.errors import ConfigError
from cloud_agents.jobs import TopK
from cloud_agents.objectives.batches import Teacher
from cloud_agents.training.run_model import RunModel
from cloud_agents.training.starting_point import starting_point
from cloud_agents.work.saved import SavedOutputs

FOLDER = "teacher"


def with_teacher(
    student: RunModel, earlier: Checkpoint | None, describe_model: Callable[[Settings], RunModel]
) -> RunModel:
    """Give the source the settings' teacher, if any. It needs no weights, nor one that is known."""
    config, teacher = student.config, None
    if config.objective_settings.has_teacher:
        _require_usable(config.distill)
        teacher = _known(config, earlier) or _described(student, describe_model)
    return student._replace(source=student.source.model_copy(update={"teacher": teacher}))


def with_teachers_weights(config: Settings, source: ModelSource) -> ModelSource:
    if not (source.teacher and source.teacher.unread):
        return source
    with _about_the_teacher():
        teacher = source.teacher.with_weights(_settings_of_the_teacher(config))
    return source.model_copy(update={"teacher": teacher})


def locate_teacher(config: Settings, source: ModelSource) -> ModelSource:
    """Return the teacher, once its files are known to be here."""
    teacher = source.teacher
    assert teacher
    with _about_the_teacher():
        own = teacher.adapter or teacher.folder
        if own and starts_folder() in own.parents and not own.exists():
            starting_point(_settings_of_the_teacher(config), None)  # A run is exported anew.
        teacher.folder = teacher.locate()
        if teacher.adapter and adapter_sha256(teacher.adapter) != teacher.adapter_sha256:
            raise ConfigError(f"its adapter is no longer in {teacher.adapter}. Put it back there.")
    return teacher


def teacher_of(model: RunModel) -> Teacher | None:
    config, source, tokenizer = model
    if not (teacher := source.teacher):
        return None
    vocabulary = min(len(tokenizer), source.vocab_size, teacher.vocab_size)
    k = 1 if config.is_on_policy else min(config.distill.top_k, vocabulary)
    recipe = teacher.recipe
    name = f"{teacher.sha256}-{recipe.quantization}-{recipe.precision}-{config.distill.temperature}"
    return Teacher(
        TopK(k=k, vocabulary=vocabulary), SavedOutputs(config.output_dir / FOLDER / name)
    )


def _require_usable(settings: Distill) -> None:
    if not settings.teacher:
        raise ConfigError("objective: distill needs distill.teacher: a Hub id, a folder or a run")
    for name in ("top_k", "sft_weight") if settings.on_policy else ():
        if getattr(settings, name) not in (0, Distill.model_fields[name].default):
            raise ConfigError(f"distill.on_policy has no use for distill.{name}. Remove one.")


def _known(config: Settings, earlier: Checkpoint | None) -> ModelSource | None:
    """Return the run's own teacher, which keeps its commit, and may be gone after its pass."""
    if not (earlier and (teacher := earlier.fingerprint.source.teacher)):
        return None
    was, now = earlier.settings().distill, config.distill
    is_named = was.teacher in (now.teacher, str(Path(str(now.teacher)).absolute()))
    is_of_the_hub = teacher.base and teacher.base.hub_id and not teacher.adapter
    is_allowed = config.trust_remote_code or not teacher.recipe.remote_code
    is_same = is_named and was.teacher_quantization == now.teacher_quantization
    return (
        teacher if is_same and is_allowed and (is_of_the_hub or not config.is_on_policy) else None
    )


def _described(student: RunModel, describe_model: Callable[[Settings], RunModel]) -> ModelSource:
    """Only a base under an adapter is quantised or streamed. So it gets one that adds nothing."""
    with _about_the_teacher():
        config, source, tokenizer = describe_model(_settings_of_the_teacher(student.config))
        _require_same_tokens(tokenizer, student.tokenizer)
        _require_context(source, student)
        if source.adapter:
            return source
        assert source.base and source.folder
        first = plain_name(next(iter(source.layout))).partition(".lora_")[0]
        least = config.model_copy(update={"lora": Lora(r=1, target_modules=[first])})
        return describe(least, tokenizer, Pretrained(source.base, source.folder))


def _settings_of_the_teacher(config: Settings) -> Settings:
    return Settings(
        model_id=str(config.distill.teacher),
        quantization=config.distill.teacher_quantization,
        lora=Lora(),
        output_dir=config.output_dir / FOLDER,
        **config.model_dump(include={"trust_remote_code", "precision", "max_length"}),
    )


def _require_same_tokens(teachers: Any, students: Any) -> None:
    own, other = teachers.get_vocab(), students.get_vocab()
    if differing := {token for token, _ in own.items() ^ other.items()}:
        token = min(differing, key=lambda each: (own.get(each, other.get(each)), each))
        ids = [f"the id {ids[token]}" if token in ids else "no id" for ids in (own, other)]
        raise ConfigError(
            f"its tokens differ from the student's. {token!r} has {ids[0]} for the teacher and "
            f"{ids[1]} for the student, and {len(differing) - 1:,} more differ. "
            "Choose two models that share a tokenizer, and add no special_tokens."
        )


def _require_context(teacher: ModelSource, student: RunModel) -> None:
    config = student.config
    own, students = (
        architecture.context_of(architecture.config_of(each.recipe, each.folder)) or float("inf")
        for each in (teacher, student.source)
    )
    if config.is_on_policy and own < min(students, config.max_length + config.max_new_tokens):
        raise ConfigError(f"it reads at most {own} tokens. Lower max_length or max_new_tokens.")


@contextmanager
def _about_the_teacher() -> Iterator[None]:
    try:
        yield
    except ConfigError as error:
        text = str(error).removeprefix("model_id: ").replace("model_id", "distill.teacher")
        raise ConfigError(f"distill.teacher: {text}") from None
