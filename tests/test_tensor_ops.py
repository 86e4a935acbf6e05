import pytest
import torch

from cloud_agents.tensor_ops import TensorOps


def test_averaging_counts_a_missing_name_as_zero_and_leaves_its_inputs():
    first = {"a": torch.tensor([2.0]), "b": torch.tensor([4.0])}
    mean = TensorOps.average_gradients([first, {"a": torch.tensor([6.0])}])
    assert {name: value.item() for name, value in mean.items()} == {"a": 4, "b": 2}
    assert first["a"].item() == 2


@pytest.mark.parametrize("grads", [[], [{"a": torch.ones(2)}, {"a": torch.ones(1)}]])
def test_nothing_or_unlike_shapes_cannot_be_averaged(grads):
    with pytest.raises(ValueError, match="gradients"):
        TensorOps.average_gradients(grads)


@pytest.mark.parametrize(("limit", "expected"), [(1, [0.6, 0.8]), (10, [3, 4]), (0, [3, 4])])
def test_clipping_is_by_the_joint_norm(limit, expected):
    grads = {"a": torch.tensor(3.0), "b": torch.tensor(4.0)}
    clipped = TensorOps.gradient_clipping(grads, limit)
    assert [value.item() for value in clipped.values()] == pytest.approx(expected)
    assert grads["a"].item() == 3
