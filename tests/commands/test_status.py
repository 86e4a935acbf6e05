"""`status` names what a run is waiting for."""

import json
import re
import socket
import sys
import threading

import pytest

from cloud_agents.couchdb_client import CouchDBClient
from cloud_agents.jobs import Pause
from cloud_agents.launch.servers import free_port
from tests.support.lab import wait_until

pytestmark = pytest.mark.two_jobs

QUICK = {"lease_seconds": 3}


@pytest.fixture
def release():
    yield (event := threading.Event())
    event.set()


@pytest.fixture
def status(lab, command, monkeypatch):
    """Asks until the cause is the expected one."""
    monkeypatch.setattr("cloud_agents.reporting.progress_writer.EVERY_SECONDS", 0.2)

    def status(cause, **changes):
        def asked():
            found = json.loads(command("status", "--json", *lab.command_line(**changes)).out)
            return found if found["cause"] == cause else None

        return wait_until(asked)

    return status


def test_no_run_then_no_agents_then_a_finished_run(lab, status):
    status("no_run")
    run = lab.start(**QUICK)
    assert "waiting for an agent, and there is none" in status("no_agents")["waiting_for"]
    lab.add_agent()
    summary = run.result(120)
    assert status("finished")["run"]["eval_loss"] == summary["eval_loss"]


def test_a_slow_write_of_the_progress_does_not_undo_a_later_one(lab, command, monkeypatch):
    swap, slow, overtaken = CouchDBClient.swap, [], threading.Event()

    def out_of_order(client, database, document):
        phase = getattr(document, "phase", None)
        if phase and not slow:
            slow.append(threading.current_thread())
            overtaken.wait(120)
        written = swap(client, database, document)
        if phase == "finished" and not overtaken.is_set():
            overtaken.set()
            slow[0].join(120)
        return written

    monkeypatch.setattr(CouchDBClient, "swap", out_of_order)
    lab.add_agent()
    lab.train(max_steps=1)
    assert overtaken.is_set()
    assert json.loads(command("status", "--json", *lab.command_line()).out)["cause"] == "finished"


def test_a_straggler_and_each_agents_figures_with_its_name_as_text(lab, status, command, release):
    name = "[red]\x1b[2Jslow"
    lab.add_agent(
        name, meddle=lambda job, compute: (job.params.step < 3 or release.wait()) and compute()
    )
    lab.start(**QUICK)
    found = status("straggler")
    assert (
        f"Step 3 is waiting for a straggler: {name} has been at step-0000003"
        in found["waiting_for"]
    )
    assert (found["run"]["step"], found["run"]["steps"]) == (2, 8)
    assert found["run"]["loss"] == lab.losses()[-1][1]
    assert found["run"]["seconds_left"] > 0
    (agent,) = found["agents"]
    assert (
        agent["share"] == 1 and agent["tokens_per_second"] > 0 and agent["device"].startswith("cpu")
    )
    wait_until(lambda: status("straggler")["agents"][0]["memory"][0]["peak"] > 1e8)
    printed = command("status", *lab.command_line()).out
    assert "step 2 of 8 (25%)" in printed
    assert r"[red]\x1b[2Jslow" in printed and "\x1b" not in printed


def test_agents_have_their_invited_names_plain_states_and_their_part_of_one_rate(
    lab, invite, status, command, release
):
    def hold_step_4(job, compute):
        return (job.params.step < 4 or release.wait()) and compute()

    _, bob = (
        lab.add_agent(name=socket.gethostname(), connection=invite(name), meddle=hold_step_4)
        for name in ("ann", "bob")
    )
    lab.start(**QUICK)
    found = status("straggler")
    assert {agent["name"] for agent in found["agents"]} == {"ann", "bob"}
    assert "computing" in {agent["state"] for agent in found["agents"]}
    rates = [agent["tokens_per_second"] or 0 for agent in found["agents"]]
    assert sum(rates) == pytest.approx(found["run"]["tokens_per_second"], abs=0.2)

    bob.leave()
    absent = wait_until(lambda: status("straggler")["absent"])
    assert [(agent["name"], agent["state"]) for agent in absent] == [("bob", "left")]
    printed = command("status", *lab.command_line()).out
    assert re.search(r"ann +computing", printed) and re.search(r"bob +left", printed)
    assert re.search(r"machine +share +tokens", printed)
    shares = re.findall(r"^(?:ann|bob) +(\d+)% ", printed, re.MULTILINE)
    assert sum(map(int, shares)) == pytest.approx(100, abs=1), "one that left keeps its share"


def test_a_download_in_progress(lab, status, release):
    lab.add_agent("far", before_chunk=lambda _, blob: blob.recurring and release.wait())
    lab.start(**QUICK)
    assert (
        "waiting for far to download the weights (0 MB of 0.2" in status("download")["waiting_for"]
    )


def test_another_run_ahead_and_then_a_stopped_coordinator(lab, status, tmp_path):
    first = lab.start(run_name="first", **QUICK)
    status("no_agents")
    mine = {"output_dir": str(tmp_path / "mine")}
    second = lab.start(**mine, **QUICK)
    assert (
        "mine is waiting for the pool: the run first is ahead"
        in status("another_run", **mine)["waiting_for"]
    )
    assert [each["name"] for each in status("no_agents")["queued"]] == ["mine"]
    for run in (second, first):
        run.coordinator.stop()
        run.exception(60)
    assert not status("no_coordinator")["queued"]


def test_an_unreachable_database(command):
    ended = command("status", f"couchdb_url=http://127.0.0.1:{free_port()}")
    assert (ended.status, "The database is unreachable" in ended.out) == (1, True)


def test_it_watches_from_a_join_token_which_it_hides_and_never_imports_torch(lab, command, spawn):
    token = command("invite", "ann", *lab.command_line()).out.strip()
    lab.start(**QUICK)
    python = [sys.executable, "-X", "importtime", "-m", "cloud_agents.cli"]
    watcher = spawn("status", "--watch", "--json", "--join", token, command=python)
    watcher.wait_until(lambda: watcher.log.count('"cause": "no_agents"') >= 2)
    assert not any(token in word for word in watcher.process.cmdline())
    imported = {line.rpartition("|")[2].strip() for line in watcher.log.splitlines()}
    assert "urllib3" in imported and "torch" not in imported


def test_an_admin_of_any_name_can_ask(lab, command):
    path = "_node", "_local", "_config", "admins", "Me@example.org"
    lab.pool.documents.server.request("PUT", *path, json=lab.settings["couchdb_password"])
    words = ["status", *lab.command_line(couchdb_user=path[-1])]
    assert wait_until(lambda: "No run has started" in command(*words).out)


def test_of_an_absent_agents_processes_the_newest_tells_its_state(lab, status, invite):
    token, pause, ledger = invite("ann"), Pause(why="owner"), lab.output / "jobs.jsonl"
    lab.start(max_steps=10**5, **QUICK)
    for number in "321":  # The ids sort against their order in time.
        agent = lab.add_agent(connection=token, id=f"{token.user}.agent.{number}")
        wait_until(lambda id=agent.id: lab.losses() and id in ledger.read_text())
        agent.leave(pause if number != "1" else None)
    assert [each["state"] for each in status("no_agents")["absent"]] == ["left"]
