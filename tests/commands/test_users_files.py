"""No command replaces or deletes a file that it did not write, whatever its name."""

import json
import os
import random
import shutil
import tarfile
from contextlib import chdir
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import cloud_agents
from cloud_agents.checkpoints.shards.disk import ShardDisk
from cloud_agents.errors import ConfigError
from cloud_agents.system.files import TERMS
from cloud_agents.system.ownership import RECORD, OwnFiles
from cloud_agents.transport.store_folder import create_store, remove_store
from tests.support.families import saved
from tests.support.samples import pretrained, save_tokenizer

pytestmark = pytest.mark.two_jobs

RELEASED = Path(__file__).parents[1] / "released"
# Some look like ours, and one is empty.
CONTENTS = [b"mine\n", b"", b'{"step": 1, "event": "job", "at": 0, "loss": 1}\n', b"\0\xff" * 99]
COMMANDS = [
    ("train", "max_steps=2"),
    ("train", "max_steps=3"),
    ("evaluate",),
    ("export",),
    ("export", "--adapter", "--to", "adapter"),
    ("export", "--gguf", "--to", "gguf"),
    ("sweep", "max_steps=1", "output_dir=sweep", "learning_rate=1e30,1e-3", "optimizer=sgd"),
    ("clean",),
    ("clean", "--events", "--cache", "--shard-dir", "run"),
    ("invite", "ann", "--to", "token"),
    ("runs", "run"),
    ("init",),
]


@pytest.fixture
def tunable(lab, tmp_path):
    """A run on a model that every export takes, in the folder `run` of the working directory."""
    saved(tmp_path / "base", "llama", vocab_size=258, eos_token_id=257)
    save_tokenizer(tmp_path / "base")
    lab.settings |= pretrained(tmp_path / "base", lora={"r": 2}, lr_scheduler="constant")
    lab.add_agent()
    return lab.command_line(output_dir="run", max_steps=1)


def files_in(folder):
    paths = (path for path in Path(folder).rglob("*") if path.is_file())
    return {path: path.read_bytes() for path in paths if RECORD not in path.parts}


def plant(path, content=b"mine\n"):
    (path := Path(path)).parent.mkdir(parents=True, exist_ok=True)
    path.unlink(missing_ok=True)
    path.write_bytes(content)
    return path


@pytest.fixture
def follow_its_advice(lab, tunable, command, tmp_path):
    """Runs a command, and moves what a refusal names until it works. All else must stay whole."""
    pairs = [{"prompt": f"{n}?", "chosen": "a" * n, "rejected": "b"} for n in range(1, 9)]
    plant("pairs.jsonl", "\n".join(map(json.dumps, pairs)).encode())
    dpo = {"objective": "dpo", "data": str(tmp_path / "pairs.jsonl"), "scores": "exact"}
    line = lab.command_line(
        **dpo, output_dir="run", max_new_tokens=2, max_grad_norm=0, save_steps=1
    )

    def run(words):
        if words[0] == "invite":
            command("revoke", "ann", *line)
        return command(*words, *([] if words[0] in ("runs", "init") else line))

    def follow(words, planted):
        while (ended := run(words)).status == 2:
            assert planted.items() <= files_in(".").items(), words
            said = ended.err.rpartition("error: ")[2]
            named = [path for path in planted if path.name in said or f" {TERMS}," in said]
            assert named, said
            for path in named:
                path.unlink()
                del planted[path]
        assert ended.status == (words[0] == "sweep"), ended.err
        assert planted.items() <= files_in(".").items(), words

    return follow


def test_files_under_every_name_that_we_write_outlast_every_command(follow_its_advice, pictures):
    names = {Path("run/failure.txt")}
    Path("clean").mkdir()
    with chdir("clean"):
        for words in COMMANDS:
            follow_its_advice(words, {})
            names |= {path for path in files_in(".") if TERMS not in path.parts}
    some = {"reference.jsonl", "Modelfile", "comparison.html", "metrics.png"}
    assert some <= {path.name for path in names}

    for first in range(3):  # They come before any run, into a short one, and into a finished one.
        chance, planted = random.Random(first), {}
        Path(str(first)).mkdir()
        with chdir(str(first)):
            for index, words in enumerate(COMMANDS):
                for path in sorted(names) if index == first else ():
                    ours = path.read_bytes() if path.exists() else None
                    is_needed = first == 2 or path.suffix == ".pt" or path.name == "run.json"
                    if ours is None or not is_needed:
                        content = chance.choice([each for each in CONTENTS if each != ours])
                        planted[path] = plant(path, content).read_bytes()
                follow_its_advice(words, planted)


