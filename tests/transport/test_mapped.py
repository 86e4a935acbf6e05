"""The rules of the mapped store's buffers, and of its folder."""

import errno
import os
import shutil
import subprocess
import sys

import psutil
import pytest

from cloud_agents.errors import ConfigError, DiskError, MissingError, UnavailableError
from cloud_agents.transport.buffers import try_lock
from cloud_agents.transport.chunks import Blob
from cloud_agents.transport.mapped import MappedStore
from cloud_agents.transport.store_folder import BUFFERS, create_store, remove_store, tiers_of

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="it has no buffers in memory")

SIZE = 100_000
# It stands still with a buffer in its hands, and writes in it when it is told to.
FROZEN_WRITER = f"""
import sys
from pathlib import Path
from cloud_agents.transport.chunks import Blob
from cloud_agents.transport.mapped import MappedStore
mapping = MappedStore(Path(sys.argv[1])).map_new(Blob("old", "late", {SIZE}, recurring=True))
print("frozen", flush=True)
input()
mapping.data[:] = b"x" * {SIZE}
"""


@pytest.fixture
def memory(tmp_path):
    (path := tmp_path / "memory").mkdir()
    return path


@pytest.fixture
def folder(tmp_path, memory):
    create_store(folder := tmp_path / "store", memory)
    for area in ("old", "new"):
        MappedStore(folder).create_area(area)
    return folder


def blob(area, name):
    return Blob(area, name, SIZE, recurring=True)


def write(store, area, name, byte):
    mapping = store.map_new(blob(area, name))
    mapping.data[:] = byte * SIZE
    store.publish(mapping)
    mapping.release()


def buffers(folder):
    return list((tiers_of(folder)[0] / BUFFERS).iterdir())


def test_a_buffer_is_used_again_only_once_its_area_is_dropped(folder):
    store = MappedStore(folder)
    write(store, "old", "a", b"a")
    write(store, "new", "b", b"b")
    assert bytes(store.map(blob("old", "a")).data) == b"a" * SIZE
    store.drop_area("old")
    write(store, "new", "c", b"c")
    assert len(buffers(folder)) == 2
    assert bytes(store.map(blob("new", "b")).data) == b"b" * SIZE


def test_a_writers_open_files_do_not_grow_with_its_blobs(folder):
    store, before = MappedStore(folder), psutil.Process().num_fds()
    for number in range(300):
        write(store, "new", str(number), b"a")
    assert psutil.Process().num_fds() - before < 100
    assert bytes(store.map(blob("new", "299")).data) == b"a" * SIZE


def test_a_reader_learns_that_its_version_was_replaced_while_it_read(folder):
    store = MappedStore(folder)
    write(store, "old", "version", b"1")
    reading = MappedStore(folder).map(blob("old", "version"))
    reading.confirm()
    store.drop_area("old")
    write(store, "new", "version", b"2")
    assert bytes(reading.data[:1]) == b"2"
    with pytest.raises(MissingError, match="dropped version"):
        reading.confirm()


def test_a_frozen_writer_keeps_its_buffer_and_a_dead_one_gives_it_up(folder):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", FROZEN_WRITER, folder], **pipes) as frozen:
        assert frozen.stdout.readline() == b"frozen\n"
        store = MappedStore(folder)
        store.drop_area("old")
        write(store, "new", "a", b"a")
        frozen.communicate(b"wake\n")
    assert (frozen.returncode, len(buffers(folder))) == (0, 2)
    assert bytes(store.map(blob("new", "a")).data) == b"a" * SIZE
    write(store, "new", "b", b"b")
    assert len(buffers(folder)) == 2


def test_a_chunk_whose_buffer_is_locked_is_not_taken_for_stored(folder):
    store, content = MappedStore(folder), memoryview(bytes(SIZE))
    store.allocate(blob("new", "a"))
    with buffers(folder)[0].open("rb") as other:
        assert try_lock(other)
        with pytest.raises(UnavailableError):
            store.put(blob("new", "a"), 0, content)
    store.put(blob("new", "a"), 0, content)
    assert store.map(blob("new", "a")).data == content


def test_nobody_can_read_a_blob_before_it_is_published(folder):
    MappedStore(folder).map_new(blob("new", "a"))
    with pytest.raises(MissingError):
        MappedStore(folder).map(blob("new", "a"))


def test_results_beyond_the_bound_in_memory_wait_on_disk(folder):
    store = MappedStore(folder, memory_bytes=int(2.5 * SIZE))
    for name in "abcde":
        write(store, "new", name, name.encode())
    assert len(buffers(folder)) == 2
    assert sorted(path.name for path in (folder / "new").iterdir()) == ["c", "d", "e"]
    assert [bytes(store.map(blob("new", name)).data[-1:]).decode() for name in "abcde"] == [
        *"abcde"
    ]


@pytest.mark.skipif(not hasattr(os, "posix_fallocate"), reason="space is reserved by writing")
def test_space_is_reserved_before_it_is_mapped_so_full_memory_means_disk(folder, monkeypatch):
    allocate, full = os.posix_fallocate, [tiers_of(folder)[0]]

    def unless_full(descriptor, *span):
        if os.readlink(f"/proc/self/fd/{descriptor}").startswith(tuple(map(str, full))):  # noqa: PTH115
            raise OSError(errno.ENOSPC, "No space left on device")
        allocate(descriptor, *span)

    monkeypatch.setattr(os, "posix_fallocate", unless_full)
    write(MappedStore(folder), "new", "a", b"a")
    assert (buffers(folder), (folder / "new/a").stat().st_blocks * 512 >= SIZE) == ([], True)
    full.append(folder)
    with pytest.raises(DiskError, match="No space left"):
        write(MappedStore(folder), "new", "b", b"b")
    assert [path.name for path in (folder / "new").iterdir()] == ["a"]


def test_a_machine_without_shared_memory_keeps_the_store_on_disk(tmp_path):
    create_store(folder := tmp_path / "plain", tmp_path / "none")
    (store := MappedStore(folder)).create_area("new")
    write(store, "new", "a", b"a")
    assert (tiers_of(folder), bytes(store.map(blob("new", "a")).data)) == ([folder], b"a" * SIZE)


def test_the_folder_is_private_and_one_pools_alone(folder, memory, tmp_path):
    assert [tier.stat().st_mode & 0o777 for tier in tiers_of(folder)] == [0o700, 0o700]
    copy = shutil.copytree(folder, tmp_path / "copy")
    assert not tiers_of(copy)
    remove_store(copy, memory)
    assert len(tiers_of(folder)) == 2
    (tmp_path / "notes").mkdir()
    (tmp_path / "notes/mine.txt").touch()
    with pytest.raises(ConfigError, match="holds other files"):
        create_store(tmp_path / "notes", memory)
