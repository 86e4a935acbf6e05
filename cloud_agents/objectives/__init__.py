"""What a run optimises. Each objective is one module, and the loop does not know which runs."""

from cloud_agents.engine.loss import Loss
from cloud_agents.jobs import Run
from cloud_agents.objectives.distill import Distillation
from cloud_agents.objectives.dpo import DirectPreference
from cloud_agents.objectives.grpo import GroupRelative
from cloud_agents.objectives.objective import Objective
from cloud_agents.objectives.sft import Supervised

__all__ = ["OBJECTIVES", "Objective", "loss_of"]

OBJECTIVES: dict[str, type[Objective]] = {
    "sft": Supervised,
    "dpo": DirectPreference,
    "grpo": GroupRelative,
    "distill": Distillation,
}


def loss_of(run: Run) -> Loss:
    return OBJECTIVES[run.objective].loss_type(**run.options)
