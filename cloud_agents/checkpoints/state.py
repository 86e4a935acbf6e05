"""How far a run has come, and which settings it may be resumed with."""

import math
from typing import Any

from pydantic import BaseModel, ConfigDict, Field

from cloud_agents.config import Settings
from cloud_agents.engine.schedule import Schedule
from cloud_agents.engine.source import ModelSource
from cloud_agents.errors import ConfigError
from cloud_agents.jobs import Outcome, Profile

# The settings that decide the result. Those that decide the tokens show in the data's hash.
DECISIVE = {
    "lora",
    "architecture",
    "router_aux_loss_coef",
    "multi_token_prediction",
    "max_length",
    "steps_per_epoch",
    "optimizer",
    "lr_scheduler",
    "warmup_steps",
    "warmup_ratio",
    "lr_decay_steps",
    "min_lr",
    "weight_decay",
    "adam_beta1",
    "adam_beta2",
    "adam_epsilon",
    "max_grad_norm",
    "seed",
    "precision",
    "mode",
    "compression",
}
DECISIVE_BY_MODE = {
    "sync": set(),
    "local": {"local_steps", "jobs_per_step"},
    "async": {"jobs_per_step"},
}
DECISIVE_BY_OBJECTIVE = {"sft": set(), "dpo": {"dpo"}, "grpo": {"grpo", "max_new_tokens"}}
UNLESS_STATED = {"overlap": False, "quantization": "none", "the adapter": None, "objective": "sft"}
READING = 2
SPLIT = ("batch_size", "gradient_accumulation_steps", "jobs_per_step")


class RunFingerprint(BaseModel):
    """A fingerprint holds all that decides where a run's steps lead.

    `reading` is the version of how rows become tokens. `newly_read` names what this run's rows
    have that the first read in another way, and `rereads` lets such a run go on.
    `rewards` has a hash of each one's source.
    """

    model_config = ConfigDict(validate_by_name=True, serialize_by_alias=True)

    settings: dict[str, Any]
    split: dict[str, int]
    steps: int
    schedule: Schedule
    source: ModelSource = Field(validation_alias="origin", serialization_alias="origin")
    rewards: dict[str, str] = {}
    held_out_sha256: str | None = None
    reading: int = 1
    newly_read: tuple[str, ...] = Field(default=(), exclude=True)
    rereads: bool = Field(default=False, exclude=True)

    @classmethod
    def from_settings(
        cls, config: Settings, source: ModelSource, data_sha256: str, steps: int
    ) -> "RunFingerprint":
        decisive = (
            DECISIVE | DECISIVE_BY_MODE[config.mode] | DECISIVE_BY_OBJECTIVE[config.objective]
        )
        settings = config.model_dump(mode="json", include=decisive) | {
            "lora": config.lora and config.lora.stated(),
            "learning_rate": config.peak_learning_rate,
            "the global batch": config.global_batch,
            "the base model's hash": source.base and source.base.sha256,
            "data_sha256": data_sha256,
        }
        # Holders know a run by its settings, so later ones are left out while they are unused.
        later = config.model_dump(mode="json", include=set(UNLESS_STATED))
        later["quantization"] = source.recipe.quantization
        later["the adapter"] = source.adapter and source.adapter.name
        settings |= {name: value for name, value in later.items() if value != UNLESS_STATED[name]}
        if config.mode == "local":
            settings |= {f"local.{key}": value for key, value in config.local_settings.items()}
        return cls(
            settings=settings,
            split={name: getattr(config, name) for name in SPLIT},
            steps=steps,
            schedule=Schedule.from_settings(config, steps),
            source=source,
            reading=READING,
            rereads=config.reread_data,
        )

    def differences(self, earlier: "RunFingerprint") -> list[str]:
        now = UNLESS_STATED | self.settings
        found = [
            f"{name} was {was} and is now {now.get(name)}"
            for name, was in (UNLESS_STATED | earlier.settings).items()
            if was != now.get(name)
            and not (name == "lr_decay_steps" and self.schedule.end == earlier.schedule.end)
        ]
        if self.steps < earlier.steps:
            found.append(f"the run had {earlier.steps} steps and now has only {self.steps}")
        return found

    def corrects(self, earlier: "RunFingerprint") -> bool:
        """Say whether the tokens differ where an earlier release misread such rows."""
        differs = self.settings["data_sha256"] != earlier.settings["data_sha256"]
        return differs and earlier.reading < self.reading and bool(self.newly_read)

    def require_continues(
        self, earlier: "RunFingerprint", where: object, setting: str = "output_dir"
    ) -> None:
        """Refuse to resume `earlier`. Another value of `setting` would start a new run."""
        differences = self.differences(earlier)
        if self.corrects(earlier):
            differences = [
                text for text in differences if not text.startswith(("data_", "the run had"))
            ]
            if not (differences or self.rereads):
                raise ConfigError(
                    f"{where} holds a run of version 0.1.0, which misread what these rows have: "
                    f"{'; '.join(self.newly_read)}.\nChoose another {setting} to start anew. "
                    "Or set reread_data=true to go on from its weights with the right reading, "
                    "which is not bit-exact. Its checkpoints still export."
                )
        if differences:
            raise ConfigError(
                f"{where} holds a run with other data or settings:\n  "
                + "\n  ".join(differences)
                + f"\nPut them back to resume it, or choose another {setting} to start anew."
            )


