import pytest

from cloud_agents.config.environment import Environment


@pytest.fixture(autouse=True)
def _empty_surroundings(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in Environment.model_fields:
        monkeypatch.delenv(name.upper(), raising=False)
