"""A model's loss and scores on the held-out rows, whatever the objective."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from cloud_agents.data import Examples, Question
from cloud_agents.errors import ConfigError
from cloud_agents.objectives.batches import Batches
from cloud_agents.objectives.objective import TEST, Model, Objective
from cloud_agents.objectives.scoring import Answer, Scoring, means
from cloud_agents.work.request import Request
from cloud_agents.work.rows import Leaf, TokenRow, in_parts

ANSWERS_FOR_A_ROW = 8  # Generating this many answers takes about the memory of training on one row.


class Evaluation(NamedTuple):
    loss: float
    scores: dict[str, float]
    answers: Sequence[Answer]


def evaluate(objective: Objective, model: Model, step: int) -> Evaluation:
    scoring, answers = objective.scoring, []
    if scoring.all:
        answers = scoring.scored(scoring.all, _greedy_answers(objective, model, step), step)
    metrics = objective.evaluate(step, model, answers)
    return Evaluation(metrics.pop("loss"), metrics | means(answers), answers)


def _greedy_answers(objective: Objective, model: Model, step: int) -> list[Answer]:
    """Answer the held-out questions, in batches of like length."""
    config = objective.batches.config
    questions = list(_questions(objective.batches.corpus.held_out))
    order = sorted(range(len(questions)), key=lambda index: len(questions[index].tokens))
    size = min(ANSWERS_FOR_A_ROW * config.BATCH_SIZE, math.ceil(len(order) / config.jobs))
    prompts = [TokenRow.uncounted(questions[index].tokens) for index in order]
    leaves, sampling = list(map(Leaf, in_parts(prompts, size))), objective.scoring.sampling()
    request = Request("generation", leaves, size, step, f"{TEST}-answers", sampling=sampling)
    found = objective.scoring.answers([questions[i] for i in order], model.run(request)[0].rows)
    answers = dict(zip(order, found, strict=True))
    return [answers[index] for index in range(len(order))]


def require_questions(batches: Batches, scoring: Scoring) -> None:
    """Refuse scores that would have nothing to judge."""
    corpus = batches.corpus
    if scoring.scores and not any(_questions(corpus.held_out)):
        raise ConfigError(
            "scores needs held-out rows that have prompts, and there are none. "
            "Name such rows in eval_data, or remove scores."
        )
    for scores, rows in [(scoring.scores, corpus.held_out), (scoring.rewards, corpus.train)]:
        for name, _, _, reading in scores:
            if reading and all(reading.wanted(q.reference) is None for q in _questions(rows)):
                first = next(_questions(rows))
                has = f'has "{first.reference:.60}"' if first.reference else "has none"
                raise ConfigError(
                    f"{name} compares an answer with its row's reference, and can read that of no "
                    f"row: {first.place} {has}. Name the right column in columns.reference."
                )


def _questions(rows: Examples) -> Iterator[Question]:
    questions = map(rows.question, range(len(rows)))
    return (question for question in questions if question and question.tokens)