class RunState(BaseModel):
    """The state says how far a run has come. Its last round led from `previous_step` to `step`.

    In `mode: async`, the jobs of `dealt` steps have been made, and all but the `unapplied` count.
    """

    step: int = 0
    previous_step: int = 0
    dealt: int = 0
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
    evaluations_without_gain: int = 0
    coordinator: str | None = None
    profile: Profile | None = None
    inexact: list[str] = []

    def has_passed(self, every: int | None) -> bool:
        """Say whether one of the last round's steps is a multiple."""
        return every is not None and self.step // every > self.previous_step // every

    def end_exactness(self, reason: str) -> None:
        if reason not in self.inexact:
            self.inexact.append(reason)

    def note_result(self, job: tuple[int, int], outcome: Outcome) -> None:
        """Count the result of a step's job, which is now in the weights."""
        self.unapplied = [each for each in self.unapplied if each != job]
        self.note_profile(outcome)

    def note_profile(self, outcome: Outcome) -> None:
        """Say where a job that bears on the weights may have given other bits."""
        if outcome.inexact:
            self.end_exactness(outcome.inexact)
        profile = outcome.profile
        self.profile = self.profile or profile
        if profile != self.profile and not any("numeric profile" in r for r in self.inexact):
            self.end_exactness(f"agents differed in numeric profile: {self.profile}; {profile}")

    def note_evaluation(self, loss: float, scores: dict[str, float], threshold: float) -> None:
        self.evaluated_at, self.eval_loss, self.scores = self.step, loss, scores
        if not self.step:
            return
        best = math.inf if self.best_eval_loss is None else self.best_eval_loss
        gained = loss < best - threshold
        self.evaluations_without_gain = 0 if gained else self.evaluations_without_gain + 1
        if loss < best:
            self.best_step, self.best_eval_loss = self.step, loss

    def note_resume(
        self, earlier: RunFingerprint, fingerprint: RunFingerprint, coordinator: str
    ) -> None:
        """Say where the result will differ from that of one unbroken run of the new fingerprint."""
        at = f"after step {self.step}"
        if fingerprint.corrects(earlier):
            self.end_exactness(f"the data was read in another way {at}")
            # The held-out rows are others too, and the jobs that were out no longer exist.
            self.best_step = self.best_eval_loss = None
            self.dealt, self.unapplied, self.evaluations_without_gain = self.step, [], 0
        if fingerprint.rewards != earlier.rewards:
            self.end_exactness(f"the rewards changed {at}")
            self.best_step = self.best_eval_loss = None
        if fingerprint.split != earlier.split:
            self.end_exactness(f"the global batch was split another way {at}")
        rates = (earlier.schedule.rate_at, fingerprint.schedule.rate_at)
        if any(rates[0](step) != rates[1](step) for step in range(1, self.step + 1)):
            self.end_exactness(f"the run was made longer {at}, which moved its learning rates")
        if self.coordinator != coordinator:
            self.end_exactness(f"the coordinator's hardware, libraries or release changed {at}")
