"""The migration of folders that 0.1.0 and 0.2.0 left, which have no record of our files.

A file there is ours if it has both a name and a form that those releases gave it. A model's other
files have no form that an edit would change, so they must also be no newer than its export.
"""

import re
from contextlib import suppress
from pathlib import Path

from cloud_agents.system.files import EXPORTED, IDENTITY, TERMS

READ_BYTES, WRITING_SECONDS = 2**16, 2
GROWING = (".jsonl", ".log")
PAGE = rb'<!doctype html>\n<html lang="en">\n.{0,400}<link rel="icon" href="data:,">\n<title>'
CARD = rb"---\n.*# A language model trained with Cloud Agents\n\n[^\n]*\n\n```json\n[^`]*```\n\Z"
LINE = rb'\Z|\{"step": \d+, "(%s)": '
FAILURE = (
    rb"(the function |training diverged|no agent |no two of |the holders have"
    rb"|Ray (cannot start|keeps ending|failed:|has stopped,)|the agent \S+ cannot go on:"
    rb"|\S+ failed \d+ times|[^\n]* holds a run |a coordinator of another pool)"
)
MODELFILE = rb'FROM \./model\.gguf\nTEMPLATE """.*"""\nPARAMETER repeat_penalty 1\n[^\n]*\d\n\Z'
HASH = "[0-9a-f]" * 64

# Each table has patterns of paths, and how their content begins.
ANYWHERE = {
    "comparison.html": PAGE + b"Runs</title>",
    "train.log": rb".*(The report is at [^\n]*report\.html|Checking all \d+ runs)",
    "evaluations/step-*.yaml": rb"- row: ",
    f"{HASH}.manifest.json": rb'\{\s+"format": 1,\s+"run": ',
    f"{HASH}.safetensors": b"",
    f"{HASH}.finished": rb"\Z",
}
IN_A_RUN = {
    "metrics.jsonl": LINE % b"loss|eval_loss",
    "jobs.jsonl": LINE % b"agents",
    "events.jsonl": LINE % b"at",
    "answers.jsonl": LINE % b"row",
    "reference.jsonl": LINE % b"pairs",
    "summary.json": rb'\{\s+"format": 1,',
    "failure.txt": FAILURE,
    "report.html": PAGE,
    "metrics.png": rb"\x89PNG.{0,200}Matplotlib",
    "tensorboard/events.out.tfevents.*": rb".{0,64}brain\.Event",
    "checkpoints/checkpoint_*_*.pt": rb"PK|\0|\Z",
    **dict.fromkeys(("wandb.log", "mlflow.log"), rb"\Z|wandb: |Traceback |.{0,40} mlflow\."),
}
LAST_WRITTEN = {
    "README.md": CARD,
    ".origin": rb'\["',
    **dict.fromkeys(("model.safetensors", "adapter_model.safetensors"), rb'.{8}\{"'),
}
# A folder of several files is known by one of them.
GROUPS = {
    "model/README.md": (rb"---\n.*cloud-agents", [f"model/{name}" for name in EXPORTED]),
    "adapter/README.md": (rb"---\n.*cloud-agents", [f"adapter/{name}" for name in EXPORTED]),
    "base/.origin": (rb'\["', [f"base/{name}" for name in (".origin", *EXPORTED)]),
    "database/connection.json": (rb'\{\s*"format": ?[12],\s*"url"', ["database"]),
    "database/couchdb.lock": (rb"\Z", ["database"]),
    f"{TERMS}/on-the-pool": (rb"\Z", [TERMS]),
    IDENTITY: (rb'\{"format":1,"run_id"', [TERMS]),
}


def released_files(root: Path) -> dict[Path, bool]:
    """Return what a release wrote under `root`, and whether each is a file that grows."""
    is_run = _begins(root / IDENTITY, GROUPS[IDENTITY][0])
    forms = ANYWHERE | (IN_A_RUN if is_run else {})
    found = [path for name in forms for path in root.glob(name) if _begins(path, forms[name])]
    for known_by, (form, names) in GROUPS.items():
        is_model = known_by.endswith("README.md")
        if _begins(root / known_by, form) and (is_run or not is_model):
            found += _unedited([root / name for name in names if (root / name).exists()])
    return {path: path.suffix in GROWING for path in found}


def released_gguf(folder: Path, run_name: str) -> list[Path]:
    """Return the two files of a release's GGUF export, if it is that of a run with this name."""
    name, model, text = run_name.encode(), folder / "model.gguf", folder / "Modelfile"
    named = rb"GGUF.{0,99}general\.name.{4}" + re.escape(len(name).to_bytes(8, "little") + name)
    return [model, text] if _begins(model, named) and _begins(text, MODELFILE) else []


def _unedited(paths: list[Path]) -> list[Path]:
    """Return the folders, the files whose form shows that they are ours, and those no newer."""
    forms = {path: LAST_WRITTEN[path.name] for path in paths if path.name in LAST_WRITTEN}
    sure = [path for path in paths if path.is_dir() or _begins(path, forms.get(path, rb"(?!)"))]
    ended = max((path.stat().st_mtime for path in sure), default=0) + WRITING_SECONDS
    return sure + [path for path in paths if path not in forms and path.stat().st_mtime <= ended]


def _begins(path: Path, form: bytes) -> bool:
    with suppress(OSError):
        if path.is_file():
            with path.open("rb") as file:
                return bool(re.match(form, file.read(READ_BYTES), re.DOTALL))
    return False
