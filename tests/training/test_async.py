"""Without a barrier the bits vary, and every example still counts once."""

from collections import Counter

import pytest

from cloud_agents.errors import StoppedError
from cloud_agents.scheduler import dispatch
from cloud_agents.training.results import ResultReader
from tests.support.lab import wait_until

COUNTS = ("steps", "examples", "tokens")


@pytest.fixture
def counted(lab, monkeypatch):
    """The key of each job that counts, and by how many versions it is stale."""
    read, found = ResultReader.read, []

    def noting(reader, future):
        if future.has_gradient:
            key = future.request.key(future.node)
            found.append((key, len(lab.losses()) - future.params.version))
        return read(reader, future)

    monkeypatch.setattr(ResultReader, "read", noting)
    return found


@pytest.mark.parametrize("compression", ["none", "int8"])
def test_it_learns_as_sync_does_and_says_that_it_is_not_bit_exact(lab, calm, compression):
    lab.add_agents(2)
    summary = lab.train(mode="async", compression=compression)
    assert [summary[name] for name in COUNTS] == [calm[name] for name in COUNTS]
    assert summary["eval_loss"] == pytest.approx(calm["eval_loss"], rel=0.03)
    assert not summary["bit_exact"]
    assert "mode: async" in summary["bit_exact_reason"]


def test_steps_pass_a_slow_job_whose_stale_result_is_refused_and_run_again(
    lab, counted, monkeypatch
):
    held = []
    for copies in ("_backup_offers", "_timings"):  # A copy would be in time.
        monkeypatch.setattr(dispatch.Dispatch, copies, lambda *_: ())

    def hold_one(job, compute):
        if job.job_type == "gradient_computation" and not held:
            held.append(job)
            wait_until(lambda: len(lab.losses()) > job.params.version + 2)
        return compute()

    lab.add_agents(2, meddle=hold_one)
    summary = lab.train(mode="async", max_staleness=2, num_epochs=4)
    assert max(staleness for _, staleness in counted) <= 2
    assert set(Counter(key for key, _ in counted).values()) == {1}
    assert summary["examples"] == 4 * 27
    versions = {job["params"]["version"] for job in lab.jobs() if job["key"] == held[0].key}
    assert len(versions) > 1


def test_a_resumed_run_takes_up_the_batches_that_were_in_flight(lab, calm):
    assert isinstance(lab.train_until(3, mode="async"), StoppedError)
    lab.add_agents(2)
    summary = lab.train(mode="async")
    assert [summary[name] for name in COUNTS] == [calm[name] for name in COUNTS]
    assert [step for step, _ in lab.losses()] == list(range(1, 9))


def test_an_audit_says_that_it_cannot_replay_it(lab, command):
    lab.add_agent()
    lab.train(mode="async", max_steps=2)
    ended = command("audit", *lab.command_line(mode="async"))
    assert (ended.status, "cannot be replayed" in ended.err) == (2, True)
