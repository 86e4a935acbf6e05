"""Records what the installed version offers and stores, for later versions to be tested against.

    python tests/released/record.py tests/released/VERSION

Run it with the released code installed. It uses only what that release documents.
"""

import argparse
import importlib
import inspect
import json
import shutil
import subprocess
import sys
import tarfile
import time
from contextlib import chdir
from pathlib import Path

import yaml
from pydantic import BaseModel

import cloud_agents
from cloud_agents import jobs
from cloud_agents.cli.parser import build_parser
from cloud_agents.config import Settings

COMMAND = [sys.executable, "-m", "cloud_agents.cli"]
PUBLIC_MODULES = ("config", "coordinator", "couchdb_client", "errors", "jobs", "tensor_ops")
# A checkpoint holds the paths of its run, so they are made in a folder that belongs to nobody.
WORK = Path("/tmp/release")
PORT = 25984
UNREAD = (".png", ".html", ".log")
RUN = {
    "architecture": {"model_type": "gpt2", "n_layer": 1, "n_head": 2, "n_embd": 8},
    "tokenizer": "bytes",
    "data": "rows.jsonl",
    "max_length": 32,
    "eval_fraction": 0.1,
    "batch_size": 2,
    "max_steps": 24,
    "learning_rate": 0.01,
    "precision": "fp32",
    "agent_threads": 1,
    "agents": 0,
    "lease_seconds": 2,
}
MODES = {
    "sync": {},
    "int8": {"compression": "int8"},
    "local": {"mode": "local", "local_steps": 2, "learning_rate": 0.002},
    # With one job out at a time, even this mode has one order.
    "async": {"mode": "async", "jobs_per_step": 1, "max_staleness": 1},
}
POOLS = {
    "sync": {"open_to_lan": True},
    "int8": {"embedded_database": "sqlite", "checkpoint_replicas": 1},
    "local": {"embedded_database": "sqlite"},
    "async": {"embedded_database": "sqlite"},
}


def interface(root):
    """One line for each thing that a user's program may rely on."""
    return sorted({*_commands(), *_fields(Settings, "setting "), *_python(), *_compose(root)})


def files_of(output):
    """One line for each file that a finished run leaves, and for each key in those of JSON."""
    found = {f"file {path.name}" for path in [*output.iterdir(), *output.glob("checkpoints/*")]}
    for name in ("metrics.jsonl", "jobs.jsonl", "events.jsonl"):
        lines = map(json.loads, (output / name).read_text().splitlines())
        found |= {f"key {name} {key}" for line in lines for key in line}
    for name in ("summary.json", "run.json", "database/connection.json"):
        found |= {f"key {name} {key}" for key in json.loads((output / name).read_text())}
    return sorted(found)


def curve(output):
    lines = map(json.loads, (output / "metrics.jsonl").read_text().splitlines())
    return [line.get("loss", line.get("eval_loss")) for line in lines]


def _commands():
    for name, parser in build_parser()[1].items():
        yield f"command {name}"
        for action in vars(parser)["_actions"]:
            for word in action.option_strings or [action.dest]:
                if action.default is not argparse.SUPPRESS:
                    yield f"command {name} {word} = {action.default}"
                yield from (f"command {name} {word} {choice}" for choice in action.choices or ())


def _fields(model, prefix):
    schema = model.model_json_schema()
    for title, group in {model.__name__: schema, **schema.get("$defs", {})}.items():
        for name, field in group.get("properties", {}).items():
            yield f"{prefix}{title}.{name}"
            if model is Settings and not isinstance(default := field.get("default"), dict):
                yield f"{prefix}{title}.{name} = {default}"
            yield from (f"{prefix}{title}.{name} {word}" for word in field.get("enum", ()))


