import json

import pytest

from cloud_agents.config import Settings
from cloud_agents.reporting.history import History, Timeline
from cloud_agents.reporting.report import page
from cloud_agents.system.ownership import OwnFiles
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


def test_the_page_names_model_and_data_and_shows_right_and_wrong_answers_in_proportion(tmp_path):
    def line(step, row):
        is_right = step > 0 and row < 30
        asked = {"step": step, "row": str(row), "prompt": f"{row}?", "reference": "yes"}
        return asked | {"answer": "yes" if is_right else "no", "scores": {"exact": is_right}}

    lines = [json.dumps(line(step, row)) + "\n" for step in (0, 5) for row in range(40)]
    OwnFiles(tmp_path).write(tmp_path / "answers.jsonl", "".join(lines).encode())
    history = History(tmp_path)
    history.catch_up()
    text = page(history, Settings(model_id="me/tiny", data="<a>.csv"), 5, "finished")
    assert "me/tiny, trained with SFT on &lt;a&gt;.csv" in text
    assert (text.count("exact 1"), text.count("exact 0")) == (6, 8 + 2)
