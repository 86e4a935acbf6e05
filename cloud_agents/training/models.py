"""The model that an objective asks for answers and losses: on the pool, or in this process."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from cloud_agents.checkpoints.state import RunState
from cloud_agents.engine.batch import Found, Task
from cloud_agents.engine.replica import Replica
from cloud_agents.jobs import Params
from cloud_agents.objectives.objective import TEST
from cloud_agents.scheduler.scheduler import Scheduler
from cloud_agents.tensor_ops import Flat
from cloud_agents.training.events import Events
from cloud_agents.training.job_builder import JobBuilder
from cloud_agents.training.results import ResultReader


@dataclass
class PoolModel:
    """This is a published version. `reference` publishes the weights before the first step."""

    builder: JobBuilder
    scheduler: Scheduler
    reader: ResultReader
    reference: Callable[[], Params]
    state: RunState
    events: Events
    version: Params

    def perform(self, name: str, tasks: Sequence[Task]) -> list[Found]:
        is_test = name.startswith(TEST)
        step = self.state.step + (not is_test)
        self.events.go_on("evaluating" if is_test else "training")
        keyed = {
            f"step-{step:07}-{name}-{number:04}": task._replace(first_step=step)
            for number, task in enumerate(tasks)
        }
        version = self.reference() if tasks[0].job_type == "reference" else self.version
        works = self.builder.build(keyed, version)
        self.scheduler.submit(works)
        found = list(map(self.reader.read_output, works, keyed.values()))
        for each in () if is_test else found:
            self.state.note_profile(each.outcome)
        return found

    def note_scoring(self) -> None:
        self.events.go_on("scoring")


@dataclass
class LocalModel:
    """This computes each job in turn, as an agent would."""

    replica: Replica
    weights: Flat
    reference: Callable[[], Flat]
    on_job: Callable[[int, int], None] = lambda done, total: None

    def perform(self, name: str, tasks: Sequence[Task]) -> list[Found]:
        weights = self.reference() if tasks[0].job_type == "reference" else self.weights
        self.replica.weights.values.copy_(weights.values)
        found = []
        for task in tasks:
            found.append(self.replica.perform(task))
            self.on_job(len(found), len(tasks))
        return found

    def note_scoring(self) -> None:
        pass
