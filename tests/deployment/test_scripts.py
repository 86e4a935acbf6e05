"""The files that put an agent on a machine."""

import os
import re
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest
import yaml
from ray.autoscaler._private.util import prepare_config, validate_config

from cloud_agents.cli.parser import build_parser
from tests.support.programs import program

ROOT = Path(__file__).parents[2]
SCRIPTS = [".ci/run", "scripts/*", "docker/with-password", "docker/pool-env", "agents/join"]


def test_the_shell_scripts_pass_shellcheck():
    paths = [path for pattern in [*SCRIPTS, "agents/*.sbatch"] for path in ROOT.glob(pattern)]
    subprocess.run([program("shellcheck"), *paths], check=True)


@pytest.mark.parametrize(
    "name", ["cloud-agents.service", "slurm.sbatch", "ray-cluster.yaml", "join.ipynb"]
)
def test_the_commands_in_them_are_ones_that_we_have(name):
    text = (ROOT / "agents" / name).read_text()
    commands = re.findall(r"(?:bin/cloud-agents|cloud_agents\.cli) ([^'\n]*)", text)
    assert commands
    for line in commands:
        build_parser()[0].parse_args(shlex.split(line.rstrip('"') if "ipynb" in name else line))


def test_the_cluster_file_fits_rays_schema():
    cluster = prepare_config(yaml.safe_load((ROOT / "agents/ray-cluster.yaml").read_text()))
    validate_config(cluster)
    assert cluster["max_workers"] == len(cluster["provider"]["worker_ips"])


def test_join_installs_and_keeps_the_token_out_of_the_agents_arguments(tmp_path):
    for name in ("scripts/install", ".venv/bin/cloud-agents"):
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_text('#!/bin/sh\necho "${0##*/}" "$@" "<$CLOUD_AGENTS_JOIN>"\n')
        (tmp_path / name).chmod(0o700)
    join = shutil.copytree(ROOT / "agents", tmp_path / "agents") / "join"
    printed = subprocess.check_output([join, "ca1.abc", "--name", "a b"], text=True)
    assert printed == "install <ca1.abc>\ncloud-agents agent --name a b <ca1.abc>\n"
    assert subprocess.run([join, "--name", "a"], env={"PATH": os.defpath}).returncode == 2
