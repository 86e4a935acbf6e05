"""Each objective's settings. They are here because a config is read without torch."""

from typing import Annotated, ClassVar, Literal

from pydantic import Field

from cloud_agents.config.groups import Amount, Group, Positive

ExampleKind = Literal["sequence", "pair", "prompt"]


class ObjectiveSettings(Group):
    """These are the options of an objective's loss, with what the rest of a run must know of it.

    `example` is what one row of the data gives. `default_rates` are the learning rates in full and
    with LoRA. An objective that `has_rewards` generates answers to score between any two steps.
    """

    example: ClassVar[ExampleKind] = "sequence"
    default_rates: ClassVar[tuple[float, float]] = 1e-6, 1e-5
    is_cross_entropy: ClassVar[bool] = False
    has_rewards: ClassVar[bool] = False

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

    example = "pair"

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

    example = "prompt"
    has_rewards = True

    @property
    def loss_options(self) -> dict[str, float]:
        return self.model_dump(exclude={"num_generations"})

    @property
    def has_reference(self) -> bool:
        return self.beta > 0

    @property
    def rows_per_example(self) -> int:
        return self.num_generations
