"""The files that put an agent on a machine."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from ray.autoscaler._private.util import prepare_config, validate_config

from cloud_agents.cli.parser import build_parser
from cloud_agents.device_check.checks import CHECKS
from tests.support.programs import program

ROOT = Path(__file__).parents[2]
SCRIPTS = [".ci/run", "scripts/*", "docker/with-password", "docker/pool-env", "agents/join"]


def test_the_shell_scripts_pass_shellcheck():
    paths = [path for pattern in [*SCRIPTS, "agents/*.sbatch"] for path in ROOT.glob(pattern)]
    subprocess.run([program("shellcheck"), *paths], check=True)


@pytest.mark.parametrize(
    "name",
    [
        "cloud-agents.service",
        "cloud-agents-pool.service",
        "slurm.sbatch",
        "ray-cluster.yaml",
        "join.ipynb",
    ],
)
def test_the_commands_in_them_are_ones_that_we_have(name):
    text = (ROOT / "agents" / name).read_text()
    commands = re.findall(r"(?:bin/cloud-agents|cloud_agents\.cli) ([^'\n]*)", text)
    assert commands
    for line in commands:
        build_parser()[0].parse_args(shlex.split(line.rstrip('"') if "ipynb" in name else line))


def test_the_service_has_root_make_the_gpus_device_files():
    unit = (ROOT / "agents/cloud-agents.service").read_text()
    before = [line.split() for line in re.findall(r"^ExecStartPre=(.*)", unit, re.MULTILINE)]
    assert [words[0] for words in before] == ["-+nvidia-smi", "-+nvidia-modprobe"]
    assert "--unified-memory" in before[1]


@pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="this machine has no systemd")
@pytest.mark.parametrize("name", ["cloud-agents.service", "cloud-agents-pool.service"])
def test_systemd_accepts_the_services_on_a_machine_with_or_without_a_gpu(tmp_path, name):
    unit = (ROOT / "agents" / name).read_text()
    (path := tmp_path / name).write_text(
        re.sub(r"(?<==)\S*/bin/cloud-agents", sys.executable, unit)
    )
    ended = subprocess.run(["systemd-analyze", "verify", path], capture_output=True, text=True)
    assert (ended.returncode, name in ended.stderr) == (0, False), ended.stderr


def test_the_cluster_file_fits_rays_schema():
    cluster = prepare_config(yaml.safe_load((ROOT / "agents/ray-cluster.yaml").read_text()))
    validate_config(cluster)
    assert cluster["max_workers"] == len(cluster["provider"]["worker_ips"])


def install(folder, programs):
    """Runs scripts/install in a folder whose programs are these scripts, and returns its output."""
    shutil.copytree(ROOT / "scripts", folder / "scripts")
    for name in ("setup.py", "constraints.txt"):
        shutil.copy(ROOT / name, folder)
    for name, script in programs.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(f"#!/bin/sh\n{script}\n")
        (folder / name).chmod(0o700)
    path = {"PATH": f"{folder / 'bin'}{os.pathsep}{os.defpath}"}
    ended = subprocess.run(folder / "scripts/install", env=path, capture_output=True, text=True)
    return ended.stdout + ended.stderr


@pytest.mark.parametrize(
    ("machine", "release", "message"),
    [("x86_64", "15.1", "Intel Mac"), ("arm64", "13.6", "macOS 14")],
)
def test_install_names_a_mac_that_has_no_torch(tmp_path, machine, release, message):
    uname = f'[ "$1" = -s ] && echo Darwin || echo {machine}'
    assert message in install(tmp_path, {"bin/uname": uname, "bin/sw_vers": f"echo {release}"})


def test_install_passes_over_a_python_that_is_too_new(tmp_path):
    as_315 = f'exec {sys.executable} -c "import sys; sys.version_info = (3, 15); $2"'
    chosen = '[ "$1" = -c ] || { echo chosen; exit 1; }'
    assert "chosen" in install(tmp_path, {"bin/python3": as_315, "bin/python3.14": chosen})


@pytest.mark.parametrize("works", [True, False])
def test_install_keeps_a_torch_that_works(tmp_path, works):
    programs = {".venv/bin/pip": 'echo "$@"', ".venv/bin/python": str(works).lower()}
    assert ("torch==" in install(tmp_path, programs)) != works
    assert "torch==" not in (tmp_path / ".venv/constraints.txt").read_text()


def test_an_install_with_extras_needs_no_second_one_without(tmp_path):
    install(tmp_path, {".venv/bin/pip": "true", ".venv/bin/python": "true"})
    (tmp_path / ".venv/installed").rename(tmp_path / ".venv/installed-gguf")
    for extras, installs in (("", False), ("gguf", False), ("nf4", True)):
        said = subprocess.run([tmp_path / "scripts/install", extras], capture_output=True).stderr
        assert (b"Installing" in said) == installs


def test_a_checkout_on_windows_has_unix_line_ends(tmp_path):
    for name in (".gitattributes", "docker/with-password"):
        shutil.copy(ROOT / name, tmp_path)
    for words in ("init -q", "add .", "-c core.autocrlf=true checkout-index -a --prefix=out/"):
        subprocess.run(["git", *words.split()], cwd=tmp_path, check=True)
    assert b"\r" not in (tmp_path / "out/with-password").read_bytes()


def test_check_device_passes_on_a_cpu_and_writes_its_report():
    command = [ROOT / "scripts/check-device", "--device", "cpu"]
    ended = subprocess.run(
        command, env=os.environ | {"PYTHON": sys.executable}, capture_output=True, text=True
    )
    results = dict(re.findall(r"^\| ([\w-]+) \| (\w+) \|", ended.stdout, re.MULTILINE)[1:])
    measured = dict.fromkeys([name for name in CHECKS if "speed" in name], "measured")
    assert results == dict.fromkeys(CHECKS, "ok") | measured, ended.stdout
    report = json.loads(Path("check-device.json").read_text())
    assert {name: each["result"] for name, each in report["checks"].items()} == results


def test_check_device_leaves_a_file_that_is_not_its_report():
    Path("check-device.json").write_text("{}")
    environment = os.environ | {"PYTHON": sys.executable}
    ended = subprocess.run([ROOT / "scripts/check-device"], env=environment, capture_output=True)
    assert (ended.returncode, Path("check-device.json").read_text()) == (2, "{}")


def test_join_installs_and_keeps_the_token_out_of_the_agents_arguments(tmp_path):
    for name in ("scripts/install", ".venv/bin/cloud-agents"):
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_text('#!/bin/sh\necho "${0##*/}" "$@" "<$CLOUD_AGENTS_JOIN>"\n')
        (tmp_path / name).chmod(0o700)
    join = shutil.copytree(ROOT / "agents", tmp_path / "agents") / "join"
    printed = subprocess.check_output([join, "ca1.abc", "--name", "a b"], text=True)
    assert printed == "install <ca1.abc>\ncloud-agents agent --name a b <ca1.abc>\n"
    assert subprocess.run([join, "--name", "a"], env={"PATH": os.defpath}).returncode == 2
