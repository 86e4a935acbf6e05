import pytest
import torch

from cloud_agents.config import load_settings
from cloud_agents.engine.loading import RESIDENT
from cloud_agents.training.loading import load_run
from tests.support.samples import SFT


@pytest.fixture
def replica_of(rows):
    """An agent's replica at its first weights, for the given settings."""

    def build(loss=SFT, placement=RESIDENT, **settings):
        _, fingerprint, _ = load_run(load_settings({"data": rows, "max_length": 96, **settings}))
        replica = fingerprint.source.replica(torch.device("cpu"), 1, loss, placement)
        replica.weights.values.copy_(fingerprint.source.initial_weights().values)
        return replica

    return build
