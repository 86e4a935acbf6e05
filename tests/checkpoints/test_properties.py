"""What must hold of any cut and any placement. The examples are drawn from a fixed seed."""

from collections import Counter
from itertools import combinations

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file
from transformers import AutoConfig

from cloud_agents.checkpoints.checkpoint import Checkpoint
from cloud_agents.checkpoints.shards.files import ShardBytes, assemble, by_layer
from cloud_agents.checkpoints.shards.placement import HolderSpace, place, room_of, split
from cloud_agents.checkpoints.state import RunState
from cloud_agents.config import load_settings
from cloud_agents.engine.layers import even_cuts
from cloud_agents.jobs import Holding
from cloud_agents.tensor_ops import TensorOps
from cloud_agents.training.loading import load_run
from cloud_agents.training.plan import Round
from cloud_agents.training.reducer import Mean
from cloud_agents.training.weights import MasterWeights
from tests.support.families import FAMILIES, saved
from tests.support.samples import pretrained

holders = st.lists(st.tuples(st.sampled_from("abcde"), st.integers(0, 500), st.integers(0, 100)))


def checkpoint_of(folder, rows, family, model=None, **more):
    saved(folder, family, **model or {})
    config = load_settings(pretrained(folder, data=rows, max_length=96, **more))
    fingerprint = load_run(config).fingerprint
    model = MasterWeights(config, fingerprint, None)
    (gradient := model.masters.clone()).values.normal_()
    model.step(Mean(Round(range(1, 2), []), gradient, 1.0, []))
    optimizer = model.optimizer.torch.state_dict()
    weights, state = model.masters.named, RunState(step=1)
    return Checkpoint(0, state, fingerprint, {}, weights, optimizer, model.published())


def written(layers, count, folder):
    costs = [sum(tensor.nbytes for tensor in layer.values()) for layer in layers]
    paths = [folder / f"{count}-{number}" for number in range(count)]
    for path, cut in zip(paths, even_cuts(costs, count), strict=True):
        shard = ShardBytes(layers, cut, 1)
        path.write_bytes(b"".join(shard.read(at, 9999) for at in range(0, shard.size, 9999)))
    return paths


@pytest.mark.parametrize("family", FAMILIES)
def test_every_tensor_lands_in_exactly_one_shard_and_comes_back(family, rows, tmp_path):
    checkpoint = checkpoint_of(tmp_path / "base", rows, family, compression="int8")
    layers = by_layer(checkpoint, {"metrics.jsonl": b"{}"})
    assert len(layers) == AutoConfig.from_pretrained(tmp_path / "base").num_hidden_layers + 2
    for count in range(1, len(layers) + 1):
        paths = written(layers, count, tmp_path)
        names = Counter(name for path in paths for name in load_file(path))
        assert set(names.values()) == {1}
        assert len(names) == len(checkpoint.tensors()) + 2
        again, journals = assemble(paths)
        assert TensorOps.sha256(again.tensors()) == TensorOps.sha256(checkpoint.tensors())
        assert (again.state, journals) == (checkpoint.state, {"metrics.jsonl": b"{}"})


@pytest.mark.parametrize("tied", [False, True])
def test_the_embeddings_come_first_the_head_last_and_a_tied_weight_once(rows, tmp_path, tied):
    checkpoint = checkpoint_of(tmp_path / "base", rows, "llama", {"tie_word_embeddings": tied})
    first, second, _, last = map(load_file, written(by_layer(checkpoint, {}), 4, tmp_path))
    assert "optimizer/exp_avg/model.embed_tokens.weight" in first
    assert all("model.layers.0." in name for name in second)
    assert "weights//model.norm.weight" in last
    assert ("weights//lm_head.weight" in last) != tied


@pytest.mark.parametrize(("room", "shards"), [(1.1, 1), (0.7, 2), (0.01, 4)])
def test_a_checkpoint_is_cut_no_more_than_the_holders_need(rows, tmp_path, room, shards):
    checkpoint = checkpoint_of(tmp_path / "base", rows, "llama")
    sites = {name: HolderSpace(name, room * checkpoint.size) for name in "abcdef"}
    assert len(split(by_layer(checkpoint, {}), 1, [sites], 3)) == shards


@settings(max_examples=200)
@given(st.lists(st.integers(1, 100), max_size=12), holders, st.integers(1, 4), st.randoms())
def test_no_holder_is_over_capacity_and_no_two_replicas_share_a_machine(
    sizes, found, copies, chance
):
    holdings = {
        str(n): Holding(capacity=size, used=used) for n, (_, size, used) in enumerate(found)
    }
    sites = {
        id: HolderSpace(found[int(id)][0], room_of(holding)) for id, holding in holdings.items()
    }
    already = [chance.sample(sorted(sites), min(len(sites), chance.randint(0, 1))) for _ in sizes]
    added = place(sizes, sites, copies, already)
    load = Counter(id for size, ids in zip(sizes, added, strict=True) for id in ids * size)
    assert all(load[id] + holdings[id].used <= 0.8 * holdings[id].capacity + 1e-9 for id in load)
    for size, old, new in zip(sizes, already, added, strict=True):
        machines = [sites[id].machine for id in (*old, *new)]
        assert len(machines) == len(set(machines)) <= copies
        could = [
            id for id, s in sites.items() if s.machine not in machines and s.room - load[id] >= size
        ]
        assert len(machines) == copies or not could


@settings(max_examples=200)
@given(st.lists(st.integers(0, 50), min_size=1, max_size=8), st.data())
def test_even_cuts_are_the_best_that_trying_all_would_find(costs, data):
    count = data.draw(st.integers(1, len(costs)))
    cuts = even_cuts(costs, count)
    assert len(cuts) == count and all(cuts)
    assert [index for cut in cuts for index in cut] == list(range(len(costs)))
    best = min(
        max(sum(costs[a:b]) for a, b in zip((0, *at), (*at, len(costs)), strict=True))
        for at in combinations(range(1, len(costs)), count - 1)
    )
    assert max(sum(costs[index] for index in cut) for cut in cuts) == best
