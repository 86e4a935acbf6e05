import json
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from cloud_agents.cli.entry import interrupt
from cloud_agents.launch.servers import free_port
from cloud_agents.pool.connection import Connection
from tests.support.lab import PASSWORD, wait_until
from tests.support.samples import pretrained


def files(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_bad_input_gets_one_message_and_damages_no_earlier_run(lab, command, monkeypatch):
    lab.train_until(2)
    before = files(lab.output)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    for arguments, status, named in [
        (["data=nowhere.jsonl"], 2, "nowhere.jsonl"),
        (["lerning_rate=1"], 2, "learning_rate"),
        (["batch_size=many"], 2, "batch_size"),
        (["per_device_train_batch_size=2"], 2, "Write batch_size"),
        (["architecture=null", "model_id=nobody/nothing"], 2, "nobody/nothing"),
        (["architecture.model_type=gtp2"], 2, 'Did you mean "gpt2"'),
        (["architecture.n_positions=32"], 2, "max_length"),
        (["architecture.vocab_size=50"], 2, "vocabulary"),
        ([f"couchdb_url=http://127.0.0.1:{free_port()}"], 1, "cannot reach CouchDB"),
        (["couchdb_password=not-this-one"], 2, "refused the login"),
        (["--config", "nowhere.yaml"], 2, "nowhere.yaml"),
    ]:
        ended = command("train", *lab.command_line(), *arguments)
        assert (ended.status, ended.err.count("error: ")) == (status, 1), arguments
        assert named in ended.err
        assert not re.search(f"Traceback|not-this-one|{PASSWORD}", ended.err)
    assert files(lab.output) == before


def test_a_dry_run_starts_nothing_and_foretells_the_run(lab, calm, command):
    ended = command("train", *lab.command_line(), "--dry-run")
    assert ended.status == 0
    assert not lab.output.exists()
    lines = ended.out.splitlines()
    assert f"data_sha256: {calm['data_sha256']}" in lines
    assert f"examples: {calm['examples'] // 2}" in lines
    assert "steps: 8 (4 an epoch)" in lines
    assert re.search(r"memory of an agent.*\n.*coordinator.*\nbytes a step: .* MB up", ended.out)
    assert re.search(r"\?\[\[.*z<0x00>\]\]", ended.out)
    assert PASSWORD not in ended.out


def test_a_run_ends_with_answers_before_and_after(lab, base_model, command):
    lab.add_agent()
    ended = command("train", *lab.command_line(**pretrained(base_model, show_answers=2)))
    summary = json.loads((lab.output / "summary.json").read_text())
    assert f"weights_sha256: {summary['weights_sha256']}" in ended.out
    labels = re.findall(r"^(prompt|before|after|wanted):", ended.out, re.MULTILINE)
    assert labels == ["prompt", "before", "after", "wanted"] * 2
    assert re.search(r"step 8/8  loss \d\.\d+  1 agent  [\d,]+ tokens/s  0:00:00 left", ended.err)


@pytest.mark.parametrize("module", ["cloud_agents.cli", "cloud_agents.coordinator"])
def test_help_imports_no_heavy_library(module):
    command = [sys.executable, "-X", "importtime", "-m", module, "--help"]
    ended = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "train" in ended.stdout
    assert not re.search(r"\| +(torch|ray|pydantic)$", ended.stderr, re.MULTILINE)


@pytest.mark.parametrize(("words", "said"), [([], "evaluate"), (["--version"], "cloud-agents 0.")])
def test_the_bare_program_lists_its_commands_and_knows_its_version(words, said):
    assert said in subprocess.check_output(
        [sys.executable, "-m", "cloud_agents.cli", *words], text=True
    )


def test_without_a_build_of_couchdb_the_run_uses_sqlite_and_says_so(lab, monkeypatch, caplog):
    monkeypatch.setattr("shutil.which", lambda name: None)
    monkeypatch.setattr("platform.machine", lambda: "arm64")
    lab.start(couchdb_url=None, tensor_store="auto")
    connection = wait_until(lambda: Connection.read(lab.output))
    assert "Using SQLite" in caplog.text
    assert Path(connection.url.removeprefix("sqlite:")).parent == lab.output / "database"


def test_an_interrupt_before_a_detached_run_has_begun_ends_it(lab, command, monkeypatch):
    def interrupted(child, _):
        children.append(child)
        interrupt(signal.SIGINT)

    children = []
    monkeypatch.setattr("cloud_agents.cli.detaching._follow", interrupted)
    try:
        assert command("train", "--detach", *lab.command_line()).status == 130
        assert children[0].poll() is not None
    finally:
        children[0].kill()
