"""A model's loss and scores on the held-out rows, whatever the objective."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from cloud_agents.data import Examples, Question
from cloud_agents.errors import ConfigError
from cloud_agents.objectives.batches import Batches
from cloud_agents.objectives.objective import TEST, Model, Objective
from cloud_agents.objectives.scores import Answer, Scoring, means
from cloud_agents.work.request import Request
from cloud_agents.work.rows import Leaf, TokenRow, in_parts

ANSWERS_FOR_A_ROW = 8  # Generating this many answers takes about the memory of training on one row.
ROWS_CHECKED = 64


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
    config, questions = objective.batches.config, _questions(objective.batches.corpus.held_out)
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
    held_out = _questions(corpus.held_out)
    if scoring.scores and not held_out:
        raise ConfigError(
            "scores needs held-out rows that have prompts, and there are none. "
            "Name such rows in eval_data, or remove scores."
        )
    asked = [(scoring.scores, held_out), (scoring.rewards, _questions(corpus.train, ROWS_CHECKED))]
    for scores, questions in asked:
        for score in (score for score in scores if score.needs_reference):
            references = [question.reference for question in questions]
            if all(value is None for value in score.function([""] * len(questions), references)):
                raise ConfigError(
                    f"{score.name} compares an answer with its row's reference, and "
                    f"{questions[0].place} has none that it can read. "
                    "Name the column in columns.reference."
                )


def _questions(rows: Examples, most: int | None = None) -> list[Question]:
    """Return the rows' questions. With `most`, take so many from all over."""
    questions = map(rows.question, range(0, len(rows), len(rows) // most + 1 if most else 1))
    return [question for question in questions if question and question.tokens]
