"""The manual says what the code does."""

import re
from pathlib import Path

import pytest
import yaml

from cloud_agents import __version__
from cloud_agents.cli.parser import build_parser
from cloud_agents.config import Settings, load_settings
from cloud_agents.config.schema import (
    Columns,
    Distill,
    Dpo,
    Grpo,
    Local,
    Lora,
    MultiTokenPrediction,
)

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
GROUPS = {
    "": Settings,
    "lora.": Lora,
    "columns.": Columns,
    "local.": Local,
    "dpo.": Dpo,
    "grpo.": Grpo,
    "distill.": Distill,
    "multi_token_prediction.": MultiTokenPrediction,
}


def test_the_settings_page_has_every_setting_with_its_default():
    text = (ROOT / "docs/settings.md").read_text().partition("## Names from")[0]
    documented = dict(re.findall(r"^\| `([\w.]+)` \| (?:`(.*?)` )?\|", text, re.MULTILINE))
    defaults = {
        prefix + name: field.default
        for prefix, group in GROUPS.items()
        for name, field in group.model_fields.items()
        if name not in ("columns", "local", "dpo", "grpo", "distill")
    }
    assert documented.keys() == defaults.keys()
    for key, default in defaults.items():
        written = documented[key]
        if isinstance(default, float):
            assert float(written) == default, key
        else:
            assert written.lower() == ("" if default is None else str(default).lower()), key


def test_the_changelog_has_this_version():
    assert f"\n## {__version__}\n" in (ROOT / "CHANGELOG.md").read_text()


def test_the_commands_page_has_every_command_and_only_real_flags():
    text = (ROOT / "docs/commands.md").read_text()
    for name, parser in build_parser()[1].items():
        usage, *_ = re.findall(rf"(?:^\| |`, )`{name}\b([^`]*)`", text, re.MULTILINE)
        assert all(flag in parser.format_help() for flag in re.findall(r"--[\w-]+", usage))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            spelt = (re.sub(r"[^\w -]", "", heading.lower()) for heading in headings)
            assert anchor in [heading.replace(" ", "-") for heading in spelt]


@pytest.mark.parametrize("recipe", sorted(ROOT.glob("config/*.yaml")), ids=lambda path: path.name)
def test_every_recipe_loads(recipe):
    assert load_settings(recipe).model_fields_set >= yaml.safe_load(recipe.read_text()).keys()
