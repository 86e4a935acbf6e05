"""The child that runs the embedded CouchDB, and starts it again whenever it dies."""

import json
import os
import subprocess
import sys
import tempfile
import threading
from pathlib import Path
from typing import Any

from filelock import FileLock

from cloud_agents import machine
from cloud_agents.launch.child import adopt_orphans, die_with_parent, end_descendants

LOG = "couchdb.log"
LOCK = "couchdb.lock"
RESTART_SECONDS = 0.5
SETTINGS = """\
[couchdb]
single_node = true
database_dir = {scratch}/data
view_index_dir = {scratch}/data
attachment_stream_buffer_size = 524288
[cluster]
q = 1
n = 1
[chttpd]
bind_address = {address}
port = {port}
server_options = [{{recbuf, 1048576}}]
socket_options = [{{sndbuf, 1048576}}, {{nodelay, true}}]
[ken]
batch_channels = 0
incremental_channels = 0
; Compact only where half a gigabyte is to be won. By default it is done over and over.
[smoosh]
db_channels = slack_dbs
[log]
level = error
[admins]
{user} = {password}
"""
# With no node name there is no Erlang distribution, so no epmd and no second port.
# Schedulers on every core, or that spin for long while idle, would take them from the agents.
# With the larger first heap, a request ends before it needs a garbage collection.
ERLANG = """\
-kernel error_logger silent
-sasl sasl_error_logger false
+S {threads}:{threads} +SDio {threads} +sbwt very_short +sbwtdcpu none +sbwtdio very_short
+hms 16384 +hmbs 262144
+Bd -noinput
"""


def main() -> None:
    order = json.loads(sys.stdin.readline())
    has_answered, orphaned = threading.Event(), threading.Event()

    def watch_parent() -> None:
        while os.read(0, 64):
            has_answered.set()
        orphaned.set()

    threading.Thread(target=watch_parent, daemon=True).start()
    adopt_orphans()
    with FileLock(Path(order["folder"], LOCK)), tempfile.TemporaryDirectory() as scratch:
        server = _start(order, Path(scratch))
        while not orphaned.wait(0.1):
            if server.poll() is not None and not orphaned.wait(RESTART_SECONDS):
                if not has_answered.is_set():
                    break  # The fault is in its setup, which a restart would not mend.
                end_descendants()
                server = _start(order, Path(scratch))
        end_descendants()  # CouchDB only appends to its files, so a kill is its ordinary stop.


def _start(order: dict[str, Any], scratch: Path) -> "subprocess.Popen[bytes]":
    home, folder = Path(order["home"]), Path(order["folder"])
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    (folder / "data").mkdir(exist_ok=True)
    # CouchDB's settings cannot hold every path that a user may choose, but they can hold a link.
    (scratch / "data").unlink(missing_ok=True)
    (scratch / "data").symlink_to(folder / "data")
    (scratch / "local.ini").write_text(SETTINGS.format(scratch=scratch, **order), "utf-8")
    (scratch / "vm.args").write_text(ERLANG.format(threads=machine.agent_threads()), "utf-8")
    env = {name: value for name, value in os.environ.items() if not name.startswith("COUCHDB_")}
    env |= {"COUCHDB_ARGS_FILE": str(scratch / "vm.args"), "ERL_CRASH_DUMP_SECONDS": "0"}
    with (folder / LOG).open("ab") as log:
        return subprocess.Popen(
            [home / "bin/couchdb", "-couch_ini", home / "etc/default.ini", scratch / "local.ini"],
            env=env,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            preexec_fn=die_with_parent,
        )


if __name__ == "__main__":
    main()
