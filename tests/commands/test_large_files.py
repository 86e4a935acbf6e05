"""`evaluate` and `generate --file`, here and on a pool, and after a stop."""

import json
import threading
from pathlib import Path

import pytest

from cloud_agents.cli.entry import Interrupt
from cloud_agents.engine.replica import Replica
from cloud_agents.inference.batches import FOLDER, BatchQueue
from cloud_agents.jobs import Result
from cloud_agents.system import machine
from tests.support.lab import wait_until
from tests.support.samples import pretrained, save_model

PROMPTS = [f"{n}{'?' * (n % 7)}" for n in range(44)]
BATCHES = 6


@pytest.fixture
def run_settings(run_settings, tmp_path, monkeypatch):
    monkeypatch.setenv("CLOUD_AGENTS_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(machine, "cores", lambda: 1)  # As many threads as an agent has.
    Path("asked.csv").write_text("\n".join(["question,answer", *(f"{p},a" for p in PROMPTS)]))
    base = save_model(tmp_path / "base", initializer_range=0.3)
    return run_settings | pretrained(base, lora={"r": 2}, max_steps=1, learning_rate=0.01)


@pytest.fixture
def asking(lab):
    agent = lab.add_agent()
    lab.train()
    agent.leave()
    return ["generate", "--file", "asked.csv", "--max-new-tokens", 4, *lab.command_line()]


def test_a_pool_gives_the_same_answers_in_order_whatever_its_agents_do(asking, lab, command):
    here, workers, others_are_done = command(*asking).out, [], threading.Event()

    def out_of_order(job, compute):
        if job.key.endswith("-0000") and job.attempt == 1:
            others_are_done.wait(60)
            return Result(error="broke")
        workers.append(job.agent)
        result = compute()
        others_are_done.set()
        return result

    lab.add_agents(2, meddle=out_of_order)
    before = {path: path.stat().st_mtime_ns for path in lab.output.rglob("*")}
    ended = command(*asking, "--pool")
    lines = list(map(json.loads, ended.out.splitlines()))
    assert (ended.out, [line["prompt"] for line in lines]) == (here, PROMPTS), ended.err
    assert len({line["answer"] for line in lines}) > 10
    assert (len(workers) >= BATCHES, f"{BATCHES} of {BATCHES} batches" in ended.err) == (True, True)
    assert {path: path.stat().st_mtime_ns for path in lab.output.rglob("*")} == before
    assert lab.client.get_leader().released


@pytest.mark.parametrize("objective", ["sft", "dpo"])
def test_a_pool_evaluates_as_this_process_does(lab, command, objective):
    Path("p.csv").write_text("prompt,chosen,rejected\n" + "".join(f"{n},a,b\n" for n in range(20)))
    changes = {"objective": "dpo", "data": "p.csv"} if objective == "dpo" else {}
    lab.add_agents(2)
    summary = lab.train(**changes, labels=["a", "b"] if changes else None)
    words = ["evaluate", "--json", "scores=exact", "max_new_tokens=2", *lab.command_line(**changes)]
    here, there = (json.loads(command(*words, *flags).out) for flags in ([], ["--pool"]))
    assert there == here
    assert there["eval_loss"] == summary["eval_loss"]


def test_it_waits_for_its_turn_behind_a_run(asking, lab, command, caplog):
    def until_it_waits(job, compute):
        wait_until(lambda: "Waiting for the pool: other leads it" in caplog.text)
        return compute()

    caplog.set_level("INFO")
    lab.add_agent(meddle=until_it_waits)
    other = lab.start(output_dir="other")
    wait_until(lambda: lab.client.get_leader().run_name == "other")
    assert len(command(*asking, "--pool").out.splitlines()) == len(PROMPTS)
    assert other.result(60)["steps"] == 1


@pytest.mark.parametrize("flags", [[], ["--pool"]], ids=["here", "pool"])
def test_a_stopped_file_resumes_and_is_whole(asking, lab, command, monkeypatch, flags):
    whole, finish, generate, asked = command(*asking).out, BatchQueue.finish, Replica.generate, []

    def until_three(batches, output):
        if batches.done == 3:
            raise Interrupt(2)
        finish(batches, output)

    def counted(replica, request, *more):
        asked.append(request.rows[0].tokens.astype("u1").tobytes().decode())
        return generate(replica, request, *more)

    agent = lab.add_agent()
    with monkeypatch.context() as patch:
        patch.setattr(BatchQueue, "finish", until_three)
        ended = command(*asking, *flags)
    assert (ended.status, "Run the same command to resume" in ended.err) == (130, True)
    assert whole.startswith(ended.out)
    agent.leave()
    lab.add_agent()
    monkeypatch.setattr(Replica, "generate", counted)
    assert command(*asking, *flags).out == whole
    assert set(asked) == set(PROMPTS[24::8])
    assert not list((machine.cache_folder() / FOLDER).glob("*/"))
