import pytest
import torch
from cloud_agents.engine.masters import Masters

from cloud_agents.config import Settings
from cloud_agents.tensor_ops import Flat


@pytest.mark.parametrize(
    ("mode", "max_staleness", "kept"), [("async", 8, 0.9**4), ("async", 0, 1), ("sync", 8, 1)]
)
def test_late_gradients_take_the_place_of_some_momentum(mode, max_staleness, kept):
    weights = Flat({"matrix": (3, 5)})
    optimizer = Masters(weights, Settings(mode=mode, max_staleness=max_staleness)).optimizer
    gradients = torch.randn(6, 3, 5, generator=torch.Generator().manual_seed(0))
    expected = mean = square = torch.zeros(3, 5)
    for step, gradient in enumerate(gradients, 1):
        optimizer.step({"matrix": gradient.clone()}, 0.1)
        mean, square = 0.9 * mean + 0.1 * gradient, 0.95 * square + 0.05 * gradient**2
        direction = kept * mean / (1 - 0.9**step) + (1 - kept) * gradient
        expected = expected - 0.1 * direction / (square / (1 - 0.95**step)).sqrt()
    assert torch.allclose(weights.named["matrix"], expected, atol=1e-5)
