"""Records what a release offers and stores, for later versions to be tested against.

    PYTHONPATH=CHECKOUT python tests/released/record.py tests/released/VERSION

CHECKOUT holds the released code. Only the newest release's `interface.txt` is kept. Each release
was recorded by this file as it stood in the commit that added the recording.
"""

import argparse
import inspect
import json
import os
import shutil
import subprocess
import sys
import tarfile
import time
from contextlib import chdir
from pathlib import Path

import yaml

import cloud_agents
from cloud_agents import config, errors
from cloud_agents.cli.parser import build_parser
from cloud_agents.coordinator import Coordinator
from cloud_agents.couchdb_client import CouchDBClient
from cloud_agents.jobs import Job
from cloud_agents.tensor_ops import TensorOps

COMMAND = [sys.executable, "-m", "cloud_agents.cli"]
# A checkpoint holds the paths of its run, so they are made in a folder that belongs to nobody.
WORK = Path("/tmp/release")
PORT = 25984  # It lies below the ports that the system hands out.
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
OBJECTIVES = {
    "sft": {},
    "dpo": {"objective": "dpo", "data": "pairs.jsonl", "learning_rate": 0.003},
    "grpo": {
        "objective": "grpo",
        "rewards": "regex:[a-z]",
        "grpo": {"num_generations": 4, "beta": 0.1},
        "max_new_tokens": 4,
        "learning_rate": 0.003,
    },
}
DATABASES = {"sft": "couchdb", "dpo": "sqlite", "grpo": "sqlite"}
STEPS, STOP_AT = 12, 5
# What docs/python.md shows: each thing, its names, and the parameters that it gives for them.
PYTHON = {
    cloud_agents: {
        "train": "config data eval_data rewards scores callback on_evaluation",
        "evaluate": "data config checkpoint rewards scores",
        "generate": "prompts config checkpoint",
        "export": "to config checkpoint adapter gguf dtype",
    },
    config: {"Settings": "", "load_settings": "", "settings": ""},
    config.Settings: {"MODEL_ID": "", "BATCH_SIZE": "", "GRADIENT_ACCUMULATION_STEPS": ""},
    Coordinator: {
        "__init__": "config",
        "train": "overrides",
        "coordinate_training": "overrides",
        "stop": "",
    },
    CouchDBClient: {
        "create_job": "",
        "get_job": "",
        "get_active_agents": "",
        "get_gradients": "",
        "store_model_state": "",
        "get_latest_model_state": "",
    },
    TensorOps: {"average_gradients": "grads", "gradient_clipping": "grads max_norm"},
}
# What docs/architecture.md names of a job's document.
JOB_FIELDS = {"job_type", "status", "params", "offered_to", "agent", "attempt", "key", "result"}
JOB_FIELDS |= {"result.gradient_id", "result.error"}


def interface(root):
    """One line for each thing that a user's program may rely on."""
    return sorted({*_commands(), *_settings(), *_python(), *_errors(), *_job(), *_compose(root)})


def files_of(output, objective):
    """One line for each file that a finished run leaves, and for each key in those of JSON."""
    found = {f"file {path.name}" for path in [*output.iterdir(), *output.glob("checkpoints/*")]}
    for name in ("metrics.jsonl", "jobs.jsonl", "events.jsonl"):
        lines = map(json.loads, (output / name).read_text().splitlines())
        found |= {f"key {name} {key}" for line in lines for key in line}
    for name in ("summary.json", "run.json", "database/connection.json"):
        found |= {f"key {name} {key}" for key in json.loads((output / name).read_text())}
    return sorted(f"run {objective} {line}" for line in found)


def curve(output):
    lines = map(json.loads, (output / "metrics.jsonl").read_text().splitlines())
    return [line.get("loss", line.get("eval_loss")) for line in lines]


def _commands():
    for name, parser in build_parser()[1].items():
        yield f"command {name}"
        for action in vars(parser)["_actions"]:
            for flag in action.option_strings:
                if action.default is not argparse.SUPPRESS:
                    yield f"command {name} {flag} = {action.default}"
                yield from (f"command {name} {flag} {choice}" for choice in action.choices or ())


def _fields(model):
    """Each field's name as a user writes it, such as `lora.r`, its schema and its choices."""
    schema = model.model_json_schema()

    def walk(group, prefix):
        for name, field in group.get("properties", {}).items():
            forms = field.get("anyOf", [field])
            forms = [schema["$defs"][f["$ref"].split("/")[-1]] if "$ref" in f else f for f in forms]
            yield prefix + name, field, [word for form in forms for word in form.get("enum", ())]
            for form in forms:
                yield from walk(form, f"{prefix}{name}.")

    return walk(schema, "")


def _settings():
    for name, field, choices in _fields(config.Settings):
        yield f"setting {name}"
        if not isinstance(default := field.get("default"), dict):
            yield f"setting {name} = {default}"
        yield from (f"setting {name} {choice}" for choice in choices)


