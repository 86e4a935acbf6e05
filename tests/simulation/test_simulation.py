from collections import Counter

import pytest

from cloud_agents.checkpoints.folder import TermFolder
from cloud_agents.scheduler.scheduler import Scheduler
from cloud_agents.training.areas import Areas
from tests.simulation.faults import RATES
from tests.simulation.scenario import LINKS, calm_result, simulate, verify

SEEDS = range(200)


def test_whatever_fails_each_job_counts_once_and_the_run_ends_on_the_calm_weights():
    faults = sum((verify(seed).faults for seed in SEEDS), Counter())
    assert set(faults) == {*RATES, "move of a deposed leader"}
    assert (calm_result("sync")["steps"], calm_result("sync")["examples"]) == (6, 14)


def test_a_seed_replays_exactly():
    assert all(simulate(seed) == simulate(seed) for seed in range(5))


def without_the_fence_on_disk(patch):
    def open_unfenced(folder, root, term):
        folder.root, folder._term, folder._own = root, term, root / ".terms" / str(term)
        folder._own.mkdir(parents=True, exist_ok=True)

    patch.setattr(TermFolder, "__init__", open_unfenced)
    patch.setattr(TermFolder, "check", lambda folder: None)
    return "wrote under term"


def without_the_fence_in_the_database(patch):
    def drop_all(areas):
        for area in areas._client.tensors.areas(""):
            areas._client.tensors.drop_area(area)

    patch.setattr(Areas, "close", drop_all)
    return "dropped pool-"


def without_the_one_result_rule(patch):
    """A second result for a piece of work counts as the next piece's."""
    answer = Scheduler._answer

    def count_late_results(queue, event):
        job = event.job
        late = job.status == "completed" and all(w.key != job.key for w in queue._wanted)
        if late and job.id in queue._open and queue._wanted and job.result.gradient:
            queue._wanted[0].completed.appendleft(job)
        answer(queue, event)

    def fetch_unchecked(client, work, job, into):
        client.get_gradients(job, into)

    patch.setattr(Scheduler, "_answer", count_late_results)
    patch.setattr("cloud_agents.training.workshop.fetch_gradient", fetch_unchecked)
    patch.setattr("cloud_agents.training.workshop.require_run_settings", lambda *_: None)
    patch.setattr("cloud_agents.training.workshop.checked_outcome", lambda _, j: j.result.outcome)
    return "is not {"


@pytest.mark.parametrize(
    "bug",
    [without_the_fence_on_disk, without_the_fence_in_the_database, without_the_one_result_rule],
)
def test_the_simulation_catches_a_bug_and_prints_its_seed(bug, monkeypatch):
    for link in LINKS:
        calm_result(link)
    symptom = bug(monkeypatch)
    with pytest.raises(AssertionError, match=r"seed \d+ fails") as caught:
        for seed in SEEDS:
            verify(seed)
    assert symptom in str(caught.value)
