"""A classifier's labels: which they are, their tokens, and the rows that have none of them."""

from collections.abc import Iterator, Sequence
from itertools import product

from cloud_agents.config import Settings
from cloud_agents.config.schema import MAX_LABELS
from cloud_agents.data import Corpus, Encoder, Examples, Question, questions_in
from cloud_agents.errors import ConfigError
from cloud_agents.jobs import Sampling

ROWS_NAMED = 8


class Labels:
    """The `sampling` lets an agent generate only the tokens of one of the labels."""

    def __init__(self, names: Sequence[str], encoder: Encoder, ends: Sequence[int]) -> None:
        self.names, self._by_tokens = frozenset(names), dict[tuple[int, ...], str]()
        for space, name in product(("", " "), names):  # Rows may have one before their answer.
            own = [*encoder.answer(space + name), ends[0]]
            tokens = tuple(own[: 1 + min(own.index(end) for end in ends if end in own)])
            if self._by_tokens.setdefault(tokens, name) != name:
                raise ConfigError(f'labels: the tokenizer cannot tell "{name}" from the others')
        choices = list(map(list, self._by_tokens))
        most = max(map(len, choices))
        self.sampling = Sampling(
            count=1, temperature=0, max_new_tokens=most, ends=list(ends), choices=choices
        )

    def decode(self, tokens: Sequence[int]) -> str:
        """Return the label. If the context's end has cut it short, it is the first that fits."""
        if (label := self._by_tokens.get(answer := tuple(tokens))) is not None:
            return label
        known = self._by_tokens.items()
        return next(label for own, label in known if own[: len(answer)] == answer)

    def fit(self, rows: Examples) -> bool:
        """Say whether a source is one to classify. Those beside it may teach other things."""
        return any(label_of(question) in self.names for question in questions_in(rows))


def label_of(question: Question) -> str | None:
    return (question.reference or "").strip() or None


def with_labels(config: Settings, rows: Examples, taught: Sequence[str] = ()) -> Settings:
    """Return the settings with the rows' distinct answers in place of `labels: auto`.

    If those are only some of what the model has been `taught`, it keeps all of that.
    """
    if config.labels != "auto":
        return config
    names: set[str] = set()
    for label in filter(None, map(label_of, questions_in(rows))):
        names.add(label)
        if len(names) > MAX_LABELS:
            break
    names = set(taught) if names <= set(taught) else names
    if not 2 <= len(names) <= MAX_LABELS:
        found = f"over {MAX_LABELS:,}" if len(names) > 1 else len(names)
        raise ConfigError(
            f"labels: auto takes the training rows' different answers, and they have {found}. "
            "Check columns.completion, or list the labels:  labels: [yes, no]"
        )
    return config.model_copy(update={"labels": sorted(names)})


def unknown_labels(corpus: Corpus, labels: Labels) -> Iterator[str]:
    """Yield a note on each source that has answers outside the labels."""
    parts = {"held-out": corpus.held_out} | (
        {} if corpus.train is corpus.held_out else {"training": corpus.train}
    )
    for part, mix in parts.items():
        for name, rows in mix.sources.items():
            known = {None, *labels.names}
            unknown = {q.place: q for q in questions_in(rows) if label_of(q) not in known}
            if unknown and not labels.fit(rows):
                yield f"{name}: no {part} row has one of the labels, so none is classified"
            elif unknown:
                fate = "counted as wrong" if part == "held-out" else "trained on all the same"
                first = list(unknown.values())[:ROWS_NAMED]
                named = "; ".join(f'"{label_of(q):.60}" in {q.place}' for q in first)
                more = (
                    f"; and {len(unknown) - len(first):,} more" if len(unknown) > len(first) else ""
                )
                count = f"{len(unknown):,} {part} row{'s' if len(unknown) > 1 else ''}"
                yield f"{count} {fate}, having an unknown label: {named}{more}"
