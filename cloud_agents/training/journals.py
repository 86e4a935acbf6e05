"""The files that grow with a run: its metrics, its jobs, some answers and an objective's cache."""

from collections import Counter
from collections.abc import Iterator, Sequence

from cloud_agents.checkpoints.folder import TermFolder
from cloud_agents.checkpoints.journal import (
    ANSWERS,
    LEDGER,
    METRICS,
    MISTAKES_SHOWN,
    Journal,
    Line,
    in_proportion,
    read_journal,
)
from cloud_agents.checkpoints.state import RunState
from cloud_agents.config import Settings
from cloud_agents.jobs import Outcome, Profile
from cloud_agents.objectives.evaluation import Evaluation
from cloud_agents.scheduler.roster import Roster
from cloud_agents.system.machine import resident
from cloud_agents.training.events import Listener, credit_for, speedup
from cloud_agents.training.results import Share


class Journals(Listener):
    """Writes the journals, which first go back to the checkpoint.

    The objective's own stays whole. Only a checkpoint shows that its references are this run's.
    """

    def __init__(
        self, folder: TermFolder, state: RunState, roster: Roster, config: Settings
    ) -> None:
        def is_in_checkpoint(line: Line) -> bool:
            last = state.evaluated_at if line.keys() & {"eval_loss", "answer"} else state.step
            return last is not None and line["step"] <= last

        self._folder, self._state, self._roster = folder, state, roster
        names = (METRICS, LEDGER, ANSWERS) if config.generates else (METRICS, LEDGER)
        self._open = {name: Journal(folder, name, is_in_checkpoint) for name in names}
        self._cache = config.objective_settings.journal
        if self._cache and not (state.step or config.objective_settings.uses_tools):
            folder.remove(folder.root / self._cache)

    def on_round(self, step: int, shares: Sequence[Share], seconds: float) -> None:
        memory = {"coordinator": resident()[0], "agent": self._roster.most_memory()}
        trained = [share for share in shares if share.job_type == "gradient_computation"]
        leaves: Counter[str] = Counter()
        for share in trained:
            leaves[share.agent] += share.leaves
        line = {"step": step, "agents": [share.agent for share in trained], "memory": memory}
        credit = credit_for(shares, self._roster)
        line |= {"shares": leaves, "speedup": speedup(shares, seconds)}
        line["machines"] = {name: each.model_dump() for name, each in credit.items()}
        self._open[LEDGER].append(line)

    def on_evaluation(self, step: int, found: Evaluation) -> None:
        """Keep all of the first evaluation, since any of those rows may be shown with the last."""
        lines = [{"step": step, **answer.as_record()} for answer in found.answers]
        for line in lines if self._state.evaluated_at is None else in_proportion(lines):
            self._open[ANSWERS].append(line)
        for answer in found.mistakes()[:MISTAKES_SHOWN]:
            self._open[ANSWERS].append({"step": step, "worst": True, **answer.as_record()})

    def on_metrics(self, line: Line) -> None:
        self._open[LEDGER].cut_back()
        self._open[METRICS].append(line)

    def read(self) -> Iterator[Line]:
        """Yield the cache's lines. Some may be later than the checkpoint, and so unknown to it."""
        for line in read_journal(self._folder.root / self._cache) if self._cache else ():
            if "profile" in line:
                self._state.note_profile(Profile(**line["profile"]), line["inexact"])
            yield line

    def write(self, line: Line, outcome: Outcome | None = None) -> None:
        assert self._cache
        if self._cache not in self._open:
            self._open[self._cache] = Journal(self._folder, self._cache, lambda _: True)
        origin = outcome.model_dump(include={"profile", "inexact"}) if outcome else {}
        self._open[self._cache].append({"step": self._state.step, **line, **origin})

    def note(self, outcome: Outcome) -> None:
        self._state.note_profile(outcome.profile, outcome.inexact)

    def sync(self) -> None:
        for journal in self._open.values():
            journal.sync()

    def close(self) -> None:
        for journal in self._open.values():
            journal.close()
