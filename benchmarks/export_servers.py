"""llama-server and Ollama on loopback, each with a home of its own."""

import os
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx


def require(holds: bool, *what: object) -> None:
    if not holds:
        sys.exit(f"they differ: {what}")


def post(client: httpx.Client, path: str, **body: object) -> dict:
    reply = client.post(path, json=body)
    if not reply.is_success:
        sys.exit(f"{path} failed: {reply.text}")
    return reply.json()


@contextmanager
def served(words: list[str], folder: Path, ready: str) -> Iterator[httpx.Client]:
    """Start a server. `PORT` among the words stands for its port."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = str(probe.getsockname()[1])
    own = {"HOME": str(folder), "OLLAMA_HOST": f"127.0.0.1:{port}", "OLLAMA_NO_CLOUD": "1"}
    command = [port if word == "PORT" else word for word in words]
    with (path := folder / f"{words[0]}.log").open("w") as log:
        server = subprocess.Popen(command, stdout=log, stderr=log, env=os.environ | own)
    try:
        with httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=300) as client:
            while server.poll() is None:
                with suppress(httpx.TransportError):
                    if client.get(ready).is_success:
                        break
                time.sleep(0.1)
            else:
                sys.exit(path.read_text())
            yield client
    finally:
        server.terminate()
        server.wait()


def llama_server(export: Path, *flags: str):
    words = ["llama-server", "-m", str(export / "model.gguf"), "--port", "PORT", "--threads", "1"]
    return served([*words, *flags], export.parent, "/health")


class Ollama:
    def __init__(self, client: httpx.Client, home: Path) -> None:
        self._client, self._home, self._name = client, home, ""

    def load(self, name: str, export: Path) -> None:
        """Create the model as a user does. It is the one that is asked from now on."""
        create = ["ollama", "create", name, "-f", str(export / "Modelfile")]
        host = {"OLLAMA_HOST": str(self._client.base_url), "HOME": str(self._home)}
        ended = subprocess.run(create, env=os.environ | host, capture_output=True, text=True)
        if ended.returncode:
            sys.exit(ended.stderr)
        self._name = name

    def ask(self, path: str, options: dict | None = None, **body: object) -> dict:
        options = {"num_thread": 1} | (options or {})
        return post(self._client, path, model=self._name, stream=False, options=options, **body)

    def prompt(self, **body: object) -> str:
        """Return the text that it would give the model for this chat."""
        reply = self.ask("/api/chat", _debug_render_only=True, **body)
        return reply["_debug_info"]["rendered_template"]


@contextmanager
def ollama_server(folder: Path) -> Iterator[Ollama]:
    with served(["ollama", "serve"], folder, "/") as client:
        yield Ollama(client, folder)
