"""A run keeps its turn on the pool for as long as it needs it, and no other run disturbs it."""

import json

import pytest

from cloud_agents.checkpoints.checkpoint import Checkpoint
from cloud_agents.errors import ConfigError, StoppedError
from cloud_agents.pool.progress import QueueEntry
from tests.support.lab import begins, wait_until

pytestmark = pytest.mark.two_jobs


def wait_for_the_queue(lab):
    where = {"queued": ["waiting"]}
    wait_until(lambda: lab.client.all_changes(QueueEntry, lab.pool.name, "0", where)[0])


def order_of_runs(lab, meddle):
    """Adds an agent, and returns the list of the runs that it works for, in turn."""
    order = []

    def note(job, compute):
        if (name := lab.client.get_leader().run_name) not in order[-1:]:
            order.append(name)
        meddle(job)
        return compute()

    lab.add_agent(meddle=note)
    return order


def test_a_save_that_outlasts_the_lease_is_not_lost_to_a_standby(lab, monkeypatch, caplog):
    def slowly(checkpoint, path):
        monkeypatch.undo()
        beat = lab.client.get_leader().beat
        wait_until(lambda: (now := lab.client.get_leader()).term > 1 or now.beat > beat + 10)
        Checkpoint.write(checkpoint, path)

    def stop_at_step_3(job):
        if begins(3, job) and not standby:
            standby.append(lab.start(lease_seconds=2))
            wait_for_the_queue(lab)
            monkeypatch.setattr(Checkpoint, "write", slowly)
            first.coordinator.stop()
            wait_until(first.done)

    caplog.set_level("INFO")
    monkeypatch, standby, first = pytest.MonkeyPatch(), [], lab.start(lease_seconds=2)
    order_of_runs(lab, stop_at_step_3)
    assert isinstance(first.exception(120), StoppedError)
    standby[0].result(120)
    assert "Resuming after step 2" in caplog.text


def test_other_settings_for_a_folder_that_is_in_use_are_refused_at_once(lab, command):
    first = lab.start()
    wait_until((lab.output / "report.html").exists)
    with pytest.raises(ConfigError, match="learning_rate was"):
        lab.train(learning_rate=0.5)
    standby = lab.start()
    wait_for_the_queue(lab)
    lab.add_agent()
    assert first.result(120) == standby.result(120)
    assert not (lab.output / "failure.txt").exists()
    assert json.loads(command("status", "--json", *lab.command_line()).out)["cause"] == "finished"


def test_a_run_that_loses_its_tensors_in_mid_step_stays_ahead_of_a_queued_one(lab, caplog):
    def lose_them_once(job):
        if begins(2, job) and not queued:
            queued.append(lab.start(output_dir="second", max_steps=1))
            wait_for_the_queue(lab)
            for area in lab.chunks().areas(""):
                lab.chunks().drop_area(area)

    queued = []
    order = order_of_runs(lab, lose_them_once)
    lab.train(max_steps=3)
    queued[0].result(120)
    assert (order, "gets it anew" in caplog.text) == (["run", "second"], True)


def test_a_run_that_is_queued_during_a_sweep_comes_after_it(lab, command):
    def queue_one(_):
        if not queued:
            queued.append(lab.start(output_dir="late", max_steps=1))
            wait_for_the_queue(lab)

    queued = []
    order = order_of_runs(lab, queue_one)
    assert command("sweep", *lab.command_line(max_steps=1), "seed=1,2,3").status == 0
    queued[0].result(120)
    assert order == ["seed-1", "seed-2", "seed-3", "late"]


def test_an_agent_stays_out_of_a_run_whose_codec_it_does_not_know(lab, caplog):
    caplog.set_level("INFO")
    lab.start()
    database = wait_until(lambda: (leader := lab.client.get_leader()) and leader.database)
    lab.pool.documents.put(database, lab.pool.documents.get(database, "run") | {"codec": "int2"})
    lab.add_agent()
    (agent,) = wait_until(lambda: [a for a in lab.client.get_agents()[0] if a.state == "unfit"])
    assert "codec 'int2'" in agent.reason
    assert (caplog.text.count("Joining the run"), caplog.text.count("Staying out")) == (1, 1)
