import json
from contextlib import closing

import pytest

from tests.support import samples
from tests.support.lab import Lab

# Long enough for faults to land in it, in jobs long enough to be seen running.
LONGER = {
    "max_steps": 24,
    "steps_per_epoch": 10,
    "save_steps": 4,
    "jobs_per_step": 2,
    "gradient_accumulation_steps": 13,
    "architecture": {"model_type": "gpt2", "n_layer": 2, "n_head": 2, "n_embd": 128},
}


@pytest.fixture(scope="package")
def settings(rows):
    return samples.tiny_run(rows) | LONGER


@pytest.fixture(scope="package")
def calm(couchdb_url, settings, tmp_path_factory):
    with closing(Lab(couchdb_url, tmp_path_factory.mktemp("calm"), settings)) as lab:
        lab.add_agent()
        return lab.train() | {"losses": lab.losses()}


@pytest.fixture
def lab(couchdb_url, settings, tmp_path):
    with closing(Lab(couchdb_url, tmp_path, settings)) as lab:
        yield lab


@pytest.fixture
def output(tmp_path):
    return tmp_path / "my résumé run"


@pytest.fixture
def config(couchdb_build, settings, output, tmp_path):
    """Arguments for a run with its own CouchDB and two agents on Ray."""
    path = tmp_path / "embedded.yaml"
    path.write_text(json.dumps(settings | {"output_dir": str(output), "agents": 2}))
    return ["--config", path]
