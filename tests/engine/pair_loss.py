"""A toy loss over pairs of rows, and the same in plain torch."""

import torch
from torch.nn.functional import softplus

from cloud_agents.engine.loss import Loss
from tests.support.samples import examples

# Sorting by length, or handing rows out in turn, would give each row another partner.
PAIRS = examples([70, 5, 8, 66, 30, 9, 4, 12, 11, 40])


class PairLoss(Loss):
    """The first row of a pair should be likelier than the second. More than `fits` rows fail."""

    rows_together = 2

    def __init__(self, fits=None):
        self.fits, self.sizes = fits, []

    def divisor(self, rows):
        return len(rows) // 2

    def sums(self, prediction, batch):
        if self.fits and len(batch.rows) > self.fits:
            raise MemoryError("out of memory")
        self.sizes.append(len(batch.rows))
        rows = batch.by_row(prediction.values)
        first, second = torch.stack([-row.sum() / max(1, len(row)) for row in rows]).view(-1, 2).T
        real = torch.tensor([len(row) > 0 for row in rows[::2]])
        return {"loss": softplus(first - second)[real].sum()}


def plain_pair_loss(model, rows):
    means = []
    for row in rows:
        tokens, counted = torch.tensor(row.tokens).long(), torch.tensor(row.counted)
        means.append(model(tokens[None], labels=tokens.where(counted, -100)[None]).loss)
    return sum(softplus(a - b) for a, b in zip(means[::2], means[1::2], strict=True))
