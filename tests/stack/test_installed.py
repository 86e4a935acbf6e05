"""The package as pip builds it, outside the checkout."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

from tests.support.samples import save_model

ROOT = Path(__file__).parents[2]
PIP = (sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check")


def files_in(folder):
    found = (path for path in Path(folder).rglob("*") if "__pycache__" not in path.parts)
    return {path.relative_to(folder) for path in found if path.is_file()}


def test_a_wheel_from_a_git_url_has_every_file_and_trains(tmp_path, spawn):
    compiled = shutil.ignore_patterns("__pycache__")  # Other tests write there meanwhile.
    shutil.copytree(ROOT / "cloud_agents", "source/cloud_agents", ignore=compiled)
    for name in ("setup.py", "pyproject.toml", ".gitignore"):
        shutil.copy(ROOT / name, "source")
    git = ["git", "-C", "source", "-c", "user.name=test", "-c", "user.email=test@localhost"]
    for words in (["init"], ["add", "."], ["commit", "--message", "All"]):
        subprocess.run([*git, *words], check=True, capture_output=True)
    subprocess.run([*PIP, "wheel", "--no-deps", f"git+file://{tmp_path}/source"], check=True)
    (wheel,) = tmp_path.glob("cloud_agents-*.whl")
    subprocess.run([*PIP, "install", "--no-deps", "--target", "site", wheel], check=True)
    assert files_in("site/cloud_agents") == files_in(ROOT / "cloud_agents")

    program, env = [tmp_path / "site/bin/cloud-agents"], {"PYTHONPATH": str(tmp_path / "site")}
    subprocess.run([*program, "init"], check=True, env=os.environ | env)
    small = [f"model_id={save_model(tmp_path / 'base')}", "max_steps=1", "agents=1"]
    run = spawn("train", "--config", "train.yaml", *small, command=program, env=os.environ | env)
    assert run.process.wait(240) == 0, run.log
    assert list(tmp_path.glob("runs/*/model/model.safetensors"))
