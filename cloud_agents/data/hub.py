"""Data sets of the `datasets` library, on the Hub or in a folder."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from cloud_agents.data.files import sha256_of, stamp_of
from cloud_agents.data.readers.record import RawRow, ReadContext, arrow_record
from cloud_agents.errors import ConfigError

_NAME = re.compile(r"(?s)(.+?)(?::([\w.-]+))?(?:@([\w.\[\]:%+-]+))?")
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_SAVED_MARKERS = ("dataset_dict.json", "state.json")
_CARD = re.compile(rb"(?ms)\A---\s.*?^(configs|dataset_info):")


def find_dataset(name: str, splits: tuple[str, ...]) -> "HubDataset | None":
    """Load `owner/name:subset@split`, where a folder may stand for `owner/name`.

    `splits` are those to look for, best first, if the name has none.
    """
    if not (match := _NAME.fullmatch(name)):
        return None
    path, subset, split = match.groups()
    folder = Path(path)
    # data/typo is far more likely a wrong path than a data set of the Hub's user "data".
    is_remote = _HUB_ID.fullmatch(path) and not folder.parent.exists()
    if not (_is_saved(folder) or _has_card(folder) or is_remote):
        return None
    loaded = _load(name, path, subset, split)
    if not isinstance(loaded, dict):
        return HubDataset(name, loaded, split)
    wanted = (split,) if split else splits
    for each in wanted:
        if each in loaded:
            return HubDataset(name, loaded[each], split)
    raise ConfigError(
        f"{name} has no split called {' or '.join(wanted)}. "
        f"Its splits are {', '.join(loaded)}. Name one:  {path}@SPLIT"
    )


class HubDataset:
    def __init__(self, name: str, rows: Any, split: str | None) -> None:
        self.name, self._rows, self._split = name, rows, split
        self._files = [Path(entry["filename"]) for entry in self._rows.cache_files]
        self.size = sum(path.stat().st_size for path in self._files)
        self.position = 0

    def stamp(self) -> object:
        return [stamp_of(path) for path in self._files]

    def fingerprint(self) -> str:
        # A slice such as train[:100] has the files of the whole split.
        return f"dataset:{self._split}:{','.join(map(sha256_of, self._files))}"

    def records(self, reading: ReadContext) -> Iterator[RawRow]:
        for number, cells in enumerate(self._rows.with_format("arrow"), start=1):
            self.position = self.size * number // len(self._rows)
            yield arrow_record(number, cells.to_pylist()[0])


def _is_saved(folder: Path) -> bool:
    return any((folder / marker).is_file() for marker in _SAVED_MARKERS)


def _has_card(folder: Path) -> bool:
    card = folder / "README.md"
    return card.is_file() and bool(_CARD.match(card.read_bytes()))


def _load(name: str, path: str, subset: str | None, split: str | None) -> Any:
    try:
        import datasets
    except ImportError:
        raise ConfigError(
            f"{name} is not a data file here. To load it as a data set, "
            "run  pip install 'cloud-agents[datasets]'"
        ) from None
    try:
        if _is_saved(Path(path)):
            return datasets.load_from_disk(path)
        return datasets.load_dataset(path, subset, split=split)
    # It passes on whatever the Hub client and the readers of each format raise.
    except Exception as error:
        raise ConfigError(
            f"{name} is not a data file here, and does not load as a data set. Check the path, "
            f"or write it as owner/name:subset@split. ({error})"
        ) from error
