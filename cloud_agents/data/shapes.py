"""Recognises from a row's column names which of them hold the text to train on."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import yaml

from cloud_agents.config import Columns
from cloud_agents.errors import ConfigError, DataError
from cloud_agents.text import normalise

_KNOWN = (
    {"text": "text"},
    {"prompt": "prompt", "completion": "completion"},
    {"prompt": "question", "completion": "answer"},
    {"prompt": "instruction", "completion": "output"},
    {"messages": "messages"},
    {"messages": "conversations"},
)


@dataclass(frozen=True)
class Shape:
    """This is the column for each part of an example, spelt as the file spells it."""

    text: str | None = None
    prompt: str | None = None
    completion: str | None = None
    messages: str | None = None
    system: str | None = None
    input: str | None = None


def fold(name: str) -> str:
    """Return a column's name without the case and spacing that people vary."""
    return re.sub(r"[\s_\ufeff-]+", " ", normalise(name)).strip().casefold()


class Shapes:
    """A run accepts these shapes: the one that `columns` names, or else the known ones."""

    def __init__(self, columns: Columns) -> None:
        self._named: dict[str, str] = columns.model_dump(exclude_none=True)
        self._accepted = [
            known | self._named for known in _KNOWN if self._named.keys() <= known.keys()
        ]
        if not self._accepted:
            raise ConfigError(
                f"columns names {' and '.join(self._named)}, which do not go together. "
                "Name text, or messages, or prompt and completion."
            )

    def is_header(self, names: Sequence[str]) -> bool:
        return bool(self._matches(names))

    def recognise(self, names: Sequence[str], source: str) -> Shape:
        matches = self._matches(names)
        if not matches:
            raise self._unrecognised(names, source)
        if len(matches) > 1:
            choices = "  or  ".join(
                _setting({part: _find(name, names, source) or name for part, name in match.items()})
                for match in matches
            )
            raise DataError(
                f"{source} can be read in more than one way. Its columns are {_listed(names)}.\n"
                f"Choose in the config:  {choices}"
            )
        wanted = matches[0]
        used = {fold(name) for name in wanted.values()}
        extras = ["system"] if "text" not in wanted else []
        if fold(wanted.get("prompt", "")) == "instruction":
            extras.append("input")
        wanted = wanted | {extra: extra for extra in extras if extra not in used}
        return Shape(**{part: _find(name, names, source) for part, name in wanted.items()})

    def _matches(self, names: Sequence[str]) -> list[dict[str, str]]:
        present = {fold(name) for name in names}
        matches = []
        for shape in self._accepted:
            if shape not in matches and all(fold(name) in present for name in shape.values()):
                matches.append(shape)
        return matches

    def _unrecognised(self, names: Sequence[str], source: str) -> DataError:
        present = {fold(name) for name in names}
        usual = [*self._accepted[1:], self._accepted[0]] if names[1:] else self._accepted
        nearest = max(usual, key=lambda shape: sum(fold(n) in present for n in shape.values()))
        missing = next(name for name in nearest.values() if fold(name) not in present)
        taken = {fold(name) for name in nearest.values()}
        spare = iter([name.strip() for name in names if fold(name) not in taken])
        example = {
            part: name if fold(name) in present else next(spare, "NAME")
            for part, name in nearest.items()
        }
        return DataError(
            f'{source} has no column "{missing}". Its columns are {_listed(names)}.\n'
            f"Name them in the config:  {_setting(example)}"
        )


def _find(wanted: str, names: Sequence[str], source: str) -> str | None:
    found = [name for name in names if fold(name) == fold(wanted)]
    if len(found) > 1:
        raise DataError(
            f'{source} has more than one column "{wanted}". Its columns are {_listed(names)}. '
            "Rename or remove one."
        )
    return found[0] if found else None


def _listed(names: Sequence[str]) -> str:
    quoted = [f'"{name.strip()[:60]}"' for name in names[:40]] or ["none"]
    return " and ".join(filter(None, [", ".join(quoted[:-1]), quoted[-1]]))


def _setting(shape: dict[str, str]) -> str:
    flow = yaml.safe_dump(
        shape, default_flow_style=True, sort_keys=False, allow_unicode=True, width=1000
    )
    return f"columns: {flow.strip()}"
