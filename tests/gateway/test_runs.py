"""Runs whose pool has the gateway as its one address."""

from contextlib import closing
from urllib.parse import urlsplit

import httpx
import psutil
import pytest

from cloud_agents.errors import JobFailedError
from cloud_agents.pool.connection import Connection
from tests.support.gateway import Gateway
from tests.support.lab import wait_until

pytestmark = pytest.mark.two_jobs


def test_a_local_and_an_invited_agent_share_each_step_of_an_embedded_run(lab, calm, command):
    others = set(psutil.Process().children(recursive=True))
    run = lab.start(couchdb_url=None, tensor_store="auto")
    own = wait_until(lambda: Connection.read(lab.output))
    invited = command("invite", "ann", f"output_dir={lab.output}")
    token = Connection.from_token(invited.out)
    assert (token.url, "--tensor-store" in invited.err) == (own.url, False)
    assert "Fauxton" in httpx.get(f"{own.url}/_utils/", trust_env=False).text
    ours = set(psutil.Process().children(recursive=True)) - others
    (couchdb,) = [process for process in ours if process.name() == "beam.smp"]
    (behind,) = [each.laddr for each in couchdb.net_connections() if each.status == "LISTEN"]
    assert (behind.ip, behind.port == urlsplit(own.url).port) == ("127.0.0.1", False)

    together, hashed = lab.until_all_have_worked(2, "gradient_computation"), set()

    def note(job, compute):
        if (result := together(job, compute)).gradient:
            hashed.add((job.agent.split(".")[1], bool(result.gradient.hash)))
        return result

    lab.add_agent("local", connection=own, meddle=note)
    lab.add_agent("joined", connection=token, meddle=note)
    assert run.result(120)["weights_sha256"] == calm["weights_sha256"]
    assert hashed == {("local", False), ("joined", True)}


def test_an_agent_that_goes_around_the_gateway_stays_out_and_names_it(
    lab, gateway, invite, calm, caplog
):
    around = invite("ann")
    lab.add_agent("around", connection=around)
    run = lab.start(couchdb_url=gateway.url, tensor_store="auto")
    wait_until(lambda: "stays out of this run" in caplog.text)
    assert f"Use the address {gateway.url}" in caplog.text
    lab.add_agent("through", connection=around.model_copy(update={"url": gateway.url}))
    assert run.result(120)["weights_sha256"] == calm["weights_sha256"]
    assert lab.workers() == {"through"}


def test_a_full_store_stops_the_run_with_its_cause_and_loses_nothing(
    lab, couchdb_url, gateway, invite, calm, tmp_path
):
    token = invite("ann")
    lab.settings["tensor_store"] = "auto"
    with closing(Gateway(couchdb_url, tmp_path, "--login-gb", 0.001)) as small:
        agent = lab.add_agent(connection=token.model_copy(update={"url": small.url}))
        with pytest.raises(JobFailedError, match=r"may hold 0\.001 GB in the tensor store"):
            lab.train(couchdb_url=small.url)
        agent.leave()
    assert (lab.output / "checkpoints").exists()
    lab.add_agent(connection=token.model_copy(update={"url": gateway.url}))
    assert lab.train(couchdb_url=gateway.url)["weights_sha256"] == calm["weights_sha256"]
