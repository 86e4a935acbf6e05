"""What CouchDB itself lets an agent's login do."""

import re
from contextlib import closing

import httpx
import pytest

from cloud_agents.errors import LoginError, UnavailableError
from cloud_agents.jobs import Job
from cloud_agents.pool.connection import Connection
from cloud_agents.pool.http import Server
from cloud_agents.pool.pool import Pool
from cloud_agents.transport.objects import Attachments
from tests.support.lab import PASSWORD, wait_until

pytestmark = pytest.mark.two_jobs

REFUSED = (401, 403)


def client_of(connection):
    login = connection.user and (connection.user, connection.password)
    return httpx.Client(base_url=connection.url, auth=login, trust_env=False)


def assert_closed(client, databases):
    assert len(databases) >= 3
    for database in [*databases, "_users"]:
        for path in ("_all_docs", "_changes", "leader"):
            assert client.get(f"{database}/{path}").status_code in REFUSED, (database, path)
        assert client.put(f"{database}/new", json={}).status_code in REFUSED
    assert client.get("_all_dbs").status_code in REFUSED


def test_every_forbidden_write_is_refused(lab, invite):
    # The names are chosen so that one login is the start of the other.
    ann, anna = invite("ann"), invite("anna")
    other = (annas := lab.add_agent(connection=anna)).id
    lab.train(max_steps=1)
    annas.leave()
    pool, jobs, me = lab.pool.name, lab.client.database, f"{ann.user}.agent.1"
    (area,) = [name for name in lab.pool.documents.databases(pool) if "-tensors-" in name]
    done = next(job for job in lab.jobs() if job["job_type"] == "evaluation")
    fresh = Job.model_validate(done).replace(rev=None, status="pending", agent=None, result=None)
    lab.client.create_job(
        fresh.replace(id="open", offered_to=None),
        fresh.replace(id="mine", offered_to=me),
        fresh.replace(id="theirs", offered_to=other),
        fresh.replace(id="running", offered_to=None, status="running", agent=other),
        fresh.replace(id="cancelled", offered_to=me, status="cancelled"),
    )
    Attachments(lab.pool.documents).put(area, f"{other}.chunk", b"theirs")

    def stored(database, id, **changes):
        return database, lab.pool.documents.get(database, id) | changes

    claim, finish = {"status": "running", "agent": me}, {"status": "completed", "agent": me}
    params = done["params"] | {"seed": 5}
    attachment = {"_attachments": {"a": {"data": "AAAA"}}}
    rules = {"validate_doc_update": "function () {}"}
    forbidden = {
        "change the leader": stored(pool, "leader", term=9),
        "write another's heartbeat": stored(pool, other, state="left"),
        "make another's heartbeat": (pool, {"_id": f"{anna.user}.new"}),
        "swell its heartbeat": (pool, {"_id": me, "name": "x" * 70_000}),
        "attach to its heartbeat": (pool, {"_id": me, **attachment}),
        "change the run": stored(jobs, "run", layout={}, **claim),
        "offer a base model": (jobs, {"_id": "base", "files": {}}),
        "make a job": (jobs, fresh.replace(id=f"{me}.job", **claim).as_json()),
        "change a model version": stored(jobs, "version-000000001", params=params, agent=me),
        "change params in a claim": stored(jobs, "mine", params=params, **claim),
        "change params in a result": stored(jobs, "mine", params=params, **finish),
        "attach to a job": stored(jobs, "mine", **claim, **attachment),
        "delete a job": stored(jobs, "mine", _deleted=True, **claim),
        "claim in another's name": stored(jobs, "open", status="running", agent=other),
        "finish what it has not claimed": stored(jobs, "open", **finish),
        "claim another's offer": stored(jobs, "theirs", **claim),
        "finish another's offer": stored(jobs, "theirs", **finish),
        "finish another's job": stored(jobs, "running", **finish),
        "change another's result": stored(jobs, done["_id"], result={}, agent=me),
        "revive a cancelled job": stored(jobs, "cancelled", **claim),
        "write over the weights": stored(area, "version-000000001-0", **attachment),
        "forge the next weights": (area, {"_id": "version-000000002-0", **attachment}),
        "delete another's chunk": stored(area, f"{other}.chunk", _deleted=True),
        **{
            f"loosen the rules of {db}": stored(db, "_design/rules", **rules)
            for db in (pool, jobs, area)
        },
    }
    with client_of(ann) as client:
        for what, (database, document) in forbidden.items():
            assert client.post(database, json=document).status_code in REFUSED, what
            # Replication's way of writing skips the revision check, but not the validator.
            forced = {"docs": [document | {"_rev": "99-abc"}], "new_edits": False}
            reply = client.post(f"{database}/_bulk_docs", json=forced)
            assert re.search('"error":"(forbidden|unauthorized|missing_stub)"', reply.text), what
        for database in (pool, jobs, area):
            assert client.put(f"{database}/_security", json={}).is_error
            assert client.get(f"{database}/_security").json()["members"]["roles"]
            assert client.delete(database).status_code in REFUSED
        assert client.put("a_database_of_its_own").status_code in REFUSED
        user = client.get(f"_users/org.couchdb.user:{ann.user}").json()
        assert client.post("_users", json=user | {"roles": ["boss"]}).status_code in REFUSED

        # The same client may do what an agent must.
        for database, document in [(pool, {"_id": me}), stored(jobs, "open", **claim)]:
            assert client.post(database, json=document).status_code == 201
        assert client.post(jobs, json=stored(jobs, "open", **finish)[1]).status_code == 201
        first = client.put(f"{area}/{me}.chunk/chunk", content=b"1").json()
        again = client.put(f"{area}/{me}.chunk/chunk?rev={first['rev']}", content=b"2")
        assert again.status_code in REFUSED


