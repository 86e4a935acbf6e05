"""How a step is cut, which no agent has a say in."""

import pytest

from cloud_agents.config import Settings
from cloud_agents.objectives.leaves import LeafRule

LORA, FULL = 5_000_000, 135_000_000


@pytest.mark.parametrize(
    ("settings", "tokens", "prefix", "weights", "leaves_and_size"),
    [
        ({}, 512, 0, LORA, (8, 1)),
        ({}, 20, 0, LORA, (2, 4)),
        ({}, 200, 0, LORA, (4, 2)),
        ({"global_batch_size": 1}, 512, 0, LORA, (1, 1)),
        ({"global_batch_size": 12}, 60, 400, LORA, (2, 6)),
        ({"global_batch_size": 64}, 5, 1000, LORA, (16, 4)),
        ({"global_batch_size": 7, "batch_size": 2}, 512, 0, LORA, (4, 2)),
        ({"batch_size": 3, "gradient_accumulation_steps": 5}, 512, 0, LORA, (10, 3)),
        ({"batch_size": 2, "jobs_per_step": 1, "global_batch_size": 16}, 9, 0, LORA, (8, 2)),
        ({"global_batch_size": 64, "batch_size": 1}, 512, 0, 90_000_000, (8, 1)),
        ({"global_batch_size": 32}, 512, 0, FULL, (4, 4)),
        ({"global_batch_size": 32, "compression": "int4"}, 512, 0, LORA, (2, 4)),
        ({"global_batch_size": 30, "mode": "local", "jobs_per_step": 3}, 512, 0, LORA, (3, 4)),
    ],
)
def test_the_leaves_and_the_size_of_a_pass(settings, tokens, prefix, weights, leaves_and_size):
    config = Settings(**settings)
    costs = [tokens] * config.global_batch
    assert LeafRule(config, weights).cut(costs, prefix) == leaves_and_size
