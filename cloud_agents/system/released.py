"""The migration of folders that 0.1.0 and 0.2.0 left, which have no record of our files.

A file there is ours if it has both a name and a form that those releases gave it.
"""

import re
from contextlib import suppress
from pathlib import Path

from cloud_agents.system.files import EXPORTED, IDENTITY, TERMS

READ_BYTES = 2**16
GROWING = (".jsonl", ".log")
PAGE = rb'<!doctype html>\n<html lang="en">\n.{0,400}<link rel="icon" href="data:,">\n<title>'
CARD = rb"---\n.*# A language model trained with Cloud Agents\n\n[^\n]*\n\n```json\n[^`]*```\n\Z"
LINE = rb'\Z|\{"step": \d+, "(%s)": '
FAILURE = (
    rb"(the function |training diverged|no agent |no two of |Ray |the agent |the holders have"
    rb"|\S+ failed \d+ times|[^\n]* holds a run |a coordinator of another pool)"
)
MODELFILE = rb'FROM \./model\.gguf\nTEMPLATE """.*"""\nPARAMETER repeat_penalty 1\n[^\n]*\d\n\Z'
HASH = "[0-9a-f]" * 64

# Each table has patterns of paths, and how their content begins.
ANYWHERE = {
    "comparison.html": PAGE + b"Runs</title>",
    "train.log": rb".*(The rows have|Waiting for|The report is at|Checking all \d+ runs|error: )",
    "evaluations/step-*.yaml": rb"- row: ",
    "failure.txt": FAILURE,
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
    "report.html": PAGE,
    "metrics.png": rb"\x89PNG.{0,200}Matplotlib",
    "tensorboard/events.out.tfevents.*": rb".{0,64}brain\.Event",
    "checkpoints/checkpoint_*_*.pt": rb"PK|\0|\Z",
    **dict.fromkeys(("wandb.log", "mlflow.log"), rb"\Z|wandb: |Traceback |.{0,40} mlflow\."),
}
# A folder of several files is known by one of them.
GROUPS = {
    "model/README.md": (rb"---\n.*cloud-agents", [f"model/{name}" for name in EXPORTED]),
    "adapter/README.md": (rb"---\n.*cloud-agents", [f"adapter/{name}" for name in EXPORTED]),
    "base/.origin": (rb'\["', [f"base/{name}" for name in (".origin", *EXPORTED)]),
    "Modelfile": (MODELFILE, ["Modelfile", "model.gguf"]),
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
            found += [root / name for name in names if (root / name).exists()]
    # People write in a model card.
    found = [path for path in found if path.name != "README.md" or _begins(path, CARD)]
    return {path: path.suffix in GROWING for path in found}


def _begins(path: Path, form: bytes) -> bool:
    with suppress(OSError):
        if path.is_file():
            with path.open("rb") as file:
                return bool(re.match(form, file.read(READ_BYTES), re.DOTALL))
    return False
