import pytest

from cloud_agents.config import Settings
from cloud_agents.reporting.history import History, Timeline
from cloud_agents.reporting.report import page
from tests.support.journals import write_journals


@pytest.mark.parametrize(("agents", "steps"), [(2, 20), (100, 100_000)])
def test_the_page_stays_small_and_loses_no_second_and_no_death(tmp_path, agents, steps):
    write_journals(tmp_path, agents=agents, steps=steps)
    history = History(tmp_path)
    history.catch_up()
    lanes, text = history.timeline.lanes, page(history, Settings(), steps, "finished")
    assert len(lanes) == agents
    totals = sum(lane.seconds.sum(1) for lane in lanes)
    assert totals[Timeline.COMPUTE] == pytest.approx(0.6 * steps)
    assert totals[Timeline.TRANSFER] == pytest.approx(0.3 * steps)
    assert totals[Timeline.PRESENT] == pytest.approx(agents * steps)
    assert min(steps, 250) <= len(history.curves["loss"].points()) <= 500
    assert text.count("machine-1 died at") == text.count("machine-0 got a job") == 1
    assert len(text) < 500_000


def test_half_a_line_waits_for_its_other_half(tmp_path):
    history, path = History(tmp_path), tmp_path / "metrics.jsonl"
    for text in ('{"step": 1, "loss": 3}\n{"step": 2, "lo', 'ss": 2}\n'):
        with path.open("a") as file:
            file.write(text)
        history.catch_up()
    assert history.curves["loss"].points() == [(1, 3), (2, 2)]
