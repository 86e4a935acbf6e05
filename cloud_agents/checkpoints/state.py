"""How far a run has come, and which settings it may be resumed with."""

from collections.abc import Mapping
from typing import Any

from pydantic import BaseModel, ConfigDict, Field

from cloud_agents.config import Settings
from cloud_agents.engine.schedule import Schedule
from cloud_agents.engine.source import ModelSource
from cloud_agents.errors import ConfigError, OtherRunError
from cloud_agents.jobs import MIXED_PROFILES, Profile

# Every other setting decides the result, so a run resumes only with the value that it had.
NOT_DECISIVE = {
    # These show in the hashes of the model, the data and the rewards.
    *("model_id", "model_revision", "trust_remote_code", "tokenizer", "special_tokens", "rewards"),
    *("data", "eval_data", "eval_fraction", "max_eval_examples", "columns", "chat_template"),
    *("system_prompt", "encoding", "reread_data", "prompt_template"),
    # These show in the global batch and the number of steps, or change only the last bits.
    *("global_batch_size", "batch_size", "gradient_accumulation_steps", "jobs_per_step"),
    *("num_epochs", "max_steps", "early_stopping_patience", "early_stopping_threshold"),
    *("gradient_checkpointing", "max_staleness"),
    # These decide only in one mode or objective, and are stated there.
    *("local", "local_steps", "max_new_tokens"),
    # These are of the output, the agents and the pool.
    *("output_dir", "run_name", "scores", "eval_steps", "show_answers", "export_dtype"),
    *("labels", "metric_for_best_model", "greater_is_better"),
    *("save_steps", "save_minutes", "save_total_limit", "keep_epochs", "report_to"),
    *("lease_seconds", "job_timeout", "reward_timeout", "audit_fraction", "checkpoint_replicas"),
    *("pool", "tensor_store", "embedded_database", "open_to_lan", "ray_address", "merge_adapter"),
    *(name for name in Settings.model_fields if name.startswith(("agent", "couchdb_"))),
}
# Holders know a run by a hash of its settings. So format 1 states these, and any other only
# where it is not the default.
ALWAYS_STATED = {
    *("lora", "architecture", "router_aux_loss_coef", "multi_token_prediction", "max_length"),
    *("steps_per_epoch", "optimizer", "learning_rate", "lr_scheduler", "warmup_steps"),
    *("warmup_ratio", "lr_decay_steps", "min_lr", "weight_decay", "adam_beta1", "adam_beta2"),
    *("adam_epsilon", "max_grad_norm", "seed", "precision", "mode", "compression"),
}
DEFAULTS = Settings().model_dump(mode="json", exclude=NOT_DECISIVE) | {"the adapter": None}
READING = 4


class RunFingerprint(BaseModel):
    """A fingerprint holds all that decides where a run's steps lead.

    `reading` is the version of how rows become tokens. `newly_read` names what this run's rows
    have that an earlier one read in another way, and `rereads` lets such a run go on.
    `split` has the settings that decide the leaves. `rewards` has a hash of each one's source,
    and `tools` one of all theirs.
    """

    model_config = ConfigDict(validate_by_name=True, serialize_by_alias=True)

    settings: dict[str, Any]
    split: dict[str, int]
    steps: int
    schedule: Schedule
    source: ModelSource = Field(validation_alias="origin", serialization_alias="origin")
    rewards: dict[str, str] = {}
    tools: str | None = None
    held_out_sha256: str | None = None
    questions_sha256: str | None = None
    reading: int = 1
    newly_read: Mapping[str, int] = Field(default_factory=dict, exclude=True)
    has_fixed_jobs: bool = Field(default=False, exclude=True)
    rereads: bool = Field(default=False, exclude=True)

    @classmethod
    def from_settings(
        cls, config: Settings, source: ModelSource, data_sha256: str, steps: int
    ) -> "RunFingerprint":
        values = config.model_dump(mode="json", exclude=NOT_DECISIVE) | {
            "lora": config.lora and config.lora.stated(),
            "learning_rate": config.peak_learning_rate,
            "quantization": source.recipe.quantization,
            "the adapter": source.adapter and source.adapter.name,
        }
        if config.objective in values:
            values[config.objective] = config.objective_settings.stated()
        stated = ALWAYS_STATED | {config.objective}
        settings = {n: value for n, value in values.items() if n in stated or value != DEFAULTS[n]}
        settings |= {
            "the global batch": config.global_batch,
            "the base model's hash": source.base and source.base.sha256,
            "data_sha256": data_sha256,
        }
        if source.teacher:
            settings["the teacher's hash"] = source.teacher.sha256
        if config.is_on_policy:
            settings["max_new_tokens"] = config.max_new_tokens
        if config.mode != "sync":
            settings["jobs_per_step"] = config.jobs
        if config.mode == "local":
            settings["local_steps"] = config.local_steps
            settings |= {f"local.{key}": value for key, value in config.local_settings.items()}
        return cls(
            settings=settings,
            split={"batch_size": config.batch_size or 0, "jobs_per_step": config.jobs},
            steps=steps,
            schedule=Schedule.from_settings(config, steps),
            source=source,
            reading=READING,
            rereads=config.reread_data,
        )

    def differences(self, earlier: "RunFingerprint") -> list[str]:
        now = DEFAULTS | self.settings
        found = [
            f"{name} was {was} and is now {now.get(name)}"
            for name, was in (DEFAULTS | earlier.settings).items()
            if was != now.get(name)
            and not (name == "lr_decay_steps" and self.schedule.end == earlier.schedule.end)
        ]
        if self.steps < earlier.steps:
            found.append(f"the run had {earlier.steps} steps and now has only {self.steps}")
        return found

    def changed_code(self, earlier: "RunFingerprint") -> list[str]:
        return [n for n in ("rewards", "tools") if getattr(self, n) != getattr(earlier, n)]

    def corrects(self, earlier: "RunFingerprint") -> list[str]:
        """Return what an earlier release misread in these rows, if the tokens differ."""
        if self.settings["data_sha256"] == earlier.settings["data_sha256"]:
            return []
        return [what for what, since in self.newly_read.items() if earlier.reading < since]

    def require_continues(
        self, earlier: "RunFingerprint", where: object, setting: str = "output_dir"
    ) -> None:
        """Refuse to resume `earlier`. Another value of `setting` would start a new run."""
        differences = self.differences(earlier)
        if misread := self.corrects(earlier):
            differences = [
                text for text in differences if not text.startswith(("data_", "the run had"))
            ]
            if not (differences or self.rereads):
                raise ConfigError(
                    f"{where} holds a run of an earlier release, which misread what these rows "
                    f"have: {'; '.join(misread)}.\nChoose another {setting} to start anew. "
                    "Or set reread_data=true to go on from its weights with the right reading, "
                    "which is not bit-exact. Its checkpoints still export."
                )
        if differences:
            raise OtherRunError(
                f"{where} holds a run with other data or settings:\n  "
                + "\n  ".join(differences)
                + f"\nPut them back to resume it, or choose another {setting} to start anew."
            )


