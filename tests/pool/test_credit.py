"""The pool remembers what each machine has done."""

import json
import re
from pathlib import Path

import pytest

from cloud_agents.errors import ForbiddenError
from cloud_agents.launch.housekeeping import Housekeeper
from cloud_agents.pool.pool import Pool
from tests.support.samples import pretrained

pytestmark = pytest.mark.two_jobs


@pytest.fixture
def credit(lab, command):
    return lambda: json.loads(command("status", "--json", *lab.command_line()).out)["credit"]


def test_credit_adds_up_over_runs_and_outlasts_their_databases(
    lab, invite, command, credit, monkeypatch
):
    together = lab.until_all_have_worked(2, "gradient_computation")
    _, bob = (lab.add_agent(connection=invite(name), meddle=together) for name in ("ann", "bob"))
    first = lab.train()
    parts = credit()
    assert sum(each["tokens"] for each in parts.values()) == first["tokens"]
    report = (lab.output / "report.html").read_text()
    for name, each in parts.items():
        assert each["hours"] > 0 and f'>{name}<td data-of="tokens">{each["tokens"]:,}<' in report

    bob.leave()
    lab.train(max_steps=1, output_dir="second")
    second = lab.train(max_steps=2, output_dir="second")
    for database in lab.pool.documents.databases(f"{lab.pool.name}-"):
        lab.pool.documents.drop_database(database)
    monkeypatch.setattr("cloud_agents.launch.housekeeping.STALE_SECONDS", -1)
    Housekeeper(lab.pool).clean_up()
    totals = {name: (each["tokens"], each["runs"]) for name, each in credit().items()}
    assert totals == {
        "ann": (parts["ann"]["tokens"] + second["tokens"], 2),
        "bob": (parts["bob"]["tokens"], 1),
    }
    assert re.search(
        rf"bob +{totals['bob'][0]:,} +0\.00 +1", command("status", *lab.command_line()).out
    )


def test_an_agent_cannot_give_itself_credit(lab, invite, credit):
    lab.add_agent(connection=(token := invite("ann")))
    lab.train(max_steps=1)
    before, agent = credit(), Pool.open(token)
    record = agent.documents.last(agent.name, "record-")
    record["credit"]["ann"]["tokens"] = 10**9
    with pytest.raises(ForbiddenError):
        agent.documents.put(agent.name, record)
    del record["_rev"]
    agent.documents.put(agent.name, record | {"_id": f"{token.user}.record"})
    assert credit() == before


def test_dpos_references_do_not_count_its_tokens_twice(lab, credit, base_model):
    pairs = ({"prompt": f"{n}?", "chosen": str(n), "rejected": "no"} for n in range(24))
    Path("pairs.jsonl").write_text("".join(json.dumps(pair) + "\n" for pair in pairs))
    lab.add_agent()
    summary = lab.train(**pretrained(base_model, objective="dpo", data="pairs.jsonl", max_steps=2))
    assert [each["tokens"] for each in credit().values()] == [summary["tokens"]]
