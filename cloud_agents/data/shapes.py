"""Recognises from a row's column names which of them hold the text to train on."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import yaml

from cloud_agents.config import Columns, Settings
from cloud_agents.config.objectives import ExampleKind
from cloud_agents.config.prompt_template import PromptTemplate
from cloud_agents.data.cells import fold
from cloud_agents.errors import ColumnsError, DataError

Shape = dict[str, str]
"""The column for each part of an example. The tables below name all the parts."""

_USUAL: list[Shape] = [
    {"text": "text"},
    {"prompt": "prompt", "completion": "completion"},
    {"prompt": "question", "completion": "answer"},
    {"prompt": "instruction", "completion": "output"},
    {"messages": "messages"},
    {"messages": "conversations"},
]
_PROMPTS = ("prompt", "question", "instruction", "query", "problem", "input")
_ANSWERS = ("completion", "answer", "output", "response", "solution")
_CHATS = ("messages", "conversations", "conversation")
_PAIR = {"chosen": "chosen", "rejected": "rejected"}


def _shapes_by_priority(
    example: ExampleKind, has_labels: bool, has_template: bool
) -> list[list[Shape]]:
    """Return the shapes in ranks. One is taken only if none of an earlier rank fits.

    Labels and a template both say that a row is a prompt with an answer, even if it is `text`.
    """
    texts = ["text"] if has_labels or has_template else []
    if example == "prompt":
        prompts = [[{"prompt": name}] for name in (*_PROMPTS, *texts)]
        return prompts + [[{"messages": name}] for name in _CHATS]
    if example == "pair":
        return [
            *([{"prompt": name, **_PAIR}] for name in (*_CHATS, *_PROMPTS, *texts)),
            [_PAIR],
            [{"chosen": "messages", "rejected": "rejected_messages"}],
            [{"chosen": "messages", "rejected": "rejected_response"}],
        ]

    def answered(prompts: Iterable[str], answers: Sequence[str]) -> list[list[Shape]]:
        return [[{"prompt": name, "completion": each} for each in answers] for name in prompts]

    return [
        *answered(texts, _ANSWERS),
        *answered(texts if has_labels else (), _OUTPUTS),
        _USUAL,
        *answered(_PROMPTS, _ANSWERS),
        *answered((*_PROMPTS, *texts) if texts else (), _OUTPUTS),
        [{"messages": "conversation"}],
        [{"tokens": "input_ids"}],
        [{"prompt": name, "completion": "completion"} for name in _CHATS],
    ]


_BESIDE_TURNS = {
    "system": ("system", "system_prompt"),
    "tools": ("tools", "functions"),
    "label": ("label", "kto_tag"),
}
_BESIDE_A_PROMPT = {"context": ("context",), "history": ("history",)}
_BESIDE_TOKENS = {
    "labels": ("labels",),
    "attention": ("attention_mask",),
    "mask": ("completion_mask", "assistant_masks", "loss_mask"),
}
_TO_NAME = {
    "sequence": "text, or messages, or prompt and completion",
    "pair": "prompt, chosen and rejected",
    "prompt": "prompt or messages, and reference",
}
_VERL = "reward_model.ground_truth"
# Beside `text`, one of these is most likely what the model should answer.
_CLASSES = ("label", "labels", "label text", "category", "class", "intent", "sentiment")
_OUTPUTS = (*_ANSWERS, *_CLASSES, "target", "summary", "translation")
_NO_TEMPLATE = {"prompt_template": None}
_OPTIONAL = {"context", "reference"}


class Shapes:
    """A run accepts these shapes: the one that `columns` names, or else the known ones.

    `slots` has the part of a row for each name in the `template`.
    If it `has_several` files, one that lacks the named columns may have a known shape: `usual`.
    That keeps the template, unless the file cannot fill it.
    """

    def __init__(self, config: Settings, *, has_several: bool = False) -> None:
        self.given = given = config.columns.model_dump(exclude_none=True)
        self.template = PromptTemplate(text) if (text := config.prompt_template) else None
        self.slots = _slots(self.template) if self.template else {}
        # A slot takes the column of its name, but {prompt} takes the row's prompt.
        self._in_slots = {part: name for name, part in self.slots.items() if name != part}
        unnamed = config.model_copy(update={"columns": Columns()} if given else _NO_TEMPLATE)
        is_named = has_several and (given or self.template)
        self.usual = Shapes(unnamed, has_several=True) if is_named else None
        given |= self._in_slots
        self._example = example = config.objective_settings.example
        self._answers = _OUTPUTS if config.labels else _ANSWERS
        self._optional = {p: name for p, name in given.items() if p in _OPTIONAL or p[0] == "{"}
        self._named = named = {p: name for p, name in given.items() if p not in self._optional}
        tiers = _shapes_by_priority(example, bool(config.labels), bool(self.template))
        if self.template:
            tiers = [[shape for shape in tier if "prompt" in shape] for tier in tiers]
        names_one_side = named.keys() == {"completion"} and fold(named["completion"]) in _PAIR
        if example == "sequence" and names_one_side:
            tiers.append([named])  # It may hold a whole conversation.
        ranks = [[each | named for each in tier if named.keys() <= each.keys()] for tier in tiers]
        self._ranks = list(filter(None, ranks))
        if not self._ranks:
            usual = _TO_NAME[example]
            template = ". A prompt_template makes the prompt" if self.template else ""
            raise ColumnsError(
                f"columns names {' and '.join(named)}, which do not go together with "
                f"objective: {config.objective}. Name {usual}{template}."
            )

    def setting_of(self, part: str) -> str:
        return "prompt_template" if part in self._in_slots else f"columns.{part}"

    def is_header(self, names: Sequence[str]) -> bool:
        is_usual = self.usual and self.usual.is_header(names)
        return bool(self._matches(names) or self._holds_pairs(names) or is_usual)

    def for_columns(self, names: Sequence[str]) -> "Shapes":
        """Return the shapes by which a row with these columns is read."""
        has_named = all(_find(name, names) for name in self._optional.values())
        if self.usual and not (has_named and self._matches(names)):
            own = self.usual.for_columns(names)
            return own if own._matches(names) else self
        return self

    def lacks_what_others_have(self, names: Sequence[str], others: Sequence[str]) -> bool:
        """Say whether a row has only left out an empty prompt, or an empty column that is named."""
        theirs = next(iter(self._matches(others)), {})
        needed = [*self._optional.values(), *([theirs.get("prompt")] if "chosen" in theirs else [])]
        return any(name and _find(name, others) and not _find(name, names) for name in needed)

    def recognise(self, names: Sequence[str], source: str) -> Shape:
        """Return the shape of a row with these columns, spelt as the file spells them."""
        for part, name in (self._in_slots | self._optional).items():
            if not _find(name, names) and (part in self._in_slots or self._matches(names)):
                raise ColumnsError(
                    f'{source} has no column "{name}", which {self.setting_of(part)} names. '
                    f"Its columns are {_listed(names)}."
                )
        matches = self._matches(names)
        if self._holds_pairs(names) and not any("completion" in match for match in matches):
            raise DataError(
                f"{source} has a chosen and a rejected answer for each prompt. To learn from both, "
                "set  objective: dpo\nTo learn only the chosen one, set  columns.completion: chosen"
            )
        if not matches:
            raise self._unrecognised(names, source)
        if len(matches) > 1:
            choices = "  or  ".join(_setting(_as_spelt(each, names, source)) for each in matches)
            raise DataError(
                f"{source} can be read in more than one way. Its columns are {_listed(names)}.\n"
                f"Choose in the config:  {choices}"
            )
        if "text" in matches[0] and not self._named:
            _refuse_an_unused_answer(names, source)
        wanted = dict(self._further_columns(matches[0], names)) | matches[0] | self._optional
        answers = {fold(wanted[part]) for part in wanted.keys() & {"completion", *_PAIR}}
        for name in (name for name in self.slots if fold(name) in answers):
            raise DataError(
                f"prompt_template has {{{name}}}, which is the answer in {source}. Take it out: "
                "the answer follows the prompt by itself."
            )
        if "context" in wanted and "prompt" not in wanted:
            raise DataError(
                f"columns.context is added to a prompt, and {source} has no column for one. "
                "Remove the setting, or put the text in the rows' own."
            )
        return _as_spelt(wanted, names, source)

    def _further_columns(self, shape: Shape, names: Sequence[str]) -> Iterator[tuple[str, str]]:
        """Yield the further columns that bear on a shape's meaning."""
        known: dict[str, tuple[str, ...]] = dict(_BESIDE_TOKENS) if "tokens" in shape else {}
        if not shape.keys() & {"text", "tokens"}:
            known |= _BESIDE_TURNS | (_BESIDE_A_PROMPT if "prompt" in shape else {})
            answers = self._answers if self._example == "prompt" else ()
            known["reference"] = ("reference", "ground_truth", *answers, _VERL)
        if fold(shape.get("prompt", "")) == "instruction":
            known["input"] = ("input",)
        taken = set(map(fold, (shape | self._optional).values()))
        free = [name for name in names if fold(name) not in taken]
        for part, spellings in known.items():
            if name := next((name for name in spellings if _find(name, free)), None):
                yield part, name

    def _holds_pairs(self, names: Sequence[str]) -> bool:
        is_unasked = self._example == "sequence" and self._named.keys() <= self._in_slots.keys()
        return is_unasked and set(_PAIR) <= set(map(fold, names))

    def _matches(self, names: Sequence[str]) -> list[Shape]:
        for rank in self._ranks:
            matches = []
            for shape in rank:
                is_distinct = len(set(map(fold, shape.values()))) == len(shape)
                has_all = all(_find(name, names) for name in shape.values())
                if shape not in matches and is_distinct and has_all:
                    matches.append(shape)
            if matches:
                return matches
        return []

    def _unrecognised(self, names: Sequence[str], source: str) -> DataError:
        present = {fold(name) for name in names}
        shapes = [shape for rank in self._ranks for shape in rank if "tokens" not in shape]
        # Of shapes that fit equally badly, one of several columns suits a file that has several.
        nearest = max(
            shapes,
            key=lambda shape: (
                sum(fold(name) in present for name in shape.values()),
                bool(names[1:]) and "text" not in shape and shape.get("prompt") not in _CHATS,
            ),
        )
        missing = next((name for name in nearest.values() if fold(name) not in present), "prompt")
        taken = {fold(name) for name in nearest.values()} | {"context", "system", "id"}
        spare = iter([name.strip() for name in names if fold(name) not in taken])
        example = {
            part: name if fold(name) in present else next(spare, "NAME")
            for part, name in nearest.items()
        }
        advice = f"Name them in the config:  {_setting(example)}"
        if self.usual:
            entry = _flow({"path": source, "columns": example})
            advice = f"Give this file columns of its own, in its place in the list:  {entry}"
        return ColumnsError(
            f'{source} has no column "{missing}". Its columns are {_listed(names)}.\n{advice}'
        )


