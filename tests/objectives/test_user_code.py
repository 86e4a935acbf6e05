"""A reward written for TRL runs as it is, and one that never returns loses no step."""

import asyncio
import json
import signal
import sys
from pathlib import Path

import pytest

import cloud_agents
from cloud_agents.checkpoints.store import CheckpointStore
from cloud_agents.coordinator import Coordinator
from cloud_agents.errors import ScoreError
from tests.support.lab import losses, metrics

REWARDS = """
import asyncio, os, re, signal, time
from pathlib import Path

gate = asyncio.Semaphore(2)

async def limited(completions, **_):
    async def one(text):
        async with gate:
            await asyncio.sleep(0.001)
            return float(len(text))
    return await asyncio.gather(*map(one, completions))

def timed(completions, **_):
    signal.signal(signal.SIGALRM, signal.getsignal(signal.SIGALRM))
    return asyncio.run(asyncio.sleep(0, [1.0] * len(completions)))

def by_epoch(completions, trainer_state, **_):
    return [trainer_state.epoch] * len(completions)

def is_the_row(prompts, trainer_state):
    return trainer_state.global_step >= 1 and "Say aaa:" in prompts

def sleeps(prompts, trainer_state):
    while is_the_row(prompts, trainer_state):
        Path("hanging").touch()
        try:
            time.sleep(999)
        except Exception:
            pass
    return list(range(len(prompts)))

def backtracks(prompts, trainer_state):
    re.match("(a+)+b", "a" * 99 * is_the_row(prompts, trainer_state))
    return list(range(len(prompts)))

async def awaits(prompts, trainer_state):
    await asyncio.sleep(999 * is_the_row(prompts, trainer_state))
    return list(range(len(prompts)))

def deaf(prompts, trainer_state):
    while is_the_row(prompts, trainer_state):
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        time.sleep(999)
    return list(range(len(prompts)))
"""
DECORATED = """
import functools, multiprocessing

def batched(function):
    @functools.wraps(function)
    def wrapper(prompts, completions, **_):
        return list(map(function, completions))
    return wrapper

def passed_on(function):
    return functools.wraps(function)(lambda *args, **kwargs: function(*args, **kwargs))

@batched
def single(text):
    return 1

def two(text):
    return 2

@passed_on
def spawns(completions):
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.map(two, completions)
"""
WAYS = {
    "command": lambda lab, command, more: command("train", *lab.command_line(**more)),
    "function": lambda lab, _, more: cloud_agents.train(**lab.settings | more),
    "coroutine": lambda lab, _, more: asyncio.run(
        Coordinator(lab.settings).coordinate_training(more)
    ),
    "thread": lambda lab, _, more: lab.train(**more),
}


@pytest.fixture(autouse=True)
def _grpo(lab, grpo):
    """Each step has every row."""
    Path("rewards.py").write_text(REWARDS)
    whole = {"global_batch_size": 12, "batch_size": None, "eval_fraction": 0, "max_steps": 3}
    lab.settings |= grpo | whole | {"max_new_tokens": 2, "steps_per_epoch": 2}
    lab.add_agent()


@pytest.mark.parametrize("way", ["function", "coroutine", "notebook"])
def test_rewards_may_share_a_lock_set_a_signal_and_ask_for_the_epoch(lab, way):
    async def cell():
        WAYS["function"](lab, None, more)

    more = {"rewards": [f"rewards.py:{name}" for name in ("limited", "timed", "by_epoch")]}
    asyncio.run(cell()) if way == "notebook" else WAYS[way](lab, None, more)
    assert len(losses(lab.output)) == 3


def test_the_epoch_is_that_of_trl(lab):
    lab.train(rewards="rewards.py:by_epoch")
    assert [line["reward"] for line in metrics(lab.output)] == [0, 0.5, 1]


@pytest.mark.parametrize(
    ("name", "way"),
    [
        ("sleeps", "function"),
        ("backtracks", "function"),
        ("awaits", "function"),
        ("sleeps", "coroutine"),
        ("sleeps", "thread"),
    ],
)
def test_a_reward_that_never_returns_is_named_with_its_row_and_the_run_is_saved(lab, name, way):
    with pytest.raises(ScoreError, match=rf"{name} did not return within 2 s for .*, line 4\."):
        WAYS[way](lab, None, {"rewards": f"rewards.py:{name}", "reward_timeout": 2})
    assert CheckpointStore(lab.output).peek().state.step == 1
    assert signal.getitimer(signal.ITIMER_VIRTUAL) == (0, 0)


@pytest.mark.skipif(sys.platform == "win32", reason="there, a reward never has the main thread")
def test_a_command_saves_and_ends_though_its_reward_cannot_be_interrupted(lab, spawn):
    run = spawn("train", *lab.command_line(rewards="rewards.py:deaf", reward_timeout=1))
    assert (run.process.wait(120), "the function deaf did not return" in run.log) == (2, True)
    assert CheckpointStore(lab.output).peek().state.step == 1


def test_one_stop_saves_a_run_whose_reward_hangs(lab, spawn, command):
    rewards = ["rewards.py:timed", "rewards.py:limited", "rewards.py:sleeps"]
    run = spawn("train", *lab.command_line(rewards=rewards))
    run.wait_until(Path("hanging").exists)
    assert "Its command resumes it" in command("stop", *lab.command_line()).out
    assert "The function sleeps had not returned for" in run.log
    assert CheckpointStore(lab.output).peek().state.step == 1


def test_stop_says_which_steps_were_not_saved(lab, spawn, command, monkeypatch):
    run = spawn("train", *lab.command_line(rewards="rewards.py:sleeps"))
    run.wait_until(Path("hanging").exists)
    with monkeypatch.context() as elsewhere:
        elsewhere.setenv("CLOUD_AGENTS_HOME", "another")
        assert "no command of this machine is training" in command("stop").err
    monkeypatch.setattr("psutil.Process.terminate", lambda process: process.kill())
    assert "without saving steps 1 to 1" in command("stop").out


def test_a_reward_can_call_the_built_in_scores(lab):
    def graded(completions, **columns):
        wanted = [{"n": 1}, None] * (len(completions) // 2)
        seen.append(cloud_agents.scores.json([json.dumps(wanted[0])] * len(wanted), wanted))
        return cloud_agents.scores.exact(completions, **columns | {"reference": completions})

    seen = []
    cloud_agents.train(**lab.settings | {"rewards": graded, "max_steps": 1})
    assert (seen[0][:2], metrics(lab.output)[0]["reward"]) == ([1, None], 1)


def test_a_resume_with_another_reference_is_not_bit_exact(lab):
    lab.settings |= {"lr_scheduler": "constant"}
    lab.train(max_steps=1)
    summary = lab.train(max_steps=2, columns={"reference": "letter"})
    assert "the rewards' columns changed" in summary["bit_exact_reason"]


def test_a_reward_may_be_decorated_and_may_spawn_processes(lab):
    Path("decorated_rewards.py").write_text(DECORATED)
    lab.train(rewards=["decorated_rewards.py:single", "decorated_rewards.py:spawns"], max_steps=1)
    assert metrics(lab.output)[0]["reward"] == 3
