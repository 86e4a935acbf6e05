"""One process training on whole batches, as a tutorial would. It imports nothing of ours."""

import json
import math
from pathlib import Path

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence


def byte_rows(path):
    rows = []
    for row in map(json.loads, Path(path).read_text().splitlines()):
        prompt, answer = list(row["prompt"].encode()), [*row["completion"].encode(), 0]
        rows.append((prompt + answer, [-100] * len(prompt) + answer))
    return rows


def padded(rows):
    tokens, labels = ([torch.tensor(row[side]) for row in rows] for side in (0, 1))
    return {
        "input_ids": pad_sequence(tokens, batch_first=True),
        "attention_mask": pad_sequence([torch.ones_like(t) for t in tokens], batch_first=True),
        "labels": pad_sequence(labels, batch_first=True, padding_value=-100),
    }


def plain_loop(model, rows, *, optimizer, rate, batch, epochs, warmup, decay):
    """Trains with a cosine schedule and clipping at 1, and returns each step's loss."""
    trained = [p for p in model.parameters() if p.requires_grad]
    groups = [
        {"params": [p for p in trained if p.ndim > 1], "weight_decay": decay},
        {"params": [p for p in trained if p.ndim == 1], "weight_decay": 0},
    ]
    adamw = optimizer == "adamw"
    stepper = torch.optim.AdamW(groups, betas=(0.9, 0.95)) if adamw else torch.optim.SGD(groups)
    steps, losses = epochs * math.ceil(len(rows) / batch), []
    for epoch in range(epochs):
        for taken in batches(rows, batch, epoch):
            done = len(losses)
            falling = (1 + math.cos(math.pi * (done - warmup) / (steps - warmup))) / 2
            for group in stepper.param_groups:
                group["lr"] = rate * ((done + 1) / warmup if done < warmup else falling)
            losses.append(step(model, stepper, taken))
    return losses


def batches(rows, size, epoch=0):
    order = np.random.RandomState([0, epoch]).permutation(len(rows))
    return [[rows[i] for i in order[start : start + size]] for start in range(0, len(rows), size)]


def step(model, optimizer, rows):
    loss = model(**padded(rows)).loss
    loss.backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    return loss.item()


def flat(model):
    return torch.cat([p.detach().flatten() for _, p in sorted(model.named_parameters())])
