"""What a run optimises. Each objective is one module, and the loop does not know which runs."""

from cloud_agents.objectives.objective import Objective
from cloud_agents.objectives.sft import NextToken

__all__ = ["OBJECTIVES", "SFT", "Objective"]

SFT = NextToken()
OBJECTIVES: dict[str, Objective] = {SFT.name: SFT}
