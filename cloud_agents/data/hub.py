"""Data sets of the `datasets` library, on the Hub or in a folder."""

import hashlib
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple, Self

from cloud_agents.data.files import stamp_of
from cloud_agents.data.readers.record import Reading, Record, arrow_record
from cloud_agents.errors import ConfigError

_NAME = re.compile(r"(?s)(?P<path>.+?)(?::(?P<subset>[\w.-]+))?(?:@(?P<split>[\w.\[\]:%+-]+))?")
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_SAVED_MARKERS = ("dataset_dict.json", "state.json")
_CARD = re.compile(rb"(?ms)\A---\s.*?^(configs|dataset_info):")


class DatasetName(NamedTuple):
    """This is `owner/name:subset@split`, where a folder may stand for `owner/name`."""

    path: str
    subset: str | None
    split: str | None

    @classmethod
    def parse(cls, text: str) -> Self | None:
        if not (match := _NAME.fullmatch(text)):
            return None
        folder = Path(match["path"])
        if _is_saved(folder) or _has_card(folder):
            return cls(*match.groups())
        # data/typo is far more likely a wrong path than a data set of the Hub's user "data".
        is_remote = _HUB_ID.fullmatch(match["path"]) and not folder.parent.exists()
        return cls(*match.groups()) if is_remote else None


class HubDataset:
    def __init__(self, text: str, name: DatasetName, splits: tuple[str, ...]) -> None:
        """`splits` are those to look for, best first, if the name has none."""
        self.name = text
        self._rows = _load(text, name, splits)
        self._split = name.split
        self._files = [Path(entry["filename"]) for entry in self._rows.cache_files]
        self.size = sum(path.stat().st_size for path in self._files)
        self.position = 0

    def stamp(self) -> object:
        return [stamp_of(path) for path in self._files]

    def fingerprint(self) -> str:
        digests = []
        for path in self._files:
            with path.open("rb") as raw:
                digests.append(hashlib.file_digest(raw, "sha256").hexdigest())
        # A slice such as train[:100] has the files of the whole split.
        return f"dataset:{self._split}:{','.join(digests)}"

    def records(self, reading: Reading) -> Iterator[Record]:
        for number, cells in enumerate(self._rows.with_format("arrow"), start=1):
            self.position = self.size * number // len(self._rows)
            yield arrow_record(number, cells.to_pylist()[0])


def _is_saved(folder: Path) -> bool:
    return any((folder / marker).is_file() for marker in _SAVED_MARKERS)


def _has_card(folder: Path) -> bool:
    card = folder / "README.md"
    return card.is_file() and bool(_CARD.match(card.read_bytes()))


def _load(text: str, name: DatasetName, splits: tuple[str, ...]) -> Any:
    try:
        import datasets
    except ImportError:
        raise ConfigError(
            f"{text} is not a data file here. To load it as a data set, "
            "run  pip install 'cloud-agents[datasets]'"
        ) from None
    try:
        if _is_saved(Path(name.path)):
            loaded = datasets.load_from_disk(name.path)
        else:
            loaded = datasets.load_dataset(name.path, name.subset, split=name.split)
    # It passes on whatever the Hub client and the readers of each format raise.
    except Exception as error:
        raise ConfigError(
            f"{text} is not a data file here, and does not load as a data set. Check the path, "
            f"or write it as owner/name:subset@split. ({error})"
        ) from error
    if not isinstance(loaded, dict):
        return loaded
    for split in (name.split,) if name.split else splits:
        if split in loaded:
            return loaded[split]
    raise ConfigError(
        f"{text} has no split called {name.split or ' or '.join(splits)}. "
        f"Its splits are {', '.join(loaded)}. Name one:  {name.path}@SPLIT"
    )
