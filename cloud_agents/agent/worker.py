"""Doing one job: fetch what it names, compute, and store the gradient."""

import numpy as np

from cloud_agents.errors import BadResultError
from cloud_agents.jobs import Job, Result
from cloud_agents.model.batch import unpack
from cloud_agents.model.replica import Replica
from cloud_agents.store.tensors import Progress, Tensors


class Worker:
    def __init__(self, replica: Replica, progress: Progress) -> None:
        self.replica = replica
        self._progress = progress
        self._holds: str | None = None

    def perform(self, job: Job, tensors: Tensors) -> Result:
        params, train = job.params, job.job_type == "gradient_computation"
        if params.batch is None:
            raise BadResultError(f"{job.id} brings no tokens")
        packed = np.empty(params.batch.length, np.int32)
        tensors.get(params.batch, packed, self._progress)
        received = packed.nbytes
        if self._holds != params.weights.sha256:
            self._holds = None
            self.replica.receive(lambda array: tensors.get(params.weights, array, self._progress))
            self._holds = params.weights.sha256
            received += self.replica.weights.values.nbytes

        outcome = self.replica.compute(
            unpack(packed), params.batch_size, params.seed, train=train, progress=self._progress
        )
        result = Result(outcome=outcome, weights_sha256=self._holds, bytes_down=received)
        if not train:
            return result
        gradient = tensors.put(
            params.weights.area, job.gradient_id, self.replica.gradients.array(), self._progress
        )
        return result.but(gradient_id=gradient.name, gradient=gradient)