@pytest.mark.parametrize("name", ["reference.jsonl", "answers.jsonl", "events.jsonl"])
def test_a_run_keeps_its_own_data_in_its_folder(lab, calm, rows, name):
    lab.add_agent()
    data = plant(lab.output / name, Path(rows).read_bytes())
    if name == "events.jsonl":
        with pytest.raises(ConfigError, match=name):
            lab.train(data=str(data))
        assert list(lab.output.iterdir()) == [data]
    else:
        assert lab.train(data=str(data))["weights_sha256"] == calm["weights_sha256"]
    assert data.read_bytes() == Path(rows).read_bytes()


def test_a_longer_run_keeps_what_was_added_to_its_model_and_refuses_what_was_edited(
    tunable, command
):
    assert command("train", *tunable).status == 0
    added = [plant("run/model/notes.txt"), plant("run/adapter/tests/result.json")]
    before = load_file("run/adapter/adapter_model.safetensors")
    assert command("train", *tunable, "max_steps=2").status == 0
    after = load_file("run/adapter/adapter_model.safetensors")
    assert [path.read_text() for path in added] == ["mine\n"] * 2
    assert not all(map(torch.equal, before.values(), after.values()))

    with Path("run/model/README.md").open("a") as card:
        card.write("How to use it")
    whole = files_in("run")
    for flags in ([], ["--dry-run"]):
        ended = command("train", *tunable, "max_steps=3", *flags)
        assert (ended.status, "model/README.md" in ended.err, files_in("run")) == (2, True, whole)


def test_a_gguf_export_replaces_only_that_of_its_own_run(tunable, command):
    for run in ([], ["output_dir=other", "seed=1"]):
        assert command("train", *tunable, *run).status == 0
    assert command("export", *tunable, "--gguf", "--to", "out").status == 0
    notes = plant("out/notes.txt")
    assert command("train", *tunable, "max_steps=2").status == 0
    first = files_in("out")
    assert command("export", *tunable, "--gguf", "--to", "out").status == 0
    second = files_in("out")
    assert [path.name for path in first if first[path] != second[path]] == ["model.gguf"]
    assert notes.exists()

    ended = command("export", "output_dir=other", "--gguf", "--to", "out")
    assert (ended.status, "model.gguf, Modelfile" in ended.err) == (2, True)
    assert files_in("out") == second
    modelfile = second[Path("out/Modelfile")].replace(b"# Written by cloud-agents.\n", b"")
    plant("released/Modelfile", modelfile.replace(b"PARAMETER temperature 0\n", b""))
    plant("released/model.gguf", second[Path("out/model.gguf")])
    assert command("export", "output_dir=other", "--gguf", "--to", "released").status == 2
    assert command("export", *tunable, "--gguf", "--to", "released").status == 0


@pytest.mark.parametrize("is_mounted", [False, True])
def test_an_export_appears_in_the_very_folder_that_is_named(
    tunable, command, tmp_path, small_disk, is_mounted
):
    assert command("train", *tunable).status == 0
    (small_disk if is_mounted else Path.mkdir)(folder := tmp_path / "empty")
    with chdir(folder):
        assert command("export", f"output_dir={tmp_path / 'run'}", "--to", ".").status == 0
        exported = {path.name for path in Path().iterdir()}
    assert exported == {path.name for path in Path("run/model").iterdir()}


def test_each_export_has_the_type_that_was_asked_for(tunable, command):
    assert command("train", *tunable).status == 0
    folders = [cloud_agents.export(output_dir="run", dtype=dtype) for dtype in (None, "bf16", None)]
    types = [next(iter(load_file(f / "model.safetensors").values())).dtype for f in folders]
    assert (types, folders[0]) == ([torch.float32, torch.bfloat16, torch.float32], folders[2])


