"""What a release offered still works, and what it stored still opens. See `record.py`."""

import json
import tarfile
from contextlib import closing
from pathlib import Path

import pytest

from cloud_agents.config import load_settings
from cloud_agents.couchdb_client import CouchDBClient
from cloud_agents.launch.embedded import administered_pool
from cloud_agents.pool.connection import Connection
from cloud_agents.pool.pool import Pool
from tests.released import record
from tests.released.record import MODES, RUN, curve
from tests.support.lab import wait_until

ROOT = Path(__file__).parents[2]
RELEASE = Path(__file__).with_name("0.1.0")
CURVES = json.loads((RELEASE / "curves.json").read_text())
OFFERED = set((RELEASE / "interface.txt").read_text().splitlines())
FILES = {line for line in OFFERED if line.startswith(("file ", "key "))}
EMBEDDED = {"couchdb_url": None, "couchdb_database": "cloud_agents", "tensor_store": "auto"}


@pytest.fixture
def run_settings():
    with tarfile.open(RELEASE / "stored.tar.xz") as archive:
        archive.extractall(filter="data")
    return RUN


def start(lab, output, **settings):
    """A run on its embedded pool, and that pool's connection once the run leads it."""
    output = Path(output)
    (output / "report.html").unlink(missing_ok=True)
    run = lab.start(**EMBEDDED | {"output_dir": str(output)} | settings)
    wait_until(lambda: (output / "report.html").exists() or (run.done() and run.result()))
    return run, Connection.read(output)


def assert_curve(output, mode):
    assert curve(Path(output)) == pytest.approx(CURVES[mode], rel=1e-4)


def test_every_command_flag_setting_name_document_and_service_is_still_there():
    assert OFFERED - FILES - set(record.interface(ROOT)) == set()


def test_a_run_leaves_the_same_files_with_the_same_keys(lab, pictures):
    run, connection = start(lab, "new")
    lab.add_agent(connection=connection)
    run.result(120)
    assert FILES - set(record.files_of(Path("new"))) == set()


@pytest.mark.parametrize("mode", MODES)
def test_each_mode_has_the_released_loss_curve(lab, mode):
    lab.add_agent()
    lab.train(**MODES[mode])
    assert_curve(lab.output, mode)


@pytest.mark.parametrize("mode", ["int8", "local", "async"])
def test_a_stopped_run_resumes_on_its_sqlite_file(lab, mode, caplog):
    caplog.set_level("INFO")
    run, connection = start(lab, mode, **MODES[mode], embedded_database="sqlite")
    lab.add_agent(connection=connection)
    summary = run.result(120)
    assert (summary["steps"], "release changed" in summary["bit_exact_reason"]) == (
        RUN["max_steps"],
        True,
    )
    assert "Resuming after step" in caplog.text
    assert_curve(mode, mode)
    with closing(Pool.open(connection)) as pool:
        first, _ = pool.documents.databases(f"{pool.name}-")
        assert pool.documents.get(first, "step-0000001-job-0000-attempt-1")["result"]["outcome"]


def test_a_token_serves_the_run_that_it_was_made_for(lab):
    token = Connection.from_token(Path("sync-token").read_text())
    Connection.read(Path("sync")).model_copy(update={"lan_url": None}).write(Path("sync"))
    stopped = load_settings({"output_dir": "sync"})
    with administered_pool(stopped), closing(Pool.open(token)) as pool:
        assert CouchDBClient(pool).get_latest_model_state().version == 9
    lab.add_agent(connection=token)
    run, _ = start(lab, "sync")
    run.result(120)
    assert_curve("sync", "sync")
    assert "cloud_agents-laptop." in Path("sync/jobs.jsonl").read_text()


def test_a_holders_shard_gives_the_run_back(lab, caplog):
    caplog.set_level("INFO")
    lab.add_agent(options={"shard_dir": Path("shards")})
    lab.train(**MODES["int8"], checkpoint_replicas=1, run_name="whole-int8")
    assert "Restored step 24 from the holders" in caplog.text
    assert_curve(lab.output, "int8")
