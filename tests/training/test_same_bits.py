"""The weights do not depend on who computed them, or on the stores in between."""

import asyncio
import logging
import re

import pytest

from cloud_agents.config import load_settings
from cloud_agents.coordinator import Coordinator
from cloud_agents.engine.replica import Replica
from cloud_agents.pool.connection import Connection
from tests.support.lab import wait_until


@pytest.mark.parametrize(
    ("tensors", "agents"),
    [
        ("mapped", 1),
        ("mapped", 2),
        ("mapped", 3),
        ("gateway", 3),
        ("couchdb", 2),
        ("folder", 2),
        ("s3", 2),
    ],
)
def test_any_store_and_number_of_agents_give_the_same_weights(lab, calm, agents, tensors, request):
    if tensors == "gateway":
        lab.settings |= {
            "couchdb_url": request.getfixturevalue("gateway").url,
            "tensor_store": "auto",
        }
    elif tensors != "mapped":
        lab.settings["tensor_store"] = (
            request.getfixturevalue("bucket") if tensors == "s3" else tensors
        )
    connection = Connection.external(load_settings(lab.settings))
    meddle = lab.until_all_have_worked(agents, "gradient_computation")
    lab.add_agents(agents, connection=connection, meddle=meddle)
    summary = lab.train()
    assert lab.client.term.tensor_store == tensors
    assert summary["weights_sha256"] == calm["weights_sha256"]
    assert summary["bit_exact"]
    assert lab.losses() == calm["losses"]
    assert len({job["agent"] for job in gradient_jobs(lab)}) == agents
    assert all(job["result"]["outcome"]["used_dropout"] for job in gradient_jobs(lab))


def gradient_jobs(lab):
    done = [job for job in lab.jobs() if job["status"] == "completed"]
    return [job for job in done if job["job_type"] == "gradient_computation"]


@pytest.mark.parametrize("agents", [1, 2, 3])
def test_sqlite_gives_the_same_weights(lab, calm, agents):
    run = lab.start(couchdb_url=None, embedded_database="sqlite", tensor_store="auto")
    connection = wait_until(lambda: Connection.read(lab.output))
    lab.add_agents(agents, connection=connection)
    assert run.result(120)["weights_sha256"] == calm["weights_sha256"]


def test_another_seed_gives_other_weights(lab, calm):
    lab.add_agent()
    assert lab.train(seed=1)["weights_sha256"] != calm["weights_sha256"]


def test_a_run_without_agents_waits_and_says_how_to_add_one(lab, calm, caplog):
    caplog.set_level(logging.INFO)
    run = lab.start()
    wait_until(lambda: re.search(r"Add one with: \S*cloud-agents agent", caplog.text))
    assert not lab.losses()
    lab.add_agent()
    assert run.result(120)["weights_sha256"] == calm["weights_sha256"]


def test_agents_of_two_profiles_end_bit_equality_and_say_so(lab, calm):
    def two_threads(recipe, base, device, threads, *rest):
        return Replica.build(recipe, base, device, 2, *rest)

    meddle = lab.until_all_have_worked(2)
    lab.add_agent("one", meddle=meddle)
    lab.add_agent("two", meddle=meddle, build=two_threads)
    summary = lab.train(audit_fraction=1)
    assert not summary["bit_exact"]
    assert "numeric profile" in summary["bit_exact_reason"]
    assert lab.workers() == {"one", "two"}
    assert summary["eval_loss"] == pytest.approx(calm["eval_loss"], rel=1e-4)


def test_the_python_interface_trains_and_shows_the_runs_documents(lab, calm):
    agent = lab.add_agent()
    summary = asyncio.run(Coordinator(lab.settings).coordinate_training({"num_epochs": 2}))
    assert summary["weights_sha256"] == calm["weights_sha256"]
    assert [active.id for active in lab.client.get_active_agents()] == [agent.id]
    assert lab.client.get_latest_model_state().version == summary["steps"]
    updates = [job for job in lab.jobs() if job["job_type"] == "model_update"]
    assert [job["params"]["version"] for job in updates] == list(range(summary["steps"] + 1))
