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
from cloud_agents.transport.chunks import CHUNK_BYTES, Blob
from cloud_agents.transport.objects import Attachments, Folder
from cloud_agents.transport.store_folder import create_store, remove_store
from cloud_agents.transport.stores import reachable_stores
from cloud_agents.transport.tensors import Tensors
from tests.support.lab import PASSWORD

LOGIN = {"pool": "p", "user": "admin", "password": PASSWORD}


@pytest.fixture(params=["mapped", "gateway", "couchdb", "folder", "s3"])
def chunks(request, couchdb_url, tmp_path):
    kind, folder = request.param, tmp_path / "é 1"
    url = request.getfixturevalue("gateway").url if kind == "gateway" else couchdb_url
    place = request.getfixturevalue("bucket") if kind == "s3" else str(folder)
    if kind == "mapped":
        create_store(folder)
    with closing(Pool.open(Connection(url=url, tensors=place, **LOGIN))) as pool:
        yield reachable_stores(pool)[kind]
    remove_store(folder)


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


@pytest.mark.parametrize("way", ["send", "publish"])
def test_weights_and_gradients_come_back_whole_in_a_buffer(tensors, area, way):
    content = values(1_200_000).tobytes()
    blob = Blob(area, "a", len(content), dtype="float32", recurring=True)
    if way == "send":
        (buffer := tensors.reserve(blob)).data[:] = content
        digest = tensors.send(blob, buffer)
        assert (digest is None) == tensors.is_mapped
    else:
        digest = tensors.publish(blob, memoryview(content))
    assert bytes(tensors.fetch(blob, digest).data) == content


@pytest.mark.parametrize("chunks", ["gateway"], indirect=True)
def test_a_gradient_that_is_large_for_the_machine_travels_through_a_file(
    tensors, area, monkeypatch
):
    monkeypatch.setattr("cloud_agents.system.machine.memory", lambda: 10**6)
    content = values(1_200_000).tobytes()
    blob = Blob(area, "a", len(content), dtype="float32", recurring=True)
    (buffer := tensors.reserve(blob)).data[:] = content
    fetched = tensors.fetch(blob, tensors.send(blob, buffer))
    assert [type(each.data.obj) for each in (buffer, fetched)] == [np.memmap] * 2
    assert bytes(fetched.data) == content


@pytest.mark.parametrize("chunks", ["folder"], indirect=True)
def test_an_objects_chunk_is_safetensors_and_nothing_else_is_read(tensors, area, tmp_path):
    manifest, folder = tensors.put(area, "a", values(5)), Folder(tmp_path / "é 1")
    assert (safetensors.numpy.load(folder.get(area, "a-0", 999))["values"] == values(5)).all()
    folder.put(area, "junk-0", b"\x80\x04 a pickle, say")
    with pytest.raises(BadResultError, match="not readable"):
        tensors.get(manifest.replace(name="junk"), np.empty(5, np.float32))


def test_a_manifest_has_the_hash_that_the_protocol_names(tensors, area):
    array = values(600_000)
    raw = array.tobytes()
    digests = blake3(raw[: 2**21]).digest() + blake3(raw[2**21 :]).digest()
    assert tensors.put(area, "a", array).hash == blake3(digests).hexdigest()


def put(chunks, area, name, content):
    chunks.put(Blob(area, name, len(content)), 0, memoryview(content))


def get(chunks, area, name, size):
    chunks.get(Blob(area, name, size), 0, memoryview(into := bytearray(size)))
    return into


def test_every_call_is_safe_to_make_again(chunks, area):
    for _ in range(2):
        put(chunks, area, "a", b"content")
        chunks.create_area(area)
    assert get(chunks, area, "a", 7) == b"content"
    assert chunks.areas(area[:-1]) == [area]


def test_a_chunk_that_is_larger_than_expected_is_refused(chunks, area):
    put(chunks, area, "a", bytes(10_000))
    with pytest.raises(BadResultError, match=r"larger than|wrong shape"):
        get(chunks, area, "a", 1000)


def test_a_blob_that_lacks_a_chunk_is_not_handed_out(tensors, chunks, area):
    blob = Blob(area, "a", CHUNK_BYTES + 1, recurring=True)
    chunks.put(blob, 1, memoryview(b"1"))
    with pytest.raises(MissingError):
        tensors.fetch(blob, "0" * 64)


def test_a_dropped_area_is_gone_and_takes_no_more(chunks, area):
    put(chunks, area, "a", b"1")
    chunks.drop_area(area)
    with pytest.raises(MissingError):
        get(chunks, area, "a", 1)
    with pytest.raises(MissingError):
        put(chunks, area, "b", b"2")
    assert chunks.areas(area) == []


def test_what_does_not_match_its_manifest_is_refused(tensors, area):
    manifest = tensors.put(area, "a", values(9))
    tensors.put(area, "other", -values(9))
    tensors.put(area, "short", values(8))
    for name, fault in {"other": "hash", "short": "shape"}.items():
        with pytest.raises(BadResultError, match=fault):
            tensors.get(manifest.replace(name=name), np.empty(9, np.float32))
    with pytest.raises(BadResultError, match="hash"):
        tensors.fetch(Blob(area, "other", 36, dtype="float32"), manifest.hash)


def test_a_broken_transfer_goes_on_from_its_chunk(tensors, chunks, area, monkeypatch):
    array, asked, get = values(CHUNK_BYTES), Counter(), chunks.get
    manifest = tensors.put(area, "a", array)

    def break_once(blob, index, into):
        asked[index] += 1
        if (index, asked[index]) == (2, 1):
            raise UnavailableError("the link broke")
        get(blob, index, into)

    monkeypatch.setattr(chunks, "get", break_once)
    tensors.get(manifest, into := np.empty_like(array))
    assert (into == array).all()
    assert asked == {0: 1, 1: 1, 2: 2, 3: 1}


@pytest.mark.parametrize("chunks", ["couchdb"], indirect=True)
def test_couchdb_keeps_no_process_for_a_finished_upload(couchdb_url, area):
    def processes():
        return pool.documents.server.json("GET", "_node", "_local", "_system")["process_count"]

    with closing(Pool.open(Connection(url=couchdb_url, **LOGIN))) as pool:
        attachments, before = Attachments(pool.documents), processes()
        for index in range(200):
            attachments.put(area, f"chunk-{index}", b"\r\n--content--\r\n")
        assert processes() < before + 100
        assert attachments.get(area, "chunk-0", 99) == b"\r\n--content--\r\n"
