"""audit, export, generate and clean."""

import base64
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from cloud_agents.engine.replica import Replica
from tests.support.lab import wait_until
from tests.support.samples import pretrained

pytestmark = pytest.mark.two_jobs


@pytest.fixture
def adapted(lab, base_model):
    lab.add_agent()
    lab.train(**pretrained(base_model, lora={"r": 4}, learning_rate=0.01))
    return f"output_dir={lab.output}"


def test_audit_replays_the_steps_and_names_who_did_each_job(lab, calm, command):
    agent = lab.add_agent()
    lab.train()
    ended = command("audit", f"output_dir={lab.output}")
    assert ended.status == 0
    assert f"replayed: {calm['weights_sha256']}\nThe hashes agree." in ended.out
    assert ended.out.startswith(f"step 5: job 0 by {agent.id}\nstep 6: ")


def test_audit_finds_the_stretch_in_which_an_agent_lied(lab, command):
    class Liar(Replica):
        def compute(self, *arguments, **options):
            outcome = super().compute(*arguments, **options)
            self.gradients.values[: 100 * (len(lab.losses()) == 5)] += 0.01
            return outcome

    lab.add_agent(build=Liar.build)
    lab.train()
    assert command("audit", f"output_dir={lab.output}", "--from", 0, "--to", 4).status == 0
    ended = command("audit", f"output_dir={lab.output}")
    assert (ended.status, "The hashes differ." in ended.out) == (1, True)


def test_export_gives_the_model_or_the_adapter_of_any_checkpoint(lab, adapted, base_model, command):
    final = load_file(lab.output / "model/model.safetensors")
    for which, is_final in {"last": True, "best": True, "checkpoint_epoch_0": False}.items():
        assert command("export", adapted, "--checkpoint", which, "--to", which).status == 0
        exported = load_file(f"{which}/model.safetensors")
        assert all(torch.equal(exported[name], final[name]) for name in final) == is_final
    assert '"steps": 4' in Path("checkpoint_epoch_0/README.md").read_text()

    assert command("export", adapted, "--adapter", "--to", "adapter").status == 0
    model = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(base_model), "adapter")
    merged = model.merge_and_unload().state_dict()
    assert all(torch.allclose(merged[name], final[name]) for name in final)

    for flags, named in {("--to", "adapter"): "README.md", ("--checkpoint", 3): "It has"}.items():
        ended = command("export", adapted, *flags)
        assert (ended.status, named in ended.err) == (2, True)


def test_generate_answers_as_the_exported_model_does(lab, adapted, command):
    tokenizer = AutoTokenizer.from_pretrained(lab.output / "model")
    model = AutoModelForCausalLM.from_pretrained(lab.output / "model")
    output = model.generate(**tokenizer("a=1?", return_tensors="pt"), max_new_tokens=9)
    expected = tokenizer.decode(output[0, 4:], skip_special_tokens=True)
    assert expected
    assert command("generate", "a=1?", adapted, "--max-new-tokens", 9).out == expected + "\n"


class Hub(BaseHTTPRequestHandler):
    """As much of the Hub as an upload of small files needs."""

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        home = f"http://127.0.0.1:{self.server.server_port}/me/tuned"
        reply = {"url": home, "commitUrl": f"{home}/commit/1", "commitOid": "1"}
        if self.path.endswith("/create"):
            self.server.created = json.loads(body)
        elif "/preupload/" in self.path:
            way = {"uploadMode": "regular", "shouldIgnore": False}
            reply = {"files": [{"path": f["path"], **way} for f in json.loads(body)["files"]]}
        elif "/commit/" in self.path:
            parts = [line["value"] for line in map(json.loads, body.splitlines()[1:])]
            self.server.files |= {p["path"]: base64.b64decode(p["content"]) for p in parts}
        content = json.dumps(reply).encode()
        self.send_response(200)
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)


def test_export_pushes_its_own_files_to_a_private_model_on_the_hub(adapted, command, monkeypatch):
    Path("out").mkdir()
    Path("out/.env").write_text("not for the Hub")
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as hub:
        hub.files = {}
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        address = f"http://127.0.0.1:{hub.server_port}"
        monkeypatch.setattr("huggingface_hub.constants.ENDPOINT", address)
        monkeypatch.setenv("HF_TOKEN", "of-the-mock")
        ended = command("export", adapted, "--adapter", "--to", "out", "--push", "me/tuned")
        hub.shutdown()
    assert ended.status == 0, ended.err
    assert hub.created["visibility"] == "private"
    assert hub.files == {path.name: path.read_bytes() for path in Path("out").glob("[!.]*")}


def test_clean_empties_the_database_of_the_run_and_leaves_its_folder(lab, command):
    run = lab.start(lease_seconds=1)
    wait_until(lambda: (leader := lab.client.get_leader()) and leader.database)
    assert "still going" in command("clean", *lab.command_line()).err
    lab.add_agent()
    run.result(120)
    before = sorted(lab.output.rglob("*"))
    assert command("clean", *lab.command_line()).status == 0
    assert lab.pool.documents.databases(lab.pool.name) == [lab.pool.name]
    assert lab.chunks().areas("") == []
    assert sorted(lab.output.rglob("*")) == before
