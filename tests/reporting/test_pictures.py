import pytest
from matplotlib.image import imread
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests.support.lab import wait_until

pytestmark = pytest.mark.two_jobs


def test_a_resumed_run_has_its_picture_and_each_step_once_in_tensorboard(lab, pictures):
    lab.train_until(5, save_steps=2)
    assert "stopped" in (lab.output / "report.html").read_text()
    lab.add_agent()
    lab.train(save_steps=2)
    assert imread(lab.output / "metrics.png").std() > 0.05
    assert "resumed from a checkpoint" in (lab.output / "report.html").read_text()
    scalars = EventAccumulator(str(lab.output / "tensorboard")).Reload().Scalars("loss")
    assert [each.step for each in scalars] == list(range(1, 9))
    assert [each.value for each in scalars] == pytest.approx([loss for _, loss in lab.losses()])


def test_the_report_is_kept_current_while_the_run_goes_on(lab, monkeypatch):
    def hold_until_it_shows(job, compute):
        if job.params.step == 4:
            wait_until(lambda: "<dd>3 of 8<" in (lab.output / "report.html").read_text())
        return compute()

    monkeypatch.setattr("cloud_agents.reporting.report_writer.RELOAD_SECONDS", 0.1)
    lab.add_agent(meddle=hold_until_it_shows)
    assert lab.train()["jobs_reissued"] == 0
    assert "refresh" not in (lab.output / "report.html").read_text()


def test_a_picture_that_fails_does_not_cost_the_run(lab, pictures, monkeypatch, caplog):
    monkeypatch.setattr("cloud_agents.reporting.plots.draw", lambda *_: 1 / 0)
    lab.add_agent()
    assert lab.train(max_steps=1)["steps"] == 1
    assert "Cannot keep the run's pictures current" in caplog.text