def test_anonymous_callers_and_agents_of_another_pool_read_nothing(lab, invite):
    lab.add_agent(connection=invite("ann"))
    lab.train(max_steps=1)
    databases = lab.pool.documents.databases(lab.pool.name)
    elsewhere = invite("ann", f"couchdb_database={lab.pool.name}_2")
    for connection in (elsewhere, Connection(url=elsewhere.url, pool="none")):
        with client_of(connection) as client:
            assert_closed(client, databases)


def test_a_private_pool_is_closed_until_an_invitation_gives_it_its_rules(lab, calm, command):
    run = lab.start(couchdb_url=None, tensor_store="couchdb")
    admin = wait_until(lambda: Connection.read(lab.output))
    with closing(Pool.open(admin)) as pool:
        wait_until(lambda: len(pool.documents.databases(pool.name)) == 3)
        wait_until(lambda: pool.documents.databases("_users"))
        with client_of(Connection(url=admin.url, pool="none")) as anonymous:
            assert_closed(anonymous, pool.documents.databases(pool.name))
        token = command("invite", "ann", f"output_dir={lab.output}")
        for database in pool.documents.databases(pool.name):
            assert pool.documents.get(database, "_design/rules")
    lab.add_agent(connection=Connection.from_token(token.out))
    assert run.result(120)["weights_sha256"] == calm["weights_sha256"]
    assert command("revoke", "ann", f"output_dir={lab.output}").status == 0
    ended = command("doctor", "--only", "link", f"output_dir={lab.output}")
    assert (ended.status, "between runs" in ended.out) == (0, True)


def test_an_invitation_outlasts_lost_races_to_create_its_databases(lab, invite, monkeypatch):
    send, lost = Server.json, []

    def lose_once(server, method, *path, **options):
        if (method, len(path)) == ("PUT", 1) and path[0] not in lost:
            lost.append(path[0])
            raise UnavailableError("answered 500: conflict")
        return send(server, method, *path, **options)

    monkeypatch.setattr(Server, "json", lose_once)
    with client_of(invite("ann")) as ann:
        assert ann.get(lab.pool.name).status_code == 200
    assert lost == ["_users", lab.pool.name]


def test_a_revoked_agent_is_out_at_once_and_the_run_goes_on(lab, calm, invite, command):
    holding = []

    def hold_until_revoked(job, compute):
        if job.params.version == 2:
            holding.append(job)
            wait_until(lambda: holding[1:])
        return compute()

    revoked = lab.add_agent("revoked", connection=invite("ann"), meddle=hold_until_revoked)
    run = lab.start(lease_seconds=600)
    wait_until(lambda: holding)
    assert command("revoke", "ann", *lab.command_line()).status == 0
    wait_until(lambda: lab.client.get_job(holding[0].id).status == "cancelled")
    holding.append("go on")
    assert isinstance(wait_until(lambda: revoked.halt.reason), LoginError)
    lab.add_agent(connection=invite("bob"))
    assert run.result(120)["weights_sha256"] == calm["weights_sha256"]


def test_no_secret_reaches_a_document_a_file_or_a_message(lab, invite, caplog):
    caplog.set_level("DEBUG")
    ann = invite("ann")
    lab.add_agent(connection=ann)
    lab.train(max_steps=1)
    texts = [caplog.text.encode(), repr(ann).encode()]
    texts += [path.read_bytes() for path in lab.output.rglob("*") if path.is_file()]
    with client_of(lab.connection) as admin:
        for database in [*lab.pool.documents.databases(lab.pool.name), "_users"]:
            texts.append(admin.get(f"{database}/_all_docs?include_docs=true").content)
    assert any(ann.user.encode() in text for text in texts)
    for secret in (PASSWORD, ann.password, ann.token()):
        assert not any(secret.encode() in text for text in texts)


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        (["invite", "a.b"], "cannot be an invitation's name"),
        (["invite", "ann"], "invited already"),
        (["revoke", "bob"], "These are: ann."),
        (["invite", "bob", "--ca-file", "nothing.pem"], "no PEM certificate"),
        (["invite", "bob", "--to", "run.yaml"], "holds something else"),
        (["invite", "bob", "--to", "no/such/folder"], "cannot write"),
        (["agent", "--join", "ca1.cut-short"], "not whole"),
        (["agent", "--join", "ca3.from-the-future"], "format 3: upgrade"),
    ],
)
def test_a_wrong_invitation_is_explained(lab, invite, command, arguments, named):
    invite("ann")
    ended = command(*arguments, *lab.command_line())
    assert (ended.status, ended.out) == (2, "")
    assert named in ended.err
