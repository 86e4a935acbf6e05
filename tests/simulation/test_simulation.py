from collections import Counter
from contextlib import suppress

import pytest

from cloud_agents.agent.session import TermSession
from cloud_agents.checkpoints.folder import TermFolder
from cloud_agents.errors import StoreError
from cloud_agents.scheduler.attempts import Attempts
from cloud_agents.training.areas import Areas
from tests.simulation.faults import RATES
from tests.simulation.scenario import LINKS, calm_result, simulate, verify

SEEDS = range(200)


def test_whatever_fails_each_micro_batch_counts_once_and_the_run_ends_on_the_calm_weights():
    endings = list(map(verify, SEEDS))
    assert set(sum((each.faults for each in endings), Counter())) == {
        *RATES,
        "move of a deposed leader",
    }
    sharings = set.union(*(each.sharings for each in endings))
    assert {(5,), (4, 1), (2, 2, 1), (2, 1, 1, 1), (1, 1, 2, 1), (1, 1, 1, 1, 1)} <= sharings
    assert (calm_result("sync")["steps"], calm_result("sync")["examples"]) == (6, 28)


def test_a_seed_replays_exactly():
    assert all(simulate(seed) == simulate(seed) for seed in range(5))


def without_the_fence_on_disk(patch):
    """No term sees another's folder, so none moves one away or gives way to one."""
    opened = TermFolder.__init__

    def open_unfenced(folder, root, term):
        with patch.context() as blind:
            blind.setattr("cloud_agents.checkpoints.folder.listing", lambda _: [])
            opened(folder, root, term)

    patch.setattr(TermFolder, "__init__", open_unfenced)
    patch.setattr(TermFolder, "check", lambda folder: None)
    return "wrote under term"


def without_the_fence_in_the_database(patch):
    def drop_all(areas):
        tensors = areas._tensors_without_retries
        with suppress(StoreError):
            for area in tensors.areas(""):
                tensors.drop_area(area)

    patch.setattr(Areas, "close", drop_all)
    return "dropped pool-"


def without_the_one_result_rule(patch):
    """A result for one micro-batch also counts as that of its neighbour."""
    update = Attempts.update

    def count_twice(attempts, job, at):
        if (ended := update(attempts, job, at)) and ended[1].gradient and job.params.leaves == 1:
            attempt, leaf = ended[0], job.params.first_leaf
            if leaf + 1 in attempt.future.node and not attempt.future.done():
                attempt.future.completed[range(leaf + 1, leaf + 2)] = job
        return ended

    patch.setattr(Attempts, "update", count_twice)
    return "is not {"


def without_the_fix_of_the_rejoin(patch):
    """The coordinator never learns that an agent which joined again has missed its offers."""
    patch.setattr(TermSession, "has_jobs", True)
    return "the run stands still"


def without_the_locks_on_buffers(patch):
    patch.setattr("cloud_agents.transport.buffers.try_lock", lambda *_: True)
    patch.setitem(RATES, "frozen writer", 1.0)
    return "fails"


@pytest.mark.parametrize(
    "bug",
    [
        without_the_fence_on_disk,
        without_the_fence_in_the_database,
        without_the_one_result_rule,
        without_the_fix_of_the_rejoin,
        without_the_locks_on_buffers,
    ],
)
def test_the_simulation_catches_a_bug_and_prints_its_seed(bug, monkeypatch):
    for link in LINKS:
        calm_result(link)
    symptom = bug(monkeypatch)
    with pytest.raises(AssertionError, match=r"seed \d+ fails") as caught:
        for seed in SEEDS:
            verify(seed)
    assert symptom in str(caught.value)
