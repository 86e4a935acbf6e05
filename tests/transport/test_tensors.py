"""The contract of the tensor seam, on every back end."""

import secrets
from collections import Counter
from contextlib import closing

import numpy as np
import pytest
import safetensors.numpy
from blake3 import blake3

from cloud_agents.errors import BadResultError, MissingError, UnavailableError
from cloud_agents.pool.connection import Connection
from cloud_agents.pool.pool import Pool
from cloud_agents.pool.retry import RetryPolicy
from cloud_agents.transport.tensors import CHUNK_BYTES, Tensors
from tests.support.lab import PASSWORD


@pytest.fixture(params=["couchdb", "folder", "s3"])
def chunks(request, couchdb_url, tmp_path):
    place = str(tmp_path / "é 1") if request.param == "folder" else None
    if request.param == "s3":
        place = request.getfixturevalue("bucket")
    login = {"user": "admin", "password": PASSWORD}
    with closing(Pool.open(Connection(url=couchdb_url, pool="p", tensors=place, **login))) as pool:
        yield pool.chunks(request.param)


@pytest.fixture
def area(chunks):
    chunks.create_area(name := f"area-{secrets.token_hex(4)}")
    yield name
    chunks.drop_area(name)


@pytest.fixture
def tensors(chunks):
    return Tensors(chunks, RetryPolicy(seconds=30))


def values(length):
    return np.random.RandomState(0).standard_normal(length).astype(np.float32)


# The last is larger than the 8 MB that a CouchDB document may have.
@pytest.mark.parametrize("length", [0, 1, CHUNK_BYTES // 4, 2_500_001])
def test_an_array_comes_back_bit_for_bit(tensors, area, length):
    into = np.empty(length, np.float32)
    tensors.get(tensors.put(area, "a", values(length)), into)
    assert into.tobytes() == values(length).tobytes()


def test_a_chunk_is_safetensors(tensors, chunks, area):
    tensors.put(area, "a", values(5))
    assert (safetensors.numpy.load(chunks.get(area, "a-0", 999))["values"] == values(5)).all()


def test_a_manifest_has_the_hash_that_the_protocol_names(tensors, area):
    array = values(600_000)
    raw = array.tobytes()
    digests = blake3(raw[: 2**21]).digest() + blake3(raw[2**21 :]).digest()
    assert tensors.put(area, "a", array).hash == blake3(digests).hexdigest()


def test_every_call_is_safe_to_make_again(chunks, area):
    for _ in range(2):
        chunks.put(area, "a", b"content")
        chunks.create_area(area)
    assert chunks.get(area, "a", 7) == b"content"
    assert chunks.areas(area[:-1]) == [area]


def test_a_chunk_above_its_limit_is_refused(chunks, area):
    chunks.put(area, "a", bytes(1001))
    with pytest.raises(BadResultError, match="larger than 1000"):
        chunks.get(area, "a", 1000)


def test_a_dropped_area_is_gone_and_takes_no_more(chunks, area):
    chunks.put(area, "a", b"1")
    chunks.drop_area(area)
    with pytest.raises(MissingError):
        chunks.get(area, "a", 9)
    with pytest.raises(MissingError):
        chunks.put(area, "b", b"2")
    assert chunks.areas(area) == []


def test_what_does_not_match_its_manifest_is_refused(tensors, chunks, area):
    manifest = tensors.put(area, "a", values(9))
    tensors.put(area, "other", -values(9))
    tensors.put(area, "short", values(8))
    chunks.put(area, "junk-0", b"\x80\x04 a pickle, say")
    for name, fault in {"other": "hash", "short": "shape", "junk": "not readable"}.items():
        with pytest.raises(BadResultError, match=fault):
            tensors.get(manifest.but(name=name), np.empty(9, np.float32))


def test_a_broken_transfer_goes_on_from_its_chunk(tensors, chunks, area, monkeypatch):
    array, asked, get = values(CHUNK_BYTES), Counter(), chunks.get
    manifest = tensors.put(area, "a", array)

    def break_once(area, name, limit):
        asked[name] += 1
        if (name, asked[name]) == ("a-2", 1):
            raise UnavailableError("the link broke")
        return get(area, name, limit)

    monkeypatch.setattr(chunks, "get", break_once)
    tensors.get(manifest, into := np.empty_like(array))
    assert (into == array).all()
    assert asked == {"a-0": 1, "a-1": 1, "a-2": 2, "a-3": 1}


@pytest.mark.parametrize("chunks", ["couchdb"], indirect=True)
def test_couchdb_keeps_no_process_for_a_finished_upload(chunks, area):
    def processes():
        return chunks._documents.server.json("GET", "_node", "_local", "_system")["process_count"]

    before = processes()
    for index in range(200):
        chunks.put(area, f"chunk-{index}", b"\r\n--content--\r\n")
    assert processes() < before + 100
    assert chunks.get(area, "chunk-0", 99) == b"\r\n--content--\r\n"
