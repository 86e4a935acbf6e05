"""Where settings come from, and which source wins."""

import subprocess
import sys
from pathlib import Path

import pytest

import cloud_agents
from cloud_agents.config import Lora, Settings, load_settings
from cloud_agents.errors import ConfigError

ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]


def write(text, name="train.yaml"):
    Path(name).write_text(text, encoding="utf-8")
    return name


def test_each_source_beats_those_below_it(monkeypatch):
    assert (load_settings().batch_size, load_settings().BATCH_SIZE) == (None, 4)
    write("BATCH_SIZE=5", ".env")
    assert load_settings().batch_size == 5
    monkeypatch.setenv("BATCH_SIZE", "6")
    assert load_settings().batch_size == 6
    assert load_settings(write("batch_size: 7")).batch_size == 7
    assert load_settings("train.yaml", ["batch_size=8"]).batch_size == 8
    assert load_settings("train.yaml", ["batch_size=8", "batch_size=9"]).batch_size == 9
    assert load_settings("train.yaml", {"batch_size": 10}).batch_size == 10


def test_a_settings_object_gives_only_the_fields_that_were_set(monkeypatch):
    monkeypatch.setenv("BATCH_SIZE", "6")
    loaded = load_settings(Settings(seed=3, lora=Lora(), couchdb_password="secret"))
    assert (loaded.batch_size, loaded.seed, loaded.lora) == (6, 3, Lora())
    assert loaded.couchdb_password.get_secret_value() == "secret"


def test_loading_loaded_settings_changes_nothing():
    first = load_settings({"architecture": {"model_type": "gpt2", "rope": {"Theta": 1.5}}})
    assert load_settings(first) == first
    assert first.architecture == {"model_type": "gpt2", "rope": {"Theta": 1.5}}


def test_an_override_changes_one_key_of_a_group_and_keeps_the_rest():
    path = write("lora: {r: 4, alpha: 8}")
    assert load_settings(path, ["lora.r=2"]).lora == Lora(r=2, alpha=8)
    assert load_settings(path, ["lora=true"]).lora == Lora(r=4, alpha=8)
    assert load_settings(path, ["lora=null"]).lora is None
    assert load_settings(path, ["lora=false", "lora.r=2"]).lora == Lora(r=2)


def test_the_environment_gives_only_its_documented_settings(monkeypatch):
    write("SEED=9\nCOUCHDB_USER=\nnot a statement\nexport COUCHDB_DATABASE=lab # ours", ".env")
    monkeypatch.setenv("DATA", "/somewhere")
    monkeypatch.setenv("COUCHDB_DATABASE", "")
    assert load_settings() == Settings(couchdb_database="lab")


def test_dotenv_expands_variables_except_in_single_quotes():
    write("HOST=db\nCOUCHDB_URL=http://${HOST}:5984\nCOUCHDB_PASSWORD='${HOST}'", ".env")
    loaded = load_settings()
    assert loaded.couchdb_url == "http://db:5984"
    assert loaded.couchdb_password.get_secret_value() == "${HOST}"


def test_a_virtual_environment_called_dotenv_is_ignored():
    Path(".env").mkdir()
    assert load_settings() == Settings()


@pytest.mark.parametrize("encoding", ENCODINGS)
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_files_give_the_same_settings_however_they_were_saved(encoding, newline):
    Path(".env").write_text("COUCHDB_USER=Zoë\nBATCH_SIZE=3\n", encoding, newline=newline)
    Path("a.yaml").write_text("run_name: café\nlora:\n  r: 2\n", encoding, newline=newline)
    assert load_settings("a.yaml") == Settings(
        couchdb_user="Zoë", batch_size=3, run_name="café", lora=Lora(r=2)
    )


def test_architecture_conflicts_with_a_configured_model_but_beats_the_environment(monkeypatch):
    scratch = ["architecture.model_type=gpt2"]
    with pytest.raises(ConfigError, match=r"architecture .* model_id \(train.yaml, line 1\)"):
        load_settings(write("model_id: a/b"), scratch)
    assert load_settings("train.yaml", [*scratch, "model_id=null"]).architecture
    monkeypatch.setenv("MODEL_ID", "a/b")
    assert "model_id" not in load_settings(None, scratch).model_fields_set


def test_the_settings_object_is_loaded_on_first_use_and_without_torch(monkeypatch):
    program = (
        "import os, sys, cloud_agents.config as config\n"
        "os.environ['BATCH_SIZE'] = '7'\n"
        "print(config.settings.BATCH_SIZE, {'torch', 'transformers'} & set(sys.modules))"
    )
    monkeypatch.setenv("PYTHONPATH", str(Path(cloud_agents.__file__).parent.parent))
    output = subprocess.check_output([sys.executable, "-c", program], text=True)
    assert output.split() == ["7", "set()"]
