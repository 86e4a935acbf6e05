"""Finding by trial that a run is faster with fewer agents, as when all share the pool's link."""

from collections import Counter
from collections.abc import Sequence
from statistics import median

from cloud_agents.scheduler.roster import Roster
from cloud_agents.training.events import Listener
from cloud_agents.training.results import Share

TRIAL_ROUNDS, RETRY_ROUNDS = 3, 150
LEAST_SECONDS = 0.05  # Of relief for the others. Less is not worth a trial.


class Contention(Listener):
    """An agent's own times do not show what its transfers cost the others, so a trial tells.

    It stays left out while rounds are faster than they were with it. Now and then all come back.
    """

    def __init__(self, roster: Roster) -> None:
        self._roster, self._paces, self._has_failed = roster, list[float](), False

    def on_round(self, step: int, shares: Sequence[Share], seconds: float) -> None:
        self._paces.append(seconds / max(1, sum(share.cost for share in shares)))
        if len(self._paces) % TRIAL_ROUNDS:
            return
        pace, left_out = median(self._paces[-TRIAL_ROUNDS:]), self._roster.left_out
        if len(self._paces) >= RETRY_ROUNDS:
            self._paces, self._has_failed = [], False
            left_out.clear()
        elif left_out and pace >= list(left_out.values())[-1]:
            self._has_failed = True
            left_out.popitem()
        elif not self._has_failed and (agent := self._suspect(shares)):
            left_out[agent] = pace

    def _suspect(self, shares: Sequence[Share]) -> str | None:
        """Return the agent whose transfers, if all share one link, cost most beyond its help."""
        costs, seconds = Counter[str](), Counter[str]()
        for share in shares:
            costs.update({share.agent: share.cost})
            seconds.update({share.agent: share.seconds})
        gains = {}
        for member in self._roster.available():
            if 0 < (own := costs[member.id]) < costs.total():
                relief = (member.speed.fetch.value + member.speed.send.value) / len(costs)
                burden = max(seconds.values()) * own / (costs.total() - own)
                if relief > max(burden, LEAST_SECONDS):
                    gains[member.id] = relief - burden
        return max(gains, key=gains.__getitem__, default=None)