def _job():
    for name, _, choices in _fields(Job):
        if name in JOB_FIELDS:
            yield f"job {name}"
            yield from (f"job {name} {choice}" for choice in choices)


def _python():
    for owner, names in PYTHON.items():
        for name, shown in names.items():
            if not hasattr(config.settings if owner is config.Settings else owner, name):
                continue
            yield (prefix := f"python {owner.__name__}.{name}")
            parameters = inspect.signature(getattr(owner, name)).parameters if shown else {}
            for place, parameter in enumerate(parameters.values()):
                if parameter.name in shown.split():
                    by_place = parameter.kind is parameter.POSITIONAL_OR_KEYWORD
                    yield f"{prefix} {parameter.name}" + (f" at {place}" if by_place else "")


def _errors():
    for name, kind in inspect.getmembers(errors, inspect.isclass):
        if issubclass(kind, errors.CloudAgentsError):
            yield f"error {name} exits with {kind.exit_status}"
            yield from (f"error {name} is a {base.__name__}" for base in kind.__mro__[1:-3])


def _compose(root):
    compose = yaml.safe_load((root / "compose.yaml").read_text())
    yield from (f"compose volume {name}" for name in compose["volumes"])
    for name, service in compose["services"].items():
        yield f"compose service {name} {service.get('profiles', [])}"
        yield from (f"compose service {name} mounts {each}" for each in service["volumes"])
        yield from (f"compose port {port}" for port in service.get("ports", ()))


def settings_of(objective):
    return RUN | OBJECTIVES[objective] | {"max_steps": STEPS}


def _wait_for(path, process):
    while not path.exists():
        assert process.poll() is None, f"it ended before it made {path}"
        time.sleep(0.1)


def _train(output, objective, *, stop_at=None):
    """Trains with one agent. A run on CouchDB also gives out a token."""
    own = {"output_dir": str(output), "embedded_database": DATABASES[objective]}
    Path("run.yaml").write_text(json.dumps(settings_of(objective) | own))
    if has_logins := DATABASES[objective] == "couchdb":
        (output / "database").mkdir(parents=True)
        address = {"url": f"http://127.0.0.1:{PORT}", "pool": "cloud_agents"}
        (output / "database/connection.json").write_text(json.dumps(address))
    run = subprocess.Popen([*COMMAND, "train", "--config", "run.yaml"])
    _wait_for(output / "metrics.jsonl", run)
    if has_logins:
        invite = ["invite", "laptop", "--to", f"{output}-token", "--config", "run.yaml"]
        subprocess.run([*COMMAND, *invite], check=True)
    agent = subprocess.Popen([*COMMAND, "agent", "--config", "run.yaml"])
    while stop_at and len(curve(output)) <= stop_at and run.poll() is None:
        time.sleep(0.005)
    if stop_at:
        run.terminate()
    run.wait()
    agent.kill()
    assert (output / "summary.json").exists() != bool(stop_at)


def _invite_to_a_standing_pool():
    pool = subprocess.Popen([*COMMAND, "pool", "--port", str(PORT)])
    try:
        _wait_for(Path("home/database/running.json"), pool)
        subprocess.run([*COMMAND, "invite", "laptop", "--to", "home-token"], check=True)
    finally:
        pool.terminate()
        pool.wait()


def _write_rows(name, rows):
    Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))


def record(target):
    os.environ["CLOUD_AGENTS_HOME"] = str(WORK / "home")
    sums = {f"{n} and {n % 7}?": n + n % 7 for n in range(40)}
    _write_rows("rows.jsonl", ({"prompt": p, "completion": str(n)} for p, n in sums.items()))
    pairs = ({"prompt": p, "chosen": str(n), "rejected": "no"} for p, n in sums.items())
    _write_rows("pairs.jsonl", pairs)
    lines, curves = interface(Path(cloud_agents.__file__).parents[1]), {}
    for objective in OBJECTIVES:
        _train(whole := Path(f"whole-{objective}"), objective)
        curves[objective] = curve(whole)
        lines += files_of(whole, objective)
        _train(Path(objective), objective, stop_at=STOP_AT)
    _invite_to_a_standing_pool()
    (target / "interface.txt").write_text("\n".join(lines) + "\n")
    (target / "curves.json").write_text(json.dumps(curves, indent=1) + "\n")
    logins = ("sft-token", "home-token", "home/database/connection.json")
    with tarfile.open(target / "stored.tar.xz", "w:xz") as archive:
        for name in ("rows.jsonl", "pairs.jsonl", *OBJECTIVES, *logins):
            archive.add(name, filter=lambda each: None if each.name.endswith(UNREAD) else each)


if __name__ == "__main__":
    (folder := Path(sys.argv[1]).resolve()).mkdir(exist_ok=True)
    WORK.mkdir()
    with chdir(WORK):
        record(folder)
    shutil.rmtree(WORK)
