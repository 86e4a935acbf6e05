"""From tasks to the scheduler's work."""

from collections.abc import Mapping
from functools import partial

from cloud_agents.engine.batch import Task, counted_tokens, pack
from cloud_agents.jobs import Params
from cloud_agents.scheduler.work import Work
from cloud_agents.system.clock import Clock
from cloud_agents.transport.tensors import Tensors

FORWARD_COST = 0.4  # of training on the same tokens
WRITING_COST = 1.0  # of training, for each token that an answer may have


class JobBuilder:
    """Stores each job's tokens beside the weights that it starts from, and describes the job."""

    def __init__(self, tensors: Tensors, clock: Clock, gradient_bytes: int) -> None:
        self._tensors, self._clock, self._gradient_bytes = tensors, clock, gradient_bytes

    def build(self, tasks: Mapping[str, Task], version: Params) -> list[Work]:
        """Return the work of each task, under its key."""
        return self._clock.side_by_side(
            [partial(self._one, key, task, version) for key, task in tasks.items()]
        )

    def _one(self, key: str, task: Task, version: Params) -> Work:
        params = version.replace(
            step=task.first_step,
            batch=self._tensors.put(version.weights.area, key, pack(task.steps)),
            batch_size=task.batch_size,
            seed=task.seed,
            tokens=counted_tokens(task.rows),
            sampling=task.sampling,
        )
        cost = sum(len(row.tokens) for row in task.rows) * (1 if task.train else FORWARD_COST)
        if sampling := task.sampling:
            cost += WRITING_COST * len(task.rows) * sampling.count * sampling.max_new_tokens
        return Work(key, task.job_type, params, cost, self._gradient_bytes * task.train)
