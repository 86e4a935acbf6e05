from cloud_agents.reporting.pace import Pace


def test_the_first_evaluation_starts_the_clock_and_later_ones_are_no_steps():
    pace = Pace()
    pace.update({"eval_loss": 5.0, "elapsed": 30.0})
    assert pace.step_seconds == 0
    pace.update({"loss": 4.0, "tokens": 100, "elapsed": 32.0})
    pace.update({"eval_loss": 4.0, "elapsed": 33.0})
    assert (pace.step_seconds, pace.step_tokens) == (2, 100)


def test_one_long_wait_does_not_move_the_forecast():
    pace = Pace()
    for elapsed in (1, 2, 3, 600, 601):
        pace.update({"loss": 1.0, "tokens": 7, "elapsed": elapsed})
    assert pace.step_seconds == 1
