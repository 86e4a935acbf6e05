"""What a run optimises. Each objective is one module, and the loop does not know which runs."""

from collections.abc import Callable

from cloud_agents.objectives.dpo import Preference
from cloud_agents.objectives.grpo import GroupRelative
from cloud_agents.objectives.objective import Objective
from cloud_agents.objectives.sft import NextToken

__all__ = ["OBJECTIVES", "Objective"]

# Each is made from its options in the run's document.
OBJECTIVES: dict[str, Callable[..., Objective]] = {
    "sft": NextToken,
    "dpo": Preference,
    "grpo": GroupRelative,
}
