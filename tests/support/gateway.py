"""The real gateway, as a process of the test's own, in front of any CouchDB."""

from contextlib import suppress

import httpx

from cloud_agents.launch.servers import free_port
from cloud_agents.transport.store_folder import remove_store
from tests.support.stack import COMMAND, Launched


class Gateway:
    def __init__(self, couchdb_url, folder, *flags):
        self.folder, port = folder / "gateway", free_port()
        self.url = f"http://127.0.0.1:{port}"
        flags = ["--couchdb", couchdb_url, "--folder", self.folder, "--port", port, *flags]
        self.launched = Launched([*COMMAND, "gateway", *flags], folder / "gateway.log")
        self.launched.wait_until(self._answers)

    def close(self):
        self.launched.close()
        remove_store(self.folder)

    def _answers(self):
        with suppress(httpx.TransportError):
            return httpx.get(f"{self.url}/_chunks", trust_env=False).is_success
