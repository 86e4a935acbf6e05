"""A toy loss over pairs of rows, and the same in plain torch."""

import torch
from torch.nn.functional import cross_entropy, softplus

from tests.support.samples import examples

# Sorting by length, or dealing rows out in turn, would give each row another partner.
PAIRS = examples([70, 5, 8, 66, 30, 9, 4, 12, 11, 40])


class PairLoss:
    """The first row of a pair should be likelier than the second. More than `fits` rows fail."""

    rows_together = 2

    def __init__(self, fits=None):
        self.fits, self.sizes = fits, []

    def divisor(self, rows):
        return len(rows) // 2

    def sums(self, prediction, batch):
        if self.fits and len(batch.tokens) > self.fits:
            raise MemoryError("out of memory")
        self.sizes.append(len(batch.tokens))
        each = cross_entropy(prediction.logits, prediction.targets, reduction="none")
        counted = batch.counted[:, 1:]
        totals = each.new_zeros(counted.shape).masked_scatter(counted, each).sum(1)
        first, second = (totals / counted.sum(1).clamp_min(1)).view(-1, 2).T
        real = counted.any(1)[::2]
        return {"loss": softplus(first - second)[real].sum()}


def plain_pair_loss(model, rows):
    means = []
    for row in rows:
        tokens, counted = torch.tensor(row.tokens).long(), torch.tensor(row.counted)
        means.append(model(tokens[None], labels=tokens.where(counted, -100)[None]).loss)
    return sum(softplus(a - b) for a, b in zip(means[::2], means[1::2], strict=True))
