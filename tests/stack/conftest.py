import json

import pytest

from tests.support import samples
from tests.support.lab import calm_run

# Long enough for faults to land in it, in jobs long enough to be seen running.
LONGER = {
    "max_steps": 24,
    "steps_per_epoch": 10,
    "save_steps": 4,
    "jobs_per_step": 2,
    "gradient_accumulation_steps": 13,
    "architecture": {"model_type": "gpt2", "n_layer": 2, "n_head": 2, "n_embd": 64},
}


@pytest.fixture(scope="session")
def settings(rows):
    return samples.tiny_run(rows) | LONGER


@pytest.fixture(scope="session")
def calm(couchdb_url, settings, tmp_path_factory):
    return calm_run(couchdb_url, tmp_path_factory.mktemp("calm"), settings)


@pytest.fixture
def lab(lab):
    lab.settings |= LONGER
    return lab


@pytest.fixture
def output(tmp_path):
    return tmp_path / "my résumé run"


@pytest.fixture
def config(couchdb_build, settings, output, tmp_path):
    """Arguments for a run with its own CouchDB and an agent on Ray."""
    path = tmp_path / "embedded.yaml"
    path.write_text(json.dumps(settings | {"output_dir": str(output), "agents": 1}))
    return ["--config", path]