@pytest.mark.parametrize(
    "name", ["coordinator.lock", "connection.json", "couchdb.log", "tensors/a/b", "data/x.couch"]
)
def test_a_folder_called_database_is_not_taken_for_the_embedded_pool(lab, name):
    mine = plant(lab.output / "database" / name)
    with pytest.raises(ConfigError, match=r"holds database|Move it away"):
        lab.train(couchdb_url=None, tensor_store="auto")
    assert files_in(lab.output / "database") == {mine: b"mine\n"}


def test_a_store_a_holder_and_the_cache_remove_only_their_own(command, monkeypatch):
    monkeypatch.setenv("CLOUD_AGENTS_CACHE", "cache")
    create_store(Path("store"))
    names = ["store/photos/a", "cache/tokens-v2/mine/a", "cache/running/a.json", "held/.lock"]
    mine = {plant(name): b"mine\n" for name in [*names, "held/.partial-shard"]}
    remove_store(Path("store"))
    create_store(Path("store"))
    remove_store(Path("store"))
    assert [command(*words).status for words in (["clean", "--cache"], ["stop"])] == [0, 1]
    with pytest.raises(ConfigError, match=r"\.lock is in the way"):
        ShardDisk(Path("held"), None)
    assert mine.items() <= files_in(".").items()


def test_a_log_or_a_programs_rows_take_another_name_than_the_users(lab):
    mine = plant("run/train.log")
    for _ in range(2):
        with OwnFiles(Path("run")).open_log(mine) as log:
            log.write(b"ours\n")
    assert (mine.read_text(), Path("run/train-2.log").read_text().count("ours")) == ("mine\n", 2)

    lab.add_agent()
    settings = lab.settings | {"data": [{"text": f"row {n}"} for n in range(9)], "max_steps": 1}
    summary = cloud_agents.train(**settings)
    edited = plant(next(lab.output.glob("data/*")))
    assert (cloud_agents.train(**settings), edited.read_text()) == (summary, "mine\n")


def test_a_token_of_another_pool_is_not_replaced(lab, invite, command):
    theirs = invite("ann").model_copy(update={"url": "http://127.0.0.1:9", "password": "theirs"})
    command("revoke", "ann", *lab.command_line())
    token = plant("token", theirs.token().encode())
    ended = command("invite", "ann", "--to", token, *lab.command_line())
    assert (ended.status, token.read_text()) == (2, theirs.token())


@pytest.mark.parametrize(
    ("release", "run"), [("0.1.0", "sync"), ("0.2.0", "dpo"), ("0.2.0", "grpo")]
)
def test_in_a_released_folder_its_own_files_are_known_and_the_users_are_not(release, run):
    with tarfile.open(RELEASED / release / "stored.tar.xz") as archive:
        archive.extractall(filter="data")
    root = Path(run)
    theirs = [
        path for path in files_in(root) if path.parts[1] not in (TERMS, "database", "run.json")
    ]
    names = ["report.html", "failure.txt", "model/config.json", "train.log", "summary.json"]
    mine = [plant(root / name) for name in (*names, "checkpoints/checkpoint_step_1.pt")]
    OwnFiles(root).write(root / "first", b"")
    own = OwnFiles(shutil.copytree(root, "copy", copy_function=shutil.copyfile) and Path("copy"))
    known = [own.has(own.root / path.relative_to(root)) for path in (*theirs, *mine)]
    assert known == [True] * len(theirs) + [False] * len(mine)
    assert own.has(own.root / "database") and own.has(own.root / TERMS)


def test_what_was_edited_in_a_released_model_is_the_users(tunable, command, pictures):
    assert command("train", *tunable).status == 0
    shutil.rmtree(Path("run", RECORD))
    for path in files_in("run"):
        os.utime(path, (1e9, 1e9))
    edited = [plant("run/model/vocab.txt"), plant("run/model/generation_config.json", b"{}")]
    ended = command("train", *tunable, "max_steps=2")
    assert "holds model/generation_config.json, model/vocab.txt, which" in ended.err
    for path in edited:
        path.unlink()
    assert command("train", *tunable, "max_steps=2").status == 0


def test_a_folder_that_no_release_used_holds_nothing_of_ours():
    log = plant("run/train.log", b"Waiting for the GPU\nRuntimeError: CUDA error: out of memory\n")
    failure = plant("run/failure.txt", b"training diverged again\n")
    assert all(map(OwnFiles(Path("run")).is_foreign, [log, failure]))
