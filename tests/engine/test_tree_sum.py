"""However a step is shared, its sum has the same bits."""

import random

import pytest
import torch

from cloud_agents.engine.tree_sum import TreeSum, buckets_of
from cloud_agents.errors import BadResultError
from cloud_agents.tensor_ops import Flat, TensorOps
from cloud_agents.transport.codecs import CODECS
from cloud_agents.transport.vectors import CodedVector
from cloud_agents.work.request import Request
from cloud_agents.work.rows import Leaf, pack, unpack
from cloud_agents.work.tree import halves
from tests.support.samples import examples

ROWS = examples([40, 9, 33, 21, 12, 30, 17])
REQUEST = Request("gradient_computation", [Leaf([row], n) for n, row in enumerate(ROWS)], 1)


def shared(replica, codec, is_a_job):
    """The loss and the gradient that a coordinator gets from jobs of these nodes."""
    layout = replica.weights.layout
    agent, total = TreeSum(layout, codec), Flat(layout)

    def given(node):
        if len(node) > 1 and not is_a_job(node):
            return None
        output = agent.compute(replica, REQUEST, node, lambda: None)
        sent = CodedVector.empty(len(total), codec).encode(output.gradient.vector)
        return output._replace(gradient=sent)

    output = TreeSum(layout, codec).add_up(REQUEST.root, given)
    TensorOps.average_gradients([output.gradient], 1, buckets_of(total))
    return output.outcome, total.values


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize("codec", ["none", "fp16", "int8"])
def test_every_sharing_has_the_bits_of_the_written_out_sum(
    replica_of, base_model, precision, codec
):
    replica = replica_of(model_id=base_model, lora={"r": 4, "dropout": 0.2}, precision=precision)
    replica.weights.values.add_(0.01)

    def coded(values):
        return CODECS[codec].decode(CODECS[codec].encode(values), len(values))

    def leaf(number):
        replica.compute([ROWS[number]], 1, number, train=True)
        return coded(replica.gradients.values.clone())

    a, b, c, d, e, f, g = map(leaf, range(7))
    expected = coded(coded(coded(a + b) + coded(c + d)) + coded(coded(e + f) + g))
    chance = random.Random(0)
    ways = [lambda _: True, lambda _: False, *[lambda node: chance.random() < 1 / len(node)] * 4]
    outcomes, gradients = zip(*(shared(replica, CODECS[codec], way) for way in ways), strict=True)
    assert all(torch.equal(gradient, expected) for gradient in gradients)
    assert outcomes[0].used_dropout and all(each == outcomes[0] for each in outcomes)


def test_a_node_splits_at_the_largest_power_of_two_below_its_count():
    assert [len(halves(range(8, 8 + n))[0]) for n in range(2, 10)] == [1, 2, 2, 4, 4, 4, 4, 8]


def test_rows_travel_with_any_named_arrays():
    rows = [row.with_arrays(weight=0.5, top=torch.ones(len(row.tokens), 3).numpy()) for row in ROWS]
    first, second = unpack(pack([Leaf(rows[:2], 2**32 - 1), Leaf(rows[2:], 7)]))
    assert (first.seed, second.seed, len(first.rows)) == (2**32 - 1, 7, 2)
    for row, sent in zip([*first.rows, *second.rows], rows, strict=True):
        assert (row.tokens.tolist(), row.counted.tolist()) == (
            sent.tokens.tolist(),
            sent.counted.tolist(),
        )
        assert (row.arrays["weight"].tolist(), row.arrays["top"].shape) == (
            [0.5],
            (len(row.tokens), 3),
        )
    with pytest.raises(BadResultError, match="not readable"):
        unpack(pack([Leaf(rows)])[:-1])
