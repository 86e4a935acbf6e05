"""Each objective's settings. They are here because a config is read without torch."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field

from cloud_agents.config.groups import Amount, Count, Positive, SettingsGroup

ExampleKind = Literal["sequence", "pair", "prompt"]


class ObjectiveSettings(SettingsGroup):
    """These are the options of an objective's loss, with what the rest of a run must know of it.

    `default_rates` are the learning rates in full and with LoRA. `journal` is the file in which the
    objective keeps what a resume must not compute again.
    """

    default_rates: ClassVar[tuple[float, float]] = 1e-6, 1e-5
    is_cross_entropy: ClassVar[bool] = False
    has_rewards: ClassVar[bool] = False
    has_teacher: ClassVar[bool] = False

    @property
    def example(self) -> ExampleKind:
        """Return what one row of the data gives."""
        return "sequence" if self.sampling_temperature is None else "prompt"

    @property
    def sampling_temperature(self) -> float | None:
        """Return that of the answers which each step generates and trains on, if it does."""
        return None

    @property
    def journal(self) -> str | None:
        return None

    @property
    def uses_tools(self) -> bool:
        return False

    def stated(self) -> dict[str, Any]:
        """Return what a run resumes only with. Files and models are known by their hashes."""
        return self.model_dump()

    def with_keys_of(self, given: Self) -> Self:
        """Return these with the keys that the user has given. The others stay as they are."""
        return self.model_copy(update=given.model_dump(exclude_unset=True))

    @property
    def loss_options(self) -> dict[str, float]:
        return self.model_dump()

    @property
    def has_reference(self) -> bool:
        """Say whether it needs the weights from before the first step."""
        return False

    @property
    def rows_per_example(self) -> int:
        """Return how many sequences a step trains on for each example."""
        return 1


class Sft(ObjectiveSettings):
    default_rates = 2e-5, 2e-4
    is_cross_entropy = True


class Dpo(ObjectiveSettings):
    beta: Positive = 0.1
    sft_weight: Amount = 0.0

    @property
    def example(self) -> ExampleKind:
        return "pair"

    @property
    def journal(self) -> str:
        return "reference.jsonl"

    @property
    def has_reference(self) -> bool:
        return True

    @property
    def rows_per_example(self) -> int:
        return 2


class Grpo(ObjectiveSettings):
    num_generations: Annotated[int, Field(ge=2, le=1024)] = 8
    temperature: Positive = 1.0
    beta: Amount = 0.0
    tools: str | list[str] | None = None
    environment: str | None = None
    max_tool_rounds: Count = 4

    has_rewards = True

    @property
    def sampling_temperature(self) -> float:
        return self.temperature

    @property
    def journal(self) -> str | None:
        return "tool-calls.jsonl" if self.uses_tools else None

    @property
    def uses_tools(self) -> bool:
        return bool(self.tools or self.environment)

    def stated(self) -> dict[str, Any]:
        rounds = set() if self.uses_tools else {"max_tool_rounds"}
        return self.model_dump(exclude={"tools", "environment", *rounds})

    @property
    def loss_options(self) -> dict[str, float]:
        return self.model_dump(include={"temperature", "beta"})

    @property
    def has_reference(self) -> bool:
        return self.beta > 0

    @property
    def rows_per_example(self) -> int:
        return self.num_generations


class Distill(ObjectiveSettings):
    teacher: str | None = None
    teacher_quantization: Literal["none", "nf4"] = "none"
    top_k: Count = 32
    temperature: Positive = 1.0
    sft_weight: Annotated[float, Field(ge=0, le=1)] = 0.1
    on_policy: bool = False

    default_rates = Sft.default_rates
    has_teacher = True

    @property
    def sampling_temperature(self) -> float | None:
        return self.temperature if self.on_policy else None

    def stated(self) -> dict[str, Any]:
        return self.model_dump(exclude={"teacher"})

    @property
    def loss_options(self) -> dict[str, float]:
        return self.model_dump(include={"temperature", "sft_weight", "on_policy"})
