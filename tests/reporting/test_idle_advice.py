"""A machine that idles is named, with a setting that helps and its gain."""

from types import SimpleNamespace

import pytest

from cloud_agents.config import Settings, load_settings
from cloud_agents.objectives.leaves import LeafRule
from cloud_agents.reporting.advice import Advice, Machine, advice
from cloud_agents.scheduler.roster import Roster
from cloud_agents.training.results import Share

NEAR = Machine("near", compute=8, fetch=0, send=0, lag=0)


def plan(**settings):
    config = Settings(**settings)
    return SimpleNamespace(config=config, leaves=LeafRule(config, 1000))


def texts(machines, leaves, **settings):
    return [text for _, text in advice(plan(**settings), machines, leaves)]


def test_a_batch_too_small_for_the_pool_is_named_once(caplog):
    roster, kind = Roster("jobs", 15, None), "gradient_computation"
    for name, seconds in {"fast": 1, "slow": 3}.items():
        (member := roster.member(name, 0)).ready = True
        member.speed.paces[kind].add(seconds)
    watcher = Advice(plan(batch_size=4), roster)
    for step in range(20):
        watcher.on_round(step, [Share("fast", kind, leaves=2, cost=2, seconds=2)], 1)
    (message,) = caplog.messages
    assert "Agent slow idles for 100% of each 2 s, since the batch has only 2 part(s)" in message
    assert "about 1.3 times as fast with global_batch_size=8 batch_size=1" in message


def test_an_agent_that_is_left_out_is_named_once_its_trial_is_over(caplog):
    roster, kind = Roster("jobs", 15, None), "gradient_computation"
    for name in ("first", "second"):
        (member := roster.member(name, 0)).ready = True
        member.speed.paces[kind].add(0.1)
        member.speed.fetch.add(0.2)
    watcher, roster.left_out = Advice(plan(), roster), {"second": 1}
    for step in range(20):
        watcher.on_round(step, [Share("first", kind, leaves=2, cost=2, seconds=0.2)], 1)
        assert len(caplog.messages) == (step >= 7)
    assert "Agent second idles, since its transfers slow those of the others" in caplog.text
    assert "times as fast with compression=int8" in caplog.text


@pytest.mark.parametrize("more", [{}, {"compression": "int4"}])
def test_the_advised_settings_are_accepted(more):
    given = {"batch_size": 4, "gradient_accumulation_steps": 1, "jobs_per_step": 2, **more}
    text, *_ = texts([NEAR._replace(name=str(n)) for n in range(8)], 2, **given)
    for remedy in text.removesuffix(".").split(", or "):
        changed = load_settings(given, remedy.partition("fast with ")[2].split())
        assert LeafRule(changed, 1000).cut([9] * changed.global_batch, 0)[0] == 8


def test_a_thin_link_is_named_with_the_settings_that_help():
    (text, *_) = texts([NEAR, Machine("far", 8, fetch=2, send=2, lag=0)], 16)
    assert text.startswith("Agent far idles for 67% of each 6 s, since its link needs 4 s")
    assert "about 1.3 times as fast with compression=int8" in text
    assert "about 1.5 times as fast with overlap=true compression=int8" in text


def test_an_agent_that_has_just_done_its_share_is_not_called_idle():
    machines = [NEAR._replace(compute=1.8), Machine("far", 1.2, fetch=0.1, send=0.1, lag=1.4)]
    assert "far idles for 100%" in " ".join(texts(machines, 2))
    assert not list(advice(plan(), machines, 2, at_work={"near", "far"}))


def test_a_pool_that_is_kept_busy_is_not_mentioned():
    assert not texts([NEAR, Machine("far", 24, fetch=0.05, send=0.05, lag=0.02)], 32)


def test_a_machine_too_slow_to_matter_is_named_without_a_remedy():
    (text,) = texts([NEAR, NEAR._replace(name="slow", compute=240)], 8)
    assert "slow idles for 100%" in text and text.endswith("No setting would gain much from it.")


def test_compression_is_not_advised_against_round_trips():
    (text,) = texts([Machine("far", 0.1, fetch=0, send=0, lag=1.5)], 2)
    assert "mode=local" in text and "with compression=int8" not in text


def test_a_local_run_is_told_of_longer_rounds():
    (text,) = texts([Machine("far", 1, 4, 4, 0)], 2, mode="local", compression="int4")
    assert text.endswith("about 3 times as fast with local_steps=64.")