class RunState(BaseModel):
    """The state says how far a run has come. Its last round led from `previous_step` to `step`.

    In `mode: async`, `submitted` steps have had their jobs made. All but the `unapplied` count.
    """

    model_config = ConfigDict(validate_by_name=True, serialize_by_alias=True)

    step: int = 0
    previous_step: int = 0
    submitted: int = Field(default=0, validation_alias="dealt", serialization_alias="dealt")
    unapplied: list[tuple[int, int]] = []
    examples: int = 0
    tokens: int = 0
    seconds: float = 0.0
    bytes_up: int = 0
    bytes_down: int = 0
    jobs_reissued: int = 0
    evaluated_at: int | None = None
    eval_loss: float | None = None
    scores: dict[str, float] = {}
    best_step: int | None = None
    best_eval_loss: float | None = None
    best_scores: dict[str, float] = {}
    evaluations_without_gain: int = 0
    coordinator: str | None = None
    profile: Profile | None = None
    inexact: list[str] = []

    def has_passed(self, every: int | None) -> bool:
        """Say whether one of the last round's steps is a multiple."""
        return every is not None and self.step // every > self.previous_step // every

    def end_exactness(self, reason: str | None) -> None:
        """Keep a reason, if it is one. Of the profiles that differ, the first pair is enough."""
        start = MIXED_PROFILES if reason and reason.startswith(MIXED_PROFILES) else reason
        if reason and start and not any(each.startswith(start) for each in self.inexact):
            self.inexact.append(reason)

    def note_profile(self, profile: Profile, inexact: str | None) -> None:
        """Say where a result that bears on the weights may have had other bits."""
        known = self.profile or profile
        self.end_exactness(inexact)
        self.end_exactness(differs := known.difference(profile))
        # Of two that are alike, one may name a further library.
        self.profile = known if differs else max(known, profile, key=lambda p: len(p.libraries))

    def note_evaluation(self, loss: float, scores: dict[str, float], config: Settings) -> None:
        self.evaluated_at, self.eval_loss, self.scores = self.step, loss, scores
        if not self.step:
            return
        sort_key = config.criterion.sort_key(loss, scores)
        best = config.criterion.sort_key(self.best_eval_loss, self.best_scores)
        gained = sort_key[0] > best[0] + config.early_stopping_threshold
        self.evaluations_without_gain = 0 if gained else self.evaluations_without_gain + 1
        if sort_key > best:
            self.best_step, self.best_eval_loss, self.best_scores = self.step, loss, scores

    def note_resume(
        self, earlier: RunFingerprint, fingerprint: RunFingerprint, coordinator: str
    ) -> None:
        """Say where the result will differ from that of one unbroken run of the new fingerprint."""
        at = f"after step {self.step}"
        if fingerprint.corrects(earlier):
            self.end_exactness(f"the data was read in another way {at}")
            # The held-out rows are others too, and the jobs that were out no longer exist.
            self.best_step = self.best_eval_loss = None
            self.submitted, self.unapplied, self.evaluations_without_gain = self.step, [], 0
        for code in fingerprint.changed_code(earlier):
            self.end_exactness(f"the {code} changed {at}")
            self.best_step = self.best_eval_loss = None
        if earlier.held_out_sha256 not in (None, fingerprint.held_out_sha256):
            self.best_step = self.best_eval_loss = None
        fixed = fingerprint.has_fixed_jobs or (self.profile and self.profile.parallel)
        names = ("batch_size", "jobs_per_step") if fixed else ("batch_size",)
        if any(fingerprint.split[name] != earlier.split[name] for name in names):
            self.end_exactness(f"the global batch was split another way {at}")
        rates = (earlier.schedule.rate_at, fingerprint.schedule.rate_at)
        if any(rates[0](step) != rates[1](step) for step in range(1, self.step + 1)):
            self.end_exactness(f"the run was made longer {at}, which moved its learning rates")
        if self.coordinator != coordinator:
            self.end_exactness(f"the coordinator's hardware, libraries or release changed {at}")
