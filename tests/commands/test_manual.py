"""The commands in the manual are run as they stand, on a tiny model in the test's pool."""

import io
import re
import shlex
import shutil
from functools import partial
from pathlib import Path

import openpyxl
import pytest

import cloud_agents
from cloud_agents.cli.arguments import agent_options
from cloud_agents.cli.parser import build_parser
from cloud_agents.pool.address import Address
from tests.support.lab import wait_until
from tests.support.samples import save_model, save_tokenizer

ROOT = Path(__file__).parents[2]
PROGRAM = re.compile(r"^(?:\./scripts/(train)|(?:\.venv/bin/)?cloud-agents )(.*)", re.MULTILINE)
PAGES = [
    page
    for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))
    if PROGRAM.search(page.read_text())
]


def commands_in(page):
    for script, rest in PROGRAM.findall(page.read_text()):
        words = shlex.split(script + rest, comments=True)
        needs_config = script and "--config" not in words
        yield [*words, "--config", "config/train.yaml"] if needs_config else words


def write_sheet(path, header):
    book = openpyxl.Workbook()
    for row in [header, *([f"Is {n} even?", str(n % 2 == 0)] for n in range(24))]:
        book.active.append(row)
    book.save(path)


@pytest.fixture
def files_of_the_reader(monkeypatch):
    save_tokenizer(save_model(Path("base"), vocab_size=258, eos_token_id=257))
    monkeypatch.setenv("CLOUD_AGENTS_HOME", "home")
    monkeypatch.setattr("sys.stdin", io.StringIO("Hello\n"))
    Path("prompts.txt").write_text("Hello\n")
    shutil.copytree(ROOT / "config", "config")
    for name in ("faq.xlsx", "my-rows.xlsx"):
        write_sheet(name, ["question", "answer"])
    Path("my-book.txt").write_text("All work and no play. " * 200)
    Path("faq.yaml").write_text((ROOT / "config/chat.yaml").read_text() + "data: faq.xlsx\n")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_commands_work_in_its_order(page, lab, command, files_of_the_reader):
    lab.add_agent()
    wait_until(lambda: lab.client.get_agents()[0])
    pool = [f"{k}={v}" for k, v in lab.settings.items() if k.startswith(("couchdb_", "tensor_"))]
    small = ["max_steps=2", "show_answers=0", "lease_seconds=1", "open_to_lan=false"]
    small += ["max_eval_examples=2", "max_new_tokens=2", "max_length=1024"]
    for name, *words in commands_in(page):
        arguments = build_parser()[1][name].parse_intermixed_args(words)
        if name in ("init", "runs", "pause", "resume"):
            ended = command(name, *words)
            assert ended.status == 0, ended.err
        elif name == "pool":  # tests/stack starts it.
            assert Address(listen=arguments.listen, url=arguments.url).hosts()
        elif name in ("agent", "launch"):  # These never end. tests/stack starts them.
            assert agent_options(arguments).threads > 0
        elif name == "dashboard":  # tests/reporting starts it.
            assert not arguments.overrides
        elif name == "gateway":  # tests/gateway starts it.
            assert arguments.couchdb and arguments.folder
        else:
            scratch = (
                "architecture" in Path(arguments.config or ROOT / "config/train.yaml").read_text()
            )
            has_own = scratch or any(word.startswith("model_id=") for word in words)
            model = [] if has_own else ["model_id=base"]
            model += ["distill.teacher=base"] if page.name == "distill.md" else []
            ended = command(name, *(w for w in words if w != "--watch"), *pool, *small, *model)
            assert ended.status == 0, ended.err


def test_the_python_page_runs(lab, base_model, monkeypatch):
    lab.add_agent()
    pool = {k: v for k, v in lab.settings.items() if k.startswith(("couchdb_", "tensor_"))}
    small = partial(cloud_agents.train, **pool, model_id=base_model, max_steps=2)
    monkeypatch.setattr(cloud_agents, "train", small)
    exec(re.findall(r"(?s)```python\n(.*?)```", (ROOT / "docs/python.md").read_text())[0], {})
    assert Path("counting-model/model.safetensors").exists()
