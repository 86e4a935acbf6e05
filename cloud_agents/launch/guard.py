"""The child that keeps a pool up, and that tidies after it however its parent ends.

It makes the mapped store, runs CouchDB and the gateway, and starts either again when it dies.
"""

import json
import os
import subprocess
import sys
import tempfile
import threading
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, BinaryIO

from filelock import FileLock

from cloud_agents.system import machine
from cloud_agents.system.child import adopt_orphans, die_with_parent, end_descendants
from cloud_agents.system.signals import on_stop_signals
from cloud_agents.transport.store_folder import create_store, remove_store

LOGS = {"couchdb": "couchdb.log", "gateway": "gateway.log"}
LOCK = "couchdb.lock"
RESTART_SECONDS = 0.5
LOG_BYTES = 2**20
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
bind_address = 127.0.0.1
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
    on_stop_signals(lambda _: None)  # It ends with its parent, and must then still tidy up.
    adopt_orphans()
    folder, store = Path(order["folder"]), Path(order["store"])
    with FileLock(folder / LOCK), tempfile.TemporaryDirectory() as scratch, ExitStack() as stack:
        remove_store(store)
        create_store(store)
        stack.callback(remove_store, store)
        stack.callback(end_descendants)  # Neither has more to save, so a kill is their usual stop.
        print(json.dumps({"ready": True}), flush=True)
        names = [name for name in LOGS if order[name]]
        servers = {name: _start(name, order, Path(scratch)) for name in names}
        while not orphaned.wait(0.1):
            dead = [name for name in names if servers[name].poll() is not None]
            if dead and not orphaned.wait(RESTART_SECONDS):
                if not has_answered.is_set():
                    break  # The fault is in the setup, which a restart would not fix.
                if "couchdb" in dead:  # It leaves helpers behind.
                    end_descendants()
                    dead = names
                with suppress(OSError):  # The coordinator tells of a full or a moved folder.
                    servers |= {name: _start(name, order, Path(scratch)) for name in dead}


def _start(name: str, order: dict[str, Any], scratch: Path) -> "subprocess.Popen[bytes]":
    folder = Path(order["folder"])
    if name == "couchdb":
        command = _couchdb(order["couchdb"], folder, scratch)
    else:
        command = [sys.executable, "-P", "-m", *order["gateway"]]
    env = {key: value for key, value in os.environ.items() if not key.startswith("COUCHDB_")}
    env |= {"COUCHDB_ARGS_FILE": str(scratch / "vm.args"), "ERL_CRASH_DUMP_SECONDS": "0"}
    with _log(folder / LOGS[name]) as log:
        return subprocess.Popen(
            [str(word) for word in command],
            env=env,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            preexec_fn=die_with_parent,
        )


def _log(path: Path) -> BinaryIO:
    """Open a server's log. A large one starts anew, so that restarts cannot fill the disk."""
    return path.open("wb" if path.exists() and path.stat().st_size > LOG_BYTES else "ab")


def _couchdb(settings: dict[str, Any], folder: Path, scratch: Path) -> list[object]:
    (folder / "data").mkdir(exist_ok=True)
    # CouchDB's settings cannot hold every path that a user may choose, but they can hold a link.
    (scratch / "data").unlink(missing_ok=True)
    (scratch / "data").symlink_to(folder / "data")
    (scratch / "local.ini").write_text(SETTINGS.format(scratch=scratch, **settings), "utf-8")
    (scratch / "vm.args").write_text(ERLANG.format(threads=machine.agent_threads()), "utf-8")
    home = Path(settings["home"])
    return [home / "bin/couchdb", "-couch_ini", home / "etc/default.ini", scratch / "local.ini"]


if __name__ == "__main__":
    main()
