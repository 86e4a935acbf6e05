import logging

from cloud_agents.reporting.console import Display


def test_a_terminal_gets_a_bar_and_an_agents_text_cannot_command_it(capsys, monkeypatch):
    for name, value in {"TTY_COMPATIBLE": "1", "TERM": "xterm", "COLUMNS": "120"}.items():
        monkeypatch.setenv(name, value)
    shown = Display()
    for step in (1, 2):
        line = {"step": step, "loss": 1.5, "tokens": 300, "elapsed": 3.0 * step}
        shown.training(line, steps=22, agents=2)
    shown.emit(logging.makeLogRecord({"msg": "\x1b]0;title\x07 [bold]", "levelno": logging.INFO}))
    shown.end_bar()
    printed = capsys.readouterr().err
    assert "━" in printed
    assert "loss 1.5000  2 agents  100 tokens/s  0:01:00 left" in printed
    assert r"\x1b]0;title\x07 [bold]" in printed
