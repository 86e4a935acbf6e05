"""However a pool was started, its gateway lets nobody in, and says why."""

import secrets
import socket
from base64 import b64encode
from contextlib import closing
from http.client import HTTPConnection
from urllib.parse import unquote, urlsplit

import httpx
import pytest

from cloud_agents.launch.servers import free_port
from cloud_agents.pool import accounts
from cloud_agents.pool.pool import Pool
from cloud_agents.transport.store_folder import tiers_of
from tests.support.gateway import Gateway
from tests.support.lab import PASSWORD, wait_until
from tests.support.pools import LIFETIMES, started_pool

SIZES = {"size": 4, "chunk_bytes": 2**21}
QUERY = "size=4&chunk_bytes=2097152"
NOT_PASSED_ON = 403, "the pool does not pass this request on"


def client(url, login=None):
    def with_shape(request):
        if request.url.path.count("/") == 4 and not request.url.query:
            request.url = request.url.copy_merge_params(SIZES)
        request.headers.setdefault("Content-Type", "application/octet-stream")

    hooks = {"request": [with_shape]}
    return httpx.Client(base_url=url, auth=login, event_hooks=hooks, trust_env=False, verify=False)


def as_written(url, method, path, headers=None):
    """The status of a request whose path no library has tidied."""
    headers = {"Content-Type": "application/octet-stream"} | (headers or {})
    with closing(HTTPConnection(urlsplit(url).netloc)) as connection:
        connection.request(method, path, b"data" if method == "PUT" else None, headers)
        return connection.getresponse().status


def refusal(reply):
    return reply.status_code, reply.json()["reason"]


@pytest.fixture(scope="module", params=LIFETIMES)
def gateway(request, couchdb_build, tmp_path_factory):
    with started_pool(request.param, tmp_path_factory.mktemp(request.param)) as started:
        yield started


@pytest.fixture
def pool(gateway):
    """A pool of its own on that server, so that each test has new logins."""
    name = f"pool_{secrets.token_hex(4)}"
    with closing(Pool.open(gateway.admin.model_copy(update={"pool": name}))) as pool:
        pool.documents.create_database(name, "pool")
        yield pool


@pytest.fixture
def admin(gateway):
    with client(gateway.tls_url, ("admin", gateway.admin.password)) as admin:
        yield admin


@pytest.fixture
def area(pool, admin):
    """It holds the chunk of some weights."""
    admin.put(path := f"/_chunks/{pool.name}-area").raise_for_status()
    admin.put(f"{path}/weights/0", content=b"good").raise_for_status()
    yield path
    assert admin.get(f"{path}/weights/0").content == b"good"
    admin.delete(path)


@pytest.fixture
def ann(gateway, pool):
    """An agent's client, which holds a session's cookie."""
    token = accounts.invite(pool, "ann")
    with client(gateway.tls_url) as ann:
        ann.post("_session", json={"name": token.user, "password": token.password})
        ann.own, ann.cookie = f"{token.user}.chunk", f"AuthSession={ann.cookies['AuthSession']}"
        yield ann


def test_without_a_login_tls_gives_nothing_and_loopback_only_fauxtons_files(gateway, pool):
    with client(gateway.tls_url) as far, client(gateway.url) as near:
        for path in ("/", "/_utils/", "/_session", "/_chunks"):
            assert (far.get(path).status_code, near.get(path).status_code) == (401, 200), path
        for path in ("/_all_dbs", "/_pool", f"/{pool.name}"):
            assert (far.get(path).status_code, near.get(path).status_code) == (401, 401), path
        assert far.post("/_session", json={"name": "admin", "password": "no"}).status_code == 401
        assert far.post("/_session", json={"name": "a" * 5000}).status_code == 401