def _refuse_an_unused_answer(names: Sequence[str], source: str) -> None:
    for name in (name for name in names if fold(name) in _OUTPUTS):
        raise DataError(
            f'{source} has "{name.strip()}" beside its text. To teach that as the answer, set  '
            f"{_setting({'prompt': 'text', 'completion': name.strip()})}\n"
            f"To learn only the text, set  {_setting({'text': 'text'})}"
        )


def _as_spelt(shape: Shape, names: Sequence[str], source: str) -> Shape:
    found = {part: _find(name, names) for part, name in shape.items()}
    for part in (part for part in shape if found[part][1:]):
        raise DataError(
            f'{source} has more than one column "{shape[part]}". Its columns are {_listed(names)}. '
            "Rename or remove one."
        )
    return {part: spellings[0] for part, spellings in found.items()}


def _find(wanted: str, names: Sequence[str]) -> list[str]:
    """Return the file's spellings of a column. A dotted name may lead into a column's objects."""
    column, dot, inside = wanted.partition(".")
    found = [name for name in names if fold(name) == fold(wanted)]
    return found or [f"{name}.{inside}" for name in names if dot and fold(name) == fold(column)]


def _listed(names: Sequence[str]) -> str:
    quoted = [f'"{name.strip()[:60]}"' for name in names[:40]] or ["none"]
    return " and ".join(filter(None, [", ".join(quoted[:-1]), quoted[-1]]))


def _setting(shape: Shape) -> str:
    return f"columns: {_flow(shape)}"


def _flow(value: object) -> str:
    options: dict[str, Any] = {"default_flow_style": True, "sort_keys": False, "width": 1000}
    return str(yaml.safe_dump(value, allow_unicode=True, **options)).strip()


def _slots(template: PromptTemplate) -> dict[str, str]:
    """Return the part of a row for each name in the template. One of them is its prompt."""
    first, *others = sorted(template.columns, key=lambda name: name != "prompt")
    return {first: "prompt"} | {name: f"{{{name}}}" for name in others}
