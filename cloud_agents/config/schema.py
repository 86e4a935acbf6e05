"""Every setting, with its type, bounds and default. `docs/settings.md` is checked against this."""

import re
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, SecretStr, field_validator, model_validator

from cloud_agents.config.criterion import LOSS, Criterion
from cloud_agents.config.data_sources import Columns, Data, DataSource, Template, sources_in
from cloud_agents.config.groups import Amount, Count, Fraction, Positive, SettingsGroup, Whole
from cloud_agents.config.objectives import Distill, Dpo, Grpo, ObjectiveSettings, Sft
from cloud_agents.system.text import normalise

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TRUTH = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
MAX_LABELS = 1000
BUILT_IN_SCORE = re.compile(r"(?s)exact|number|json|regex:.*")


def listed(value: str | list[str] | None) -> list[str]:
    return [value] if isinstance(value, str) else list(value or ())


class Lora(SettingsGroup):
    r: Count = 16
    alpha: Positive = 32
    dropout: Fraction = 0.0
    target_modules: str | list[str] = "all-linear"
    modules_to_save: str | list[str] | None = None
    use_rslora: bool = False

    def stated(self) -> dict[str, Any]:
        """Return the keys, but those that version 0.1.0 lacked only where they are used."""
        later = {"modules_to_save": listed(self.modules_to_save), "use_rslora": self.use_rslora}
        return self.model_dump(exclude=set(later)) | {key: v for key, v in later.items() if v}


class MultiTokenPrediction(SettingsGroup):
    heads: Annotated[int, Field(ge=1, le=16)] = 1
    loss_weight: Positive = 0.3


class Local(SettingsGroup):
    """These are the two optimizers of `mode: local`. Those left out depend on the kind of run."""

    optimizer: Literal["adamw", "muon", "sgd"] | None = None
    rate_factor: Positive | None = None
    beta1: Fraction | None = None
    warmup_steps: Whole = 2
    outer_rate: Positive = 0.6
    outer_rate_end: Amount = 0.5
    outer_momentum: Fraction = 0.3
    overlap: bool = True


LOCAL_FROM_SCRATCH = {"optimizer": "muon", "rate_factor": 7.0, "beta1": 0.9}
LOCAL_FINE_TUNING = {"optimizer": "adamw", "rate_factor": 0.5, "beta1": 0.7}


