"""Distillation: a student learns a teacher's distribution over the next token.

A row has the teacher's `top_tokens` and `top_log_probs` at each counted token, and that token's own
log-probability as `reference`. All are at the temperature.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np
import torch
from torch import Tensor

from cloud_agents.data import Examples
from cloud_agents.engine.batch import Batch
from cloud_agents.engine.logits import Readout, log_probs, tempered
from cloud_agents.engine.loss import Loss, Prediction
from cloud_agents.objectives.batches import Split, Teacher
from cloud_agents.objectives.objective import Means, Model, Objective, held_out_requests
from cloud_agents.objectives.scoring import Answer
from cloud_agents.work.request import Output, Request
from cloud_agents.work.rows import Leaf, TokenRow

PASS_TOKENS = 4096  # A forward pass of so many hides the transfers of a streamed teacher.
LEAST_PARTS = 16  # So that even a few rows keep several agents busy.


@dataclass
class Divergence(Loss):
    """A step's loss is a mean over its counted tokens.

    On the data's rows it is KL(teacher ‖ student), mixed with the plain loss. `on_policy` it is
    KL(student ‖ teacher) as the student's own tokens estimate it, with the policy gradient.
    """

    sft_weight: float
    on_policy: bool
    temperature: float = 1.0

    dropout = False
    figures = ("kl", "agreement")

    def readout(self, batch: Batch) -> Readout:
        tokens, teachers = batch.per_token("top_tokens").long(), batch.per_token("top_log_probs")
        teachers, reference = teachers.log_softmax(-1), batch.per_token("reference")

        def read(logits: Tensor, targets: Tensor, place: slice) -> tuple[Tensor, Tensor]:
            own = tempered(logits, self.temperature).log_softmax(-1)
            picked = own.gather(1, torch.cat([targets[:, None], tokens[place]], 1))
            if self.on_policy:
                kl = (picked[:, 0] - reference[place]).detach()
                loss = kl * (picked[:, 0] - picked[:, 0].detach()).exp()  # That factor is 1.
            else:
                kl = (teachers[place].exp() * (teachers[place] - picked[:, 1:])).sum(1)
                plain = picked[:, 0] if self.temperature == 1 else log_probs(logits, targets, 1)
                loss = (1 - self.sft_weight) * self.temperature**2 * kl - self.sft_weight * plain
            agrees = logits.argmax(1) == tokens[place, 0]
            return loss, torch.stack([kl.detach(), agrees.float()], 1)

        return read

    def sums(self, prediction: Prediction, batch: Batch) -> dict[str, Tensor]:
        kl, agreement = prediction.details.sum(0)
        return {"loss": prediction.values.sum(), "kl": kl, "agreement": agreement}


def rows_in_a_part(rows: int, longest: int) -> int:
    """Return how many rows the teacher takes at once. No setting of the batch changes that."""
    return max(1, min(PASS_TOKENS // longest, rows // LEAST_PARTS))


@dataclass
class _Parts:
    """These rows go to the teacher in this `order`, in parts that are numbered from `first`."""

    rows: Examples
    order: np.ndarray
    size: int
    first: int
    teacher: Teacher

    def request(self, number: int) -> Request:
        indices = self.order[number * self.size :][: self.size]
        rows = [_for_the_teacher(TokenRow(*self.rows[i]), self.teacher) for i in indices]
        request = Request("teacher", [Leaf(rows)], self.size, name="teacher", top=self.teacher.top)
        return request._replace(first=self.first + number)

    def missing_parts(self, rows: int) -> list[Callable[[], Request]]:
        """Return the parts of the first so many rows that are not whole on disk."""
        parts = (
            partial(self.request, n) for n in range(-(-min(rows, len(self.order)) // self.size))
        )
        return [part for part in parts if not self.teacher.saved.get(part())]

    @cached_property
    def places(self) -> np.ndarray:
        return np.argsort(self.order)


class Distillation(Objective):
    """A row's top k always comes from the same part, so every epoch gets the same bits."""

    loss_type = Divergence
    evaluated_figures = Divergence.figures

    def batch(self, step: int, model: Model) -> Split:
        if not self.batches.config.is_on_policy:
            return self._taught(self.batches.split(step), self._parts[0], model)
        prompts = self.batches.split(step, trains=False)
        request = prompts.request("generation", step, "answers")
        split = self._answered(request, model, trains=True)
        (output,) = model.run(self._asking(split.request("teacher", step, "teacher")))
        return _with_the_teachers(split, output.rows)

    def evaluate(self, step: int, model: Model, answers: Sequence[Sequence[Answer]]) -> list[Means]:
        splits = self.batches.held_out
        if not self.batches.config.is_on_policy:
            pairs = zip(splits, self._parts[1:], strict=True)
            return self.held_out_means(step, model, [self._taught(*each, model) for each in pairs])
        requests = held_out_requests("generation", step, splits)
        splits = [self._answered(request, model, trains=False) for request in requests]
        outputs = model.run(*map(self._asking, held_out_requests("teacher", step, splits)))
        taught = map(_with_the_teachers, splits, (output.rows for output in outputs))
        return self.held_out_means(step, model, list(taught))

    def teacher_requests(self, *, trains: bool = True) -> Sequence[Callable[[], Request]]:
        if self.batches.config.is_on_policy:
            return ()
        train, *held_out = self._parts
        rows = self.batches.steps * self.batches.config.global_batch if trains else 0
        return [
            *train.missing_parts(rows),
            *(p for own in held_out for p in own.missing_parts(len(own.order))),
        ]

    @property
    def _teacher(self) -> Teacher:
        assert self.batches.teacher
        return self.batches.teacher

    @cached_property
    def _parts(self) -> list[_Parts]:
        """Return those of the training rows, and of each held-out source."""
        batches, found, first = self.batches, [], 0
        orders: list[tuple[Examples, np.ndarray]] = [(batches.corpus.train, batches.order(0))]
        orders += [(own, np.arange(len(own))) for own in batches.corpus.held_out.sources.values()]
        for rows, order in orders:
            size = rows_in_a_part(len(rows), batches.longest_row)
            found.append(_Parts(rows, order, size, first, self._teacher))
            first += -(-len(rows) // size)
        return found

    def _taught(self, split: Split, parts: _Parts, model: Model) -> Split:
        """Give the rows their top k. In a run, all of that is on disk before the first step."""
        places = [divmod(int(place), parts.size) for place in parts.places[split.examples]]
        requests = {number: parts.request(number) for number in sorted({n for n, _ in places})}
        outputs: dict[int, Output] = {}
        for number, request in requests.items():
            if output := self._teacher.saved.get(request):
                outputs[number] = output
                if self.cache:
                    self.cache.note(output.outcome)
        if lacking := [number for number in requests if number not in outputs]:
            outputs |= zip(lacking, model.run(*map(requests.__getitem__, lacking)), strict=True)
        return _with_the_teachers(split, [outputs[number].rows[row] for number, row in places])

    def _answered(self, request: Request, model: Model, *, trains: bool) -> Split:
        """Have the student answer the request's prompts, and return the whole rows."""
        sampling = self.scoring.sampling(temperature=self.loss.temperature)
        (output,) = model.run(request._replace(sampling=sampling))
        pairs = zip(request.rows, output.rows, strict=True)
        rows = [[TokenRow.answered(prompt.tokens, answer.tokens)] for prompt, answer in pairs]
        return self.batches.cut(rows, range(len(rows)), request.step, trains=trains)

    def _asking(self, request: Request) -> Request:
        leaves = [
            leaf._replace(rows=[_for_the_teacher(row, self._teacher) for row in leaf.rows])
            for leaf in request.leaves
        ]
        return request._replace(leaves=leaves, top=self._teacher.top)


def _for_the_teacher(row: TokenRow, teacher: Teacher) -> TokenRow:
    """A student may draw an id that only pads its vocabulary, and that the teacher lacks."""
    return row._replace(tokens=np.minimum(row.tokens, teacher.top.vocabulary - 1))


def _with_the_teachers(split: Split, rows: Sequence[TokenRow]) -> Split:
    top = {name: [row.arrays[name] for row in rows] for name in ("top_tokens", "top_log_probs")}
    return split.with_arrays(reference=[row.arrays["log_probs"] for row in rows], **top)
