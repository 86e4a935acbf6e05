"""A cached model does not wait for the Hub, and a refusal has its cause."""

import errno
import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from cloud_agents.config import load_settings
from cloud_agents.errors import ConfigError
from cloud_agents.system import hub
from cloud_agents.training.loading import load_model

COMMIT = "a" * 40


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.asked.append((self.path, self.headers["Authorization"]))
        status, code = self.server.answer()
        body = json.dumps({"error": "no"}).encode()
        self.send_response(status)
        self.send_header("X-Error-Code", code)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    do_HEAD = do_GET  # noqa: N815


@pytest.fixture
def mock(monkeypatch, tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.asked, address = [], f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, daemon=True).start()
        files = address + "/{repo_id}/resolve/{revision}/{filename}"
        own = {"ENDPOINT": address, "HUGGINGFACE_CO_URL_TEMPLATE": files}
        for name, value in (own | {"HF_HUB_CACHE": str(tmp_path / "hub")}).items():
            monkeypatch.setattr(f"huggingface_hub.constants.{name}", value)
        monkeypatch.setattr("huggingface_hub.hf_api.api.endpoint", address)
        monkeypatch.setenv("HF_TOKEN", "")
        hub._answers.cache_clear()
        yield server
        server.shutdown()
    hub._answers.cache_clear()


def load():
    return load_model(load_settings({"model_id": "me/tiny", "max_length": 8}))


def test_a_cached_model_loads_while_the_hub_never_answers(mock, base_model, monkeypatch):
    monkeypatch.setattr(hub, "ANSWER_SECONDS", 0.2)
    shutil.copytree(base_model, f"hub/models--me--tiny/snapshots/{COMMIT}")
    Path("hub/models--me--tiny/refs").mkdir()
    Path("hub/models--me--tiny/refs/main").write_text(COMMIT)
    mock.answer = (ended := threading.Event()).wait
    try:
        assert load().source.base.commit == COMMIT
        assert {path for path, _ in mock.asked} <= {"/"}
    finally:
        mock.handle_error = lambda *_: None
        ended.set()


@pytest.mark.parametrize(
    ("status", "code", "said"),
    [(403, "GatedRepo", "is gated"), (401, "RepoNotFound", "not found"), (429, "", "rate limit")],
)
def test_a_refusal_has_its_cause_and_the_token_comes_from_dotenv(mock, status, code, said):
    Path(".env").write_text("HF_TOKEN=of-the-mock\n")
    mock.answer = lambda: (status, code)
    with pytest.raises(ConfigError, match=said):
        load()
    assert mock.asked[-1][1] == "Bearer of-the-mock"


def test_a_full_disk_is_not_blamed_on_the_hub(mock, monkeypatch):
    def full(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr("cloud_agents.engine.files.snapshot_download", full)
    with pytest.raises(ConfigError, match="hub cannot be written: No space left"):
        load()
