from types import SimpleNamespace

from cloud_agents.config import Settings
from cloud_agents.jobs import Seconds
from cloud_agents.reporting.link_advice import LinkAdvice, advice

SLOW = Seconds(fetch=4, compute=1, send=4)


def test_a_slow_link_is_named_once_with_the_settings_that_help_and_their_gain(caplog):
    watcher = LinkAdvice(Settings())
    for _ in range(20):
        watcher.on_round(1, [SimpleNamespace(seconds=SLOW)] * 2)
    (message,) = caplog.messages
    # With int8 the 8 s of transfer become 1.54, and with overlap two steps share those 2.54 s.
    assert "about 7.1 times as fast with overlap=true compression=int8" in message
    assert "about 9 times as fast with mode=local compression=int4" in message


def test_a_first_download_or_a_link_that_keeps_up_is_not_mentioned(caplog):
    watcher = LinkAdvice(Settings())
    for job in [SLOW, *[Seconds(fetch=1, compute=3, send=1)] * 20]:
        watcher.on_round(1, [SimpleNamespace(seconds=job)])
    assert not caplog.messages


def test_compression_is_not_advised_against_round_trips():
    text = advice(Settings(), Seconds(fetch=0.5, compute=0.1, send=0.5, round_trip=0.5))
    assert "mode=local" in text
    assert "int8" not in text


def test_a_local_run_is_told_of_longer_rounds():
    text = advice(Settings(mode="local", compression="int4"), SLOW)
    assert text.endswith("about 3 times as fast with local_steps=64.")
