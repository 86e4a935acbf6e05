"""A model's loss and scores on the held-out rows, whatever the objective."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from cloud_agents.config import Settings
from cloud_agents.data import Examples, Question
from cloud_agents.engine.batch import Task, TokenRow, in_parts
from cloud_agents.errors import ConfigError
from cloud_agents.objectives.batches import Batches
from cloud_agents.objectives.objective import TEST, Model, RowSource
from cloud_agents.objectives.scores import Answer, Scoring, means

ANSWERS_FOR_A_ROW = 8  # Writing this many answers takes about the memory of training on one row.
ROWS_CHECKED = 64


class Evaluation(NamedTuple):
    loss: float
    scores: dict[str, float]
    answers: Sequence[Answer]


def evaluate(
    source: RowSource, batches: Batches, scoring: Scoring, model: Model, step: int
) -> Evaluation:
    config, answers = batches.config, []
    if scoring.all:
        answers = greedy_answers(_questions(batches.corpus.held_out), config, scoring, model)
        model.note_scoring()
        answers = scoring.scored(scoring.all, answers, step)
    metrics = source.evaluate(model, answers)
    return Evaluation(metrics.pop("loss"), metrics | means(answers), answers)


def greedy_answers(
    questions: Sequence[Question], config: Settings, scoring: Scoring, model: Model
) -> list[Answer]:
    """Answer the questions, in batches of like length."""
    order = sorted(range(len(questions)), key=lambda index: len(questions[index].tokens))
    size = min(ANSWERS_FOR_A_ROW * config.batch_size, math.ceil(len(order) / config.jobs_per_step))
    prompts = [TokenRow.uncounted(questions[index].tokens) for index in order]
    tasks = [
        Task([rows], size, 0, "generation", sampling=scoring.sampling())
        for rows in in_parts(prompts, size)
    ]
    found = model.perform(f"{TEST}-answers", tasks)
    answers = dict(zip(order, scoring.answers([questions[i] for i in order], found), strict=True))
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