class Settings(SettingsGroup):
    """These are one run's settings.

    `load_settings` fills them from the command line, YAML and `.env`.
    """

    # The model
    model_id: str = DEFAULT_MODEL
    model_revision: str | None = None
    trust_remote_code: bool = False
    lora: Lora | None = None
    quantization: Literal["none", "nf4"] = "none"
    architecture: dict[str, Any] | None = None
    tokenizer: str | None = None
    special_tokens: str | list[str] | None = None
    router_aux_loss_coef: Amount | None = None
    multi_token_prediction: MultiTokenPrediction | None = None

    # The data
    data: Data = None
    eval_data: Data = None
    eval_fraction: Fraction = 0.05
    max_eval_examples: Count = 512
    columns: Columns = Columns()
    prompt_template: Template | None = None
    labels: str | list[str] | None = None
    max_length: Annotated[int, Field(ge=2)] = 512
    chat_template: bool | str | None = None
    system_prompt: str | None = None
    encoding: str | None = None
    reread_data: bool = False

    # The objective
    objective: Literal["sft", "dpo", "grpo", "distill"] = "sft"
    dpo: Dpo = Dpo()
    grpo: Grpo = Grpo()
    distill: Distill = Distill()
    rewards: str | list[str] | None = None
    scores: str | list[str] | None = None
    reward_timeout: Positive = 600
    max_new_tokens: Annotated[int, Field(ge=1, le=2**20)] = 256

    # The batch and the length of the run
    global_batch_size: Count | None = None
    batch_size: Count | None = None
    gradient_accumulation_steps: Count | None = None
    jobs_per_step: Annotated[int, Field(ge=1, le=10_000)] | None = None
    num_epochs: Count = 1
    steps_per_epoch: Count | None = None
    max_steps: Count | None = None
    early_stopping_patience: Count | None = None
    early_stopping_threshold: Amount = 0.0
    metric_for_best_model: str = LOSS
    greater_is_better: bool | None = None

    # The optimizer
    optimizer: Literal["adamw", "sgd"] = "adamw"
    learning_rate: Positive | None = None
    lr_scheduler: Literal["cosine", "linear", "constant"] = "cosine"
    warmup_steps: Whole = 0
    warmup_ratio: Annotated[float, Field(ge=0, le=1)] = 0.0
    lr_decay_steps: Count | None = None
    min_lr: Amount = 0.0
    weight_decay: Amount = 0.0
    adam_beta1: Fraction = 0.9
    adam_beta2: Fraction = 0.95
    adam_epsilon: Positive = 1e-8
    max_grad_norm: Amount = 1.0
    seed: Annotated[int, Field(ge=0, lt=2**32)] = 0

    # The computation
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    gradient_checkpointing: bool = False

    # The output
    output_dir: Path = Path("runs/default")
    run_name: str | None = None
    eval_steps: Count | None = None
    save_steps: Count | None = None
    save_minutes: Positive = 10
    save_total_limit: Count = 3
    keep_epochs: Count | None = None
    show_answers: Whole = 0
    export_dtype: Literal["fp32", "bf16", "fp16"] | None = None
    merge_adapter: bool = True
    report_to: str | list[str] | None = None

    # The agents
    agents: Whole | Literal["auto"] = "auto"
    agent_device: Literal["auto", "cpu", "cuda", "mps"] = "auto"
    agent_threads: Count | None = None
    agent_memory_gb: Positive | None = None
    agent_devices: Count = 1
    agent_parallel: Literal["auto", "ddp", "fsdp", "pipeline"] = "auto"
    ray_address: str | None = None
    lease_seconds: Annotated[float, Field(ge=1)] = 15
    job_timeout: Positive = 300
    audit_fraction: Annotated[float, Field(ge=0, le=1)] = 0.0
    checkpoint_replicas: Annotated[int, Field(ge=0, le=16)] = 0

    # The links
    mode: Literal["sync", "local", "async"] = "sync"
    compression: Literal["none", "fp16", "int8", "int4"] = "none"
    overlap: bool = False
    local_steps: Annotated[int, Field(ge=1, le=1000)] = 16
    local: Local = Local()
    max_staleness: Whole = 8

    # The pool
    pool: bool | Literal["auto"] = "auto"
    tensor_store: str = "auto"
    embedded_database: Literal["auto", "couchdb", "sqlite"] = "auto"
    open_to_lan: bool = False
    couchdb_url: str | None = Field(default=None, repr=False)
    couchdb_user: str | None = None
    couchdb_password: SecretStr | None = None
    couchdb_password_file: Path | None = None
    couchdb_database: Annotated[str, Field(pattern=r"^[a-z][a-z0-9_]{0,63}$")] = "cloud_agents"
    couchdb_ca_file: Path | None = None

    @field_validator("chat_template")
    @classmethod
    def _take_a_truth_value(cls, value: bool | str | None) -> bool | str | None:
        return TRUTH.get(value.lower(), value) if isinstance(value, str) else value

    @field_validator("labels")
    @classmethod
    def _check_labels(cls, labels: str | list[str] | None) -> str | list[str] | None:
        if labels is None or labels == "auto":
            return labels
        texts = [normalise(label).strip() for label in listed(labels)]
        if not 2 <= len(set(texts)) == len(texts) <= MAX_LABELS:
            raise ValueError(f"auto, or a list of 2 to {MAX_LABELS:,} different answers: [yes, no]")
        return texts

    @field_validator("report_to")
    @classmethod
    def _check_trackers(cls, names: str | list[str] | None) -> str | list[str] | None:
        if not set(listed(names)) <= {"wandb", "mlflow"}:
            raise ValueError("wandb, mlflow or a list of both")
        return names

    @field_validator("encoding")
    @classmethod
    def _check_encoding(cls, name: str | None) -> str | None:
        try:
            "a".encode(name or "utf-8")
        except (LookupError, UnicodeError):
            raise ValueError("the name of an encoding, such as cp1251, gbk or shift_jis") from None
        return name

    @model_validator(mode="after")
    def _check_combinations(self) -> Self:
        if self.architecture is not None and "model_type" not in self.architecture:
            raise ValueError("architecture needs a model_type, such as {model_type: gpt2}")
        if self.architecture is not None and self.lora is not None:
            raise ValueError("lora adapts a trained model: remove lora, or remove architecture")
        if self.warmup_steps and self.warmup_ratio:
            raise ValueError("give warmup_steps or warmup_ratio, not both")
        if self.min_lr > self.peak_learning_rate:
            raise ValueError(f"min_lr is above learning_rate ({self.peak_learning_rate:g})")
        if self.early_stopping_patience and not self.eval_steps:
            raise ValueError("early_stopping_patience counts evaluations: set eval_steps too")
        if self.overlap and self.mode != "sync":
            instead = "Set local.overlap instead" if self.mode == "local" else "Remove it"
            raise ValueError(f"overlap is for mode: sync, and this is mode: {self.mode}. {instead}")
        if self.ray_address and not (self.couchdb_url or self.open_to_lan or self.pool is True):
            raise ValueError(
                "the agents at ray_address must reach the database: set COUCHDB_URL, "
                "pool: true or open_to_lan: true"
            )
        if self.pool is True and self.own_pool_settings:
            raise ValueError(
                f"pool: true takes the standing pool. Remove {self.own_pool_settings[0]}"
            )
        return self

    @model_validator(mode="after")
    def _check_batch(self) -> Self:
        has_all = self.batch_size and self.gradient_accumulation_steps and self.jobs_per_step
        if has_all and self.global_batch != self.batch_product:
            raise ValueError(
                f"global_batch_size is {self.global_batch}, and batch_size x "
                f"gradient_accumulation_steps x jobs_per_step is {self.batch_product}. "
                "Remove gradient_accumulation_steps, or global_batch_size"
            )
        return self

    @model_validator(mode="after")
    def _check_objective(self) -> Self:
        objective = self.objective_settings
        if self.is_on_policy and self.mode != "sync":
            raise ValueError(
                f"mode: {self.mode} cannot serve objective: {self.objective}, whose answers are "
                "scored between any two steps. Use mode: sync, with overlap: true on a slow link"
            )
        has_extra_losses = self.multi_token_prediction or self.router_aux_loss_coef
        if has_extra_losses and not objective.is_cross_entropy:
            raise ValueError("multi_token_prediction and router_aux_loss_coef need objective: sft")
        if self.generates and self.agent_parallel in ("fsdp", "pipeline"):
            raise ValueError(
                "this run needs answers, which a model that is split over devices cannot generate. "
                "Set agent_parallel: ddp"
            )
        if self.agent_memory_gb and (self.agent_devices > 1 or self.agent_parallel != "auto"):
            raise ValueError(
                "agent_memory_gb is for agents of one device. "
                "Remove it, or agent_devices and agent_parallel"
            )
        return self

    @property
    def own_pool_settings(self) -> list[str]:
        """Return the given settings that keep a run off the standing pool."""
        names = ("couchdb_url", "embedded_database", "open_to_lan", "tensor_store")
        return [n for n in names if n in self.model_fields_set and getattr(self, n) is not None]

    @property
    def global_batch(self) -> int:
        return self.global_batch_size or self.batch_product

    @property
    def batch_product(self) -> int:
        return self.BATCH_SIZE * self.GRADIENT_ACCUMULATION_STEPS * self.jobs

    @property
    def jobs(self) -> int:
        """Return how many jobs a step has wherever their size is fixed."""
        return self.jobs_per_step or 2

    @property
    def has_fixed_jobs(self) -> bool:
        """Say whether no tree can serve. int4 is too coarse to be applied at each of its levels."""
        return self.mode != "sync" or self.compression == "int4"

    def batch_changes(self, global_batch: int, **more: int) -> dict[str, object]:
        """Return the settings that give this global batch, whichever of the others are set."""
        unset = {"gradient_accumulation_steps": None} if self.gradient_accumulation_steps else {}
        return {"global_batch_size": global_batch, **more, **unset}

    @property
    def rows_together(self) -> int:
        """Return how many rows of the data make one example."""
        return 2 if self.objective_settings.example == "pair" else 1

    @property
    def exports(self) -> list[str]:
        """Return the folders that a finished run writes, in their order."""
        if not self.lora:
            return ["model"]
        return ["adapter", "model"] if self.merge_adapter else ["adapter"]

    @property
    def is_on_policy(self) -> bool:
        """Say whether each step trains on answers that the model has just generated."""
        return self.objective_settings.sampling_temperature is not None

    @property
    def generates(self) -> bool:
        return self.is_on_policy or bool(self.scores or self.labels)

    @property
    def criterion(self) -> Criterion:
        """Return what makes a model the best. As in Hugging Face's Trainer, `eval_` is optional."""
        metric, greater = self.metric_for_best_model.removeprefix("eval_"), self.greater_is_better
        is_loss = metric.endswith("loss") or metric == "kl"
        return Criterion(
            LOSS if metric == "loss" else metric, not is_loss if greater is None else greater
        )

    def for_source(self, source: DataSource) -> Self:
        return self.model_copy(update=source.own)

    @property
    def for_prompts(self) -> Self:
        """Return the settings by which a typed prompt is asked.

        Without a `prompt_template` of the run's, those are of the first source that has one, or
        else of the first that has a system prompt where the run has none.
        """
        for name in ("prompt_template", "system_prompt"):
            if getattr(self, name):
                break
            for source in sources_in(self.data):
                if source.own.get(name):
                    return self.for_source(source)
        return self

    @property
    def rewards_read_columns(self) -> bool:
        """Whether a reward or an environment is the user's own, and gets every column of a row."""
        are_built_in = all(map(BUILT_IN_SCORE.fullmatch, listed(self.rewards)))
        return not are_built_in or bool(self.grpo.environment)

    @property
    def objective_settings(self) -> ObjectiveSettings:
        return getattr(self, self.objective, Sft())

    @property
    def local_settings(self) -> dict[str, Any]:
        tuned = LOCAL_FROM_SCRATCH if self.architecture is not None else LOCAL_FINE_TUNING
        if self.optimizer == "sgd":
            tuned = {**tuned, "optimizer": "sgd", "rate_factor": 1.0}
        return {**tuned, **self.local.model_dump(exclude_none=True)}

    @property
    def steps_per_round(self) -> int:
        return self.local_steps if self.mode == "local" else 1

    @property
    def overlaps_rounds(self) -> bool:
        return self.local.overlap if self.mode == "local" else self.overlap

    @property
    def peak_learning_rate(self) -> float:
        if self.learning_rate is not None:
            return self.learning_rate
        if self.architecture is not None:
            return 1e-3
        return self.objective_settings.default_rates[bool(self.lora)]

    @property
    def name(self) -> str:
        return self.run_name or self.output_dir.resolve().name

    @property
    def MODEL_ID(self) -> str:  # noqa: N802
        return self.model_id

    @property
    def BATCH_SIZE(self) -> int:  # noqa: N802
        return self.batch_size or 4

    @property
    def GRADIENT_ACCUMULATION_STEPS(self) -> int:  # noqa: N802
        return self.gradient_accumulation_steps or 1


OBJECTIVE_GROUPS = [name for name, value in Settings() if isinstance(value, ObjectiveSettings)]