def test_an_agent_gets_only_the_requests_on_its_list(ann, pool):
    login = ann.own.partition(".")[0]
    assert ann.get(f"/{pool.name}/_all_docs").status_code == 200
    for method, path in [
        ("GET", "/_pool"),
        ("GET", f"/_users/org.couchdb.user:{login}"),
        ("POST", f"/{pool.name}/_find"),
        ("POST", f"/{pool.name}/_changes?filter=_view"),
        ("PUT", f"/{pool.name}/_local/mine"),
        ("PUT", f"/{pool.name}/%5Flocal%2Fmine"),
        ("PUT", f"/{pool.name}/{login}.a?new_edits=false"),
        ("PUT", f"/{pool.name}/{login}.a/attachment"),
        ("GET", f"/{pool.name}/_design/agents/_view/by_name"),
    ]:
        assert refusal(ann.request(method, path, json={})) == NOT_PASSED_ON, path
    other_type = {"Content-Type": "multipart/related"}
    assert (
        refusal(ann.put(f"/{pool.name}/{login}.a", content=b"a", headers=other_type))
        == NOT_PASSED_ON
    )


def test_an_agent_reads_the_weights_and_writes_its_own_chunks_once(ann, area):
    assert ann.get(f"{area}/weights/0").content == b"good"
    for content in (b"mine", b"next"):
        assert ann.put(f"{area}/{ann.own}/0", content=content).status_code == 200
    assert ann.get(f"{area}/{ann.own}/0").content == b"mine"


def test_an_outsider_gets_only_up_even_right_after_the_admin(gateway, admin, area, pool):
    admin.post("_session", json={"name": "admin", "password": gateway.admin.password})
    assert admin.get(f"{pool.name}/_all_docs").is_success
    posing = {"X-Auth-CouchDB-UserName": "admin", "X-Auth-CouchDB-Roles": "_admin"}
    for login in (None, ("admin", "a guess")):
        with client(gateway.url, login) as outsider:
            for method in ("GET", "PUT"):
                reply = outsider.request(method, f"{area}/weights/0", headers=posing)
                assert refusal(reply) == (401, "this needs a login of the pool")
            for path in (f"{pool.name}/_all_docs", "_all_dbs", "_chunks/_areas"):
                assert outsider.get(path, headers=posing).status_code == 401
    with client(gateway.url) as outsider:
        assert outsider.get("_up").json()["status"] == "ok"


def test_an_agent_of_another_pool_gets_no_chunk(gateway, area, pool):
    with closing(Pool.open(gateway.admin)) as another:
        other = accounts.invite(another, "bob")
    with client(gateway.url, (other.user, other.password)) as agent:
        status, reason = refusal(agent.get(f"{area}/weights/0"))
        assert (status, f"no agent of the pool {pool.name}" in reason) == (403, True)
        assert agent.put(f"{area}/{other.user}.a/0", content=b"mine").status_code == 403


def test_a_revoked_login_is_out_at_once(ann, area, pool):
    assert ann.get(f"{area}/weights/0").is_success
    accounts.revoke(pool, "ann")
    assert ann.get(f"{area}/weights/0").status_code == 401


def test_only_the_admin_publishes_weights_and_makes_or_drops_areas(ann, area):
    login = ann.own.partition(".")[0]
    for name in ("version-000000002", "weights", f"{login}a.chunk", login):
        status, reason = refusal(ann.put(f"{area}/{name}/0", content=b"evil"))
        assert (status, "begins with its login" in reason) == (403, True)
    for reply in (ann.delete(area), ann.put(f"{area}2"), ann.get("_chunks/_areas")):
        assert refusal(reply) == NOT_PASSED_ON


@pytest.mark.parametrize(
    "path", ["/_replicate", "//_replicate/", "/%5Freplicate", "/%255freplicate", "/./_replicate?a"]
)
def test_replication_is_blocked_however_it_is_spelled(gateway, ann, path):
    assert as_written(gateway.url, "POST", path, {"Cookie": ann.cookie}) == 403
    login = b64encode(f"admin:{gateway.admin.password}".encode()).decode()
    assert as_written(gateway.url, "POST", path, {"Authorization": f"Basic {login}"}) == 403


