"""A model's loss and scores on the held-out rows, whatever the objective."""

import math
from collections.abc import Iterable, Mapping, Sequence
from statistics import fmean
from typing import Any, NamedTuple

from cloud_agents.config.criterion import LOSS
from cloud_agents.data import Question, questions_in
from cloud_agents.errors import ConfigError
from cloud_agents.objectives.batches import Batches
from cloud_agents.objectives.episodes import answers_to
from cloud_agents.objectives.labels import Labels, label_of
from cloud_agents.objectives.objective import TEST, Means, Model, Objective
from cloud_agents.objectives.scoring import Answer, Scoring, means
from cloud_agents.scores.classification import ACCURACY, MACRO_F1, Confusion
from cloud_agents.work.request import Request
from cloud_agents.work.rows import Leaf, TokenRow, in_parts

ANSWERS_FOR_A_ROW = 8  # Generating this many answers takes about the memory of training on one row.


class Evaluation(NamedTuple):
    """Of rows from several sources, `sources` has each one's own."""

    loss: float
    scores: dict[str, float]
    answers: Sequence[Answer]
    examples: int
    sources: Mapping[str, "Evaluation"] = {}

    @property
    def confusion(self) -> Confusion | None:
        return confusion_of(self.answers)

    def mistakes(self) -> list[Answer]:
        """Return the wrong labels, the most confident first. Often it is the row that is wrong."""
        wrong = (
            answer for answer in self.answers if answer.is_label and answer.scores[ACCURACY] == 0
        )
        return sorted(wrong, key=lambda answer: -(answer.confidence or 0))

    def by_source(self) -> dict[str, dict[str, Any]]:
        return {
            name: {"examples": own.examples, LOSS: own.loss, "scores": own.scores}
            for name, own in self.sources.items()
        }


def evaluate(objective: Objective, model: Model, step: int) -> Evaluation:
    batches, answers = objective.batches, _scored_answers(objective, model, step)
    found, rows = objective.evaluate(step, model, answers), batches.corpus.held_out.sources
    sources = {
        name: _evaluation([own], given, len(rows[name]) // batches.config.rows_together)
        for name, own, given in zip(rows, found, answers, strict=True)
    }
    examples = sum(each.examples for each in sources.values())
    whole = _evaluation(found, [answer for own in answers for answer in own], examples)
    return whole._replace(sources=sources) if len(sources) > 1 else whole


def confusion_of(answers: Iterable[Answer]) -> Confusion | None:
    pairs = [(true, a.text) for a in answers if a.is_label and (true := label_of(a.question))]
    return Confusion(pairs) if pairs else None


def _evaluation(parts: Sequence[Means], answers: Sequence[Answer], examples: int) -> Evaluation:
    counts = [part.divisor for part in parts]
    scores = {
        name: fmean([part.metrics[name] for part in parts], counts) for name in parts[0].metrics
    }
    scores |= means(answers)
    if confusion := confusion_of(answers):
        scores[MACRO_F1] = confusion.macro_f1
    return Evaluation(scores.pop("loss"), scores, answers, examples)


def _scored_answers(objective: Objective, model: Model, step: int) -> list[list[Answer]]:
    """Return each source's greedy answers. A source without labels is answered freely."""
    scoring, sources = objective.scoring, objective.batches.corpus.held_out.sources.values()
    asked: dict[Labels | None, list[tuple[int, Question]]] = {}
    for number, rows in enumerate(sources):
        labels = scoring.labels if scoring.labels and scoring.labels.fit(rows) else None
        for question in questions_in(rows) if labels or scoring.all else ():
            asked.setdefault(labels, []).append((number, question))
    owners = [number for own in asked.values() for number, _ in own]
    answers = [
        answer
        for labels, own in asked.items()
        for answer in _answers(objective, model, step, [question for _, question in own], labels)
    ]
    by_source: list[list[Answer]] = [[] for _ in sources]
    scored = scoring.scored(scoring.all, answers, step) if answers else []
    for number, answer in zip(owners, scored, strict=True):
        if scoring.labels:
            true = label_of(answer.question) if answer.is_label else None
            answer.scores[ACCURACY] = None if true is None else float(answer.text == true)
        by_source[number].append(answer)
    return by_source


def _answers(
    objective: Objective,
    model: Model,
    step: int,
    questions: Sequence[Question],
    labels: Labels | None,
) -> list[Answer]:
    """Answer the questions, in batches of like length."""
    config, scoring = objective.batches.config, objective.scoring
    order = sorted(range(len(questions)), key=lambda index: len(questions[index].tokens))
    size = min(ANSWERS_FOR_A_ROW * config.BATCH_SIZE, math.ceil(len(order) / config.jobs))
    prompts = [TokenRow.uncounted(questions[index].tokens) for index in order]
    name, sampling = ("labels", labels.sampling) if labels else ("answers", scoring.sampling())
    leaves = list(map(Leaf, in_parts(prompts, size)))
    request = Request("generation", leaves, size, step, f"{TEST}-{name}", sampling=sampling)
    found = answers_to([questions[n] for n in order], request, model, scoring, scoring.all, step)
    answers = dict(zip(order, found, strict=True))
    return [answers[index] for index in range(len(order))]


def require_questions(batches: Batches, scoring: Scoring) -> None:
    """Refuse scores that would have nothing to judge."""
    corpus = batches.corpus
    if scoring.scores and not any(questions_in(corpus.held_out)):
        raise ConfigError(
            "scores needs held-out rows that have prompts, and there are none. "
            "Name such rows in eval_data, or remove scores."
        )
    first = next(questions_in(corpus.held_out), None)
    if scoring.labels and first and not scoring.labels.fit(corpus.held_out):
        raise ConfigError(
            f"the answer of no row to evaluate on is one of the labels: {_reference(first)}. "
            "Check labels, and the column of the answers."
        )
    for scores, rows in [(scoring.scores, corpus.held_out), (scoring.rewards, corpus.train)]:
        for name, _, _, reading in scores:
            if reading and all(reading.wanted(q.reference) is None for q in questions_in(rows)):
                raise ConfigError(
                    f"{name} compares an answer with its row's reference, and can read that of no "
                    f"row: {_reference(next(questions_in(rows)))}. "
                    "Name the right column in columns.reference."
                )


def require_metric(objective: Objective) -> None:
    """Refuse a `metric_for_best_model` that no evaluation of the run would give."""
    batches, scoring = objective.batches, objective.scoring
    names = [LOSS, *objective.evaluated_figures, *(score.name for score in scoring.all)]
    if scoring.labels and any(questions_in(batches.corpus.held_out)):
        names += [ACCURACY, MACRO_F1]
    if (metric := batches.config.criterion.metric) == LOSS:
        return
    if not len(batches.corpus.held_out):
        raise ConfigError(
            "metric_for_best_model needs held-out rows. Set eval_data or eval_fraction."
        )
    if metric not in names:
        raise ConfigError(
            f'metric_for_best_model is "{metric}", and this run\'s evaluations give only '
            f"{', '.join(names)}. Choose one, or set scores or labels to get more."
        )


def _reference(question: Question) -> str:
    has = f'has "{question.reference:.60}"' if question.reference else "has none"
    return f"{question.place} {has}"
