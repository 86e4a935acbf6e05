import json

import pytest

# Long enough for faults to land in it, in jobs long enough to be seen running.
LONGER = {
    "max_steps": 24,
    "steps_per_epoch": 10,
    "save_steps": 4,
    "jobs_per_step": 2,
    "gradient_accumulation_steps": 13,
    "architecture": {"model_type": "gpt2", "n_layer": 2, "n_head": 2, "n_embd": 64},
}


@pytest.fixture
def run_settings(run_settings):
    return run_settings | LONGER


@pytest.fixture
def output(tmp_path):
    return tmp_path / "my résumé run"


@pytest.fixture
def config(couchdb_build, run_settings, output, tmp_path):
    """Arguments for a run with its own CouchDB and an agent on Ray."""
    path = tmp_path / "embedded.yaml"
    path.write_text(json.dumps(run_settings | {"output_dir": str(output), "agents": 1}))
    return ["--config", path]
