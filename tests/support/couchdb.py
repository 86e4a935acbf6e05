"""A CouchDB on loopback with nothing in front of it, as a user's own would be."""

import time
from contextlib import contextmanager, suppress

import httpx

from cloud_agents.launch.programs import couchdb_home
from cloud_agents.launch.servers import ADMIN, free_port, guarded, wait_until_free


@contextmanager
def couchdb_server(folder, password, port=0):
    def is_up():
        with suppress(httpx.TransportError):
            return httpx.get(f"{url}/_up", trust_env=False).is_success

    url = f"http://127.0.0.1:{(port := free_port(port))}"
    settings = {"home": str(couchdb_home()), "port": port, "user": ADMIN, "password": password}
    with guarded(wait_until_free(folder), settings) as guard:
        while not is_up():
            assert guard.process.poll() is None, f"CouchDB did not start: see {folder}"
            time.sleep(0.05)
        guard.send({"answers": True})
        yield url