def test_no_text_of_a_request_leads_to_another_file(gateway, ann, area):
    before = {path for tier in tiers_of(gateway.folder) for path in tier.rglob("*")}
    ends = ["../../x/0", "%2e%2e/0", f"{ann.own}%2F..%2F..%2Fx/0", f"{ann.own}%00/0", ".mapped/0"]
    ends += [f"{ann.own}%5C..%5Cx/0", f"{ann.own}/-1", f"{ann.own}/1", f"{ann.own}%0A/0"]
    for path in [*(f"{area}/{end}" for end in ends), "/_chunks/../x/0", "/db/../_replicate"]:
        for method in ("GET", "PUT"):
            status = as_written(gateway.url, method, f"{path}?{QUERY}", {"Cookie": ann.cookie})
            # A path that fits no rule gets no further than the list of requests.
            is_judged_by_its_text = ".." in unquote(path) or path.endswith("/1")
            assert status == (400 if is_judged_by_its_text else 403), (method, path)
    assert {path for tier in tiers_of(gateway.folder) for path in tier.rglob("*")} == before


def test_an_oversized_chunk_is_refused(ann, area):
    path = f"{area}/{ann.own}/0"
    assert refusal(ann.put(path, content=b"large")) == (
        413,
        "this chunk has 4 bytes, and Content-Length must say so",
    )
    assert ann.put(path, content=iter([b"no", b" length"])).status_code == 400
    huge = {"size": 2**22, "chunk_bytes": 2**22}
    assert "chunk_bytes must be" in refusal(ann.put(path, params=huge, content=b"1"))[1]
    assert ann.get(path).status_code == 404


def test_half_a_chunk_does_not_count_and_can_be_sent_again(gateway, ann, area):
    path, address = f"{area}/{ann.own}/0", urlsplit(gateway.url)
    head = f"PUT {path}?{QUERY} HTTP/1.1\r\nHost: a\r\nCookie: {ann.cookie}\r\n"
    head += "Content-Type: application/octet-stream\r\nContent-Length: 4"
    with socket.create_connection((address.hostname, address.port)) as link:
        link.sendall(f"{head}\r\n\r\nha".encode())
        wait_until(lambda: "has no chunk 0" in ann.get(path).text)
    assert ann.get(path).status_code == 404
    assert ann.put(path, content=b"full").is_success
    assert ann.get(path).content == b"full"


def test_a_logins_bytes_are_capped_and_a_full_store_says_so(couchdb_url, lab, invite, tmp_path):
    token, area = invite("ann"), f"/_chunks/{lab.pool.name}-area"

    def begin(sender, name, size):
        sizes = {"size": size, "chunk_bytes": 2**16}
        return sender.put(f"{area}/{token.user}.{name}/0", params=sizes, content=bytes(2**16))

    with (
        closing(Gateway(couchdb_url, tmp_path, "--login-gb", 0.001)) as gateway,
        client(gateway.url, ("admin", PASSWORD)) as admin,
        client(gateway.url, (token.user, token.password)) as agent,
    ):
        admin.put(area)
        assert begin(agent, "a", 600_000).is_success
        status, reason = refusal(begin(agent, "b", 600_000))
        assert (status, "may hold 0.001 GB" in reason) == (507, True)
        status, reason = refusal(begin(admin, "c", 10**15 - 1))
        assert (status, "cannot keep tensors in" in reason) == (507, True)
        admin.delete(area)
        admin.put(area)
        assert begin(agent, "b", 600_000).is_success


def test_without_couchdb_nobody_is_let_in_and_the_answer_is_an_outage(tmp_path, command):
    nowhere = f"http://127.0.0.1:{free_port()}"
    with closing(Gateway(nowhere, tmp_path)) as gateway, client(gateway.url) as anyone:
        for path in ("_up", "_chunks/area/weights/0"):
            status, reason = refusal(anyone.get(path, auth=("ann", "any")))
            assert (status, "cannot reach CouchDB" in reason) == (503, True)
        second = command("gateway", "--couchdb", nowhere, "--folder", gateway.folder)
        assert (second.status, "another gateway is using" in second.err) == (2, True)
        assert f"is at {gateway.url}" in (tmp_path / "gateway.log").read_text()
        assert "is at" not in second.err