def _python():
    for name in PUBLIC_MODULES:
        module = importlib.import_module(f"cloud_agents.{name}")
        for key in getattr(module, "__all__", vars(module)):
            value = getattr(module, key)
            ours = getattr(value, "__module__", "").startswith(module.__name__)
            if ours and inspect.isclass(value) and not key.startswith("_"):
                yield from _class(f"python {name}.{key}", value)
            if not key.startswith("_") and (ours or (module is jobs and key.isupper())):
                yield f"python {name}.{key}"


def _class(prefix, kind):
    if issubclass(kind, jobs.Record):
        yield from _fields(kind, "document ")
    elif issubclass(kind, Exception):
        yield from (f"{prefix} is a {base.__name__}" for base in kind.__mro__[1:-3])
        yield f"{prefix} exits with {kind.exit_status}"
    elif not issubclass(kind, BaseModel):
        for name, method in inspect.getmembers(kind, inspect.isfunction):
            if not name.startswith("_"):
                for place, parameter in enumerate(inspect.signature(method).parameters.values()):
                    by_place = parameter.kind is parameter.POSITIONAL_OR_KEYWORD
                    yield f"{prefix}.{name} {parameter.name}" + f" at {place}" * by_place


def _compose(root):
    compose = yaml.safe_load((root / "compose.yaml").read_text())
    yield from (f"compose volume {name}" for name in compose["volumes"])
    for name, service in compose["services"].items():
        yield f"compose service {name} {service.get('profiles', [])}"
        yield from (f"compose service {name} mounts {each}" for each in service["volumes"])
        yield from (f"compose port {port}" for port in service.get("ports", ()))


def _train(output, settings, *, stop_at=None):
    """Trains with one agent, which also holds the shards."""
    Path("run.yaml").write_text(json.dumps(settings | {"output_dir": str(output)}))
    if settings.get("open_to_lan"):  # The token's port lies below those that the system hands out.
        (output / "database").mkdir(parents=True)
        address = {"url": f"http://127.0.0.1:{PORT}", "pool": "cloud_agents"}
        (output / "database/connection.json").write_text(json.dumps(address))
    run = subprocess.Popen([*COMMAND, "train", "--config", "run.yaml"])
    while not (output / "metrics.jsonl").exists():
        time.sleep(0.1)
    place = ["--config", "run.yaml", "--shard-dir", f"{output}-shards"]
    if settings.get("open_to_lan"):
        address = ["--url", f"http://127.0.0.1:{PORT}", "--to", f"{output}-token"]
        subprocess.run([*COMMAND, "invite", "laptop", *address, *place[:2]], check=True)
    agent = subprocess.Popen([*COMMAND, "agent", *place])
    while stop_at and len(curve(output)) <= stop_at:
        time.sleep(0.005)
    if stop_at:
        run.terminate()
    run.wait()
    agent.kill()


def record(target):
    root, curves = Path(cloud_agents.__file__).parents[1], {}
    rows = [{"prompt": f"{n} and {n % 7}?", "completion": str(n + n % 7)} for n in range(40)]
    Path("rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    for mode, settings in MODES.items():
        _train(whole := Path(f"whole-{mode}"), RUN | settings | POOLS[mode])
        curves[mode] = curve(whole)
        _train(Path(mode), RUN | settings | POOLS[mode], stop_at=10)
    lines = [*interface(root), *files_of(Path("whole-sync"))]
    (target / "interface.txt").write_text("\n".join(lines) + "\n")
    (target / "curves.json").write_text(json.dumps(curves, indent=1) + "\n")
    shutil.copytree("whole-int8-shards", "shards")
    with tarfile.open(target / "stored.tar.xz", "w:xz") as archive:
        for name in ("rows.jsonl", *MODES, "sync-token", "shards"):
            archive.add(name, filter=lambda each: None if each.name.endswith(UNREAD) else each)


if __name__ == "__main__":
    (folder := Path(sys.argv[1]).resolve()).mkdir(exist_ok=True)
    WORK.mkdir()
    with chdir(WORK):
        record(folder)
    shutil.rmtree(WORK)
