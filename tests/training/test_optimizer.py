import pytest
import torch

from cloud_agents.config import Settings
from cloud_agents.tensor_ops import Flat
from cloud_agents.training.weights import optimizer_for


@pytest.mark.parametrize(
    ("settings", "kept", "trend"),
    [
        ({"mode": "async", "max_staleness": 8}, 0.9**4, 0),
        ({"mode": "async", "max_staleness": 0}, 1, 0),
        ({"mode": "sync", "max_staleness": 8}, 1, 0),
        ({"overlap": True}, 0.9, 0.15),
    ],
)
def test_late_gradients_take_the_place_of_some_momentum(settings, kept, trend):
    weights = Flat({"matrix": (3, 5)})
    optimizer = optimizer_for(weights, Settings(**settings))
    gradients = torch.randn(6, 3, 5, generator=torch.Generator().manual_seed(0))
    expected = mean = square = last = torch.zeros(3, 5)
    for step, gradient in enumerate(gradients, 1):
        optimizer.step({"matrix": gradient.clone()}, 0.1)
        mean, square = 0.9 * mean + 0.1 * gradient, 0.95 * square + 0.05 * gradient**2
        direction = kept * mean / (1 - 0.9**step) + (1 - kept) * gradient
        direction, last = direction + trend * (gradient - last), gradient
        expected = expected - 0.1 * direction / (square / (1 - 0.95**step)).sqrt()
    assert torch.allclose(weights.named["matrix"], expected, atol=1e-5)
