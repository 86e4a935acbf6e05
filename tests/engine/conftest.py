import pytest
import torch

from cloud_agents.config import load_settings
from cloud_agents.training.inputs import Inputs


@pytest.fixture
def replica_of(rows):
    """An agent's replica at its first weights, for the given settings."""

    def build(**settings):
        inputs = Inputs.load(load_settings({"data": rows, "max_length": 96, **settings}))
        replica = inputs.replica(torch.device("cpu"), 1)
        replica.weights.values.copy_(inputs.initial_weights().values)
        return replica

    return build
