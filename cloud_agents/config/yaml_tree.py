"""Parses YAML within limits, and leaves the meaning of each bare word to the setting it is for.

No message quotes the text or PyYAML's account of it, since either may hold a password.
"""

import re

import yaml

from cloud_agents.errors import ConfigError

MAX_VALUES = 10_000
MAX_DEPTH = 16

_MERGE = "tag:yaml.org,2002:merge"
_STANDARD_TAG = re.compile(r"tag:yaml.org,2002:(str|int|float|bool|seq|map)")


class UnquotedText(str):
    """Unquoted text. `007` is a name or a number, depending on the setting."""


class Section(dict[str, object]):
    """This is a YAML mapping that knows the line of each key."""

    def __init__(self) -> None:
        super().__init__()
        self.lines: dict[str, int] = {}


def parse_yaml(text: str, origin: str) -> object:
    """The document as sections, lists and strings; None if it is empty."""
    try:
        _check_events(text, origin)
        root = yaml.compose(text, Loader=yaml.SafeLoader)
    except (yaml.YAMLError, ValueError, OverflowError) as error:
        raise _syntax_error(text, origin, error) from None
    return None if root is None else _Builder(origin).build(root, depth=0)


def key_for_display(key: str) -> str:
    """A key without what follows it, which in `password:secret` is the value."""
    return re.split(r"[:=\s]", key.strip(), maxsplit=1)[0][:60]


def _check_events(text: str, origin: str) -> None:
    """PyYAML composes by recursion and drops tags, so both are looked at beforehand."""
    depth = 0
    for event in yaml.parse(text, Loader=yaml.SafeLoader):
        depth += isinstance(event, yaml.CollectionStartEvent)
        depth -= isinstance(event, yaml.CollectionEndEvent)
        if depth > MAX_DEPTH:
            raise _too_deep(origin)
        tag = getattr(event, "tag", None)
        if tag and event.start_mark and not _STANDARD_TAG.fullmatch(tag):
            raise ConfigError(
                f"{origin}, line {event.start_mark.line + 1}: a value begins with !, "
                "which makes it a YAML tag. Put it in single quotes."
            )


class _Builder:
    def __init__(self, origin: str) -> None:
        self._origin = origin
        self._values = 0

    def build(self, node: yaml.Node, depth: int) -> object:
        self._values += 1
        if self._values > MAX_VALUES:
            raise ConfigError(
                f"{self._origin} has more than {MAX_VALUES:,} values once its aliases are "
                "expanded. Remove the aliases, and name many files with a pattern."
            )
        if depth > MAX_DEPTH:
            raise _too_deep(self._origin)
        if isinstance(node, yaml.MappingNode):
            return self._section(node, depth)
        if isinstance(node, yaml.ScalarNode):
            return node.value if node.style else UnquotedText(node.value)
        return [self.build(item, depth + 1) for item in node.value]

    def _section(self, node: yaml.MappingNode, depth: int) -> Section:
        section, inherited = Section(), []
        for key_node, value_node in node.value:
            key, line = key_node.value, key_node.start_mark.line + 1
            where = f"{self._origin}, line {line}"
            value = self.build(value_node, depth + 1)
            if not isinstance(key, str):
                raise ConfigError(f"{where}: a key must be a name. Write  name: value")
            if key in section:
                raise ConfigError(
                    f"{where}: {key_for_display(key)} is given twice, "
                    f"also on line {section.lines[key]}. Remove one."
                )
            if key_node.tag == _MERGE and isinstance(value, Section):
                inherited.append(value)
            else:
                section[key], section.lines[key] = value, line
        for parent in inherited:
            for key in parent:
                section.setdefault(key, parent[key])
                section.lines.setdefault(key, parent.lines[key])
        return section


def _too_deep(origin: str) -> ConfigError:
    return ConfigError(f"{origin} is nested more than {MAX_DEPTH} levels deep. Flatten it.")


def _syntax_error(text: str, origin: str, error: Exception) -> ConfigError:
    lines = text.split("\n")
    marks = [getattr(error, name, None) for name in ("context_mark", "problem_mark")]
    # The start of an enclosing block says nothing; that of an unclosed quote or bracket does.
    if "block" in (getattr(error, "context", None) or ""):
        marks = marks[1:]
    index = next(
        (mark.line for mark in marks if mark), text.count("\n", 0, getattr(error, "position", 0))
    )
    line = lines[min(index, len(lines) - 1)]
    if "\t" in line:
        remedy = "Use spaces in place of the tab."
    elif "```" in text:
        remedy = "Remove the ``` lines around the settings."
    elif "\\" in line:
        remedy = "Put a path with backslashes in single quotes."
    else:
        remedy = (
            "Check the indentation, the space after each colon, and that brackets and quotes "
            "are closed. Put a value with special characters in single quotes."
        )
    return ConfigError(f"{origin}, line {index + 1}: this is not valid YAML. {remedy}")
