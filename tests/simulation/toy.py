"""A run small enough to train thousands of times. Only the model and the data are toys."""

from contextlib import nullcontext
from types import SimpleNamespace

import torch
from torch import nn

from cloud_agents.checkpoints.state import RunFingerprint
from cloud_agents.data import Corpus
from cloud_agents.engine.network import Network
from cloud_agents.engine.replica import Replica
from cloud_agents.engine.source import ModelSource
from cloud_agents.jobs import Recipe
from cloud_agents.objectives import SFT
from cloud_agents.tensor_ops import Flat, layout_of
from cloud_agents.training.agent_monitor import Launch
from cloud_agents.training.plan import Plan
from cloud_agents.training.term import TermRunner
from tests.simulation.faults import LEASE
from tests.support.samples import examples

VOCABULARY, WIDTH = 8, 4
RECIPE = Recipe(architecture={}, precision="fp32")
CORPUS = Corpus(examples([4, 9, 5, 7, 6, 8, 3], VOCABULARY), examples([5], VOCABULARY), "0" * 64)
SETTINGS = {
    "batch_size": 1,
    "jobs_per_step": 3,
    "num_epochs": 2,
    "save_steps": 2,
    "save_total_limit": 1,
    "learning_rate": 0.05,
    "lease_seconds": LEASE,
    "job_timeout": 4 * LEASE,
}


class Bigrams(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(VOCABULARY, WIDTH), nn.Linear(WIDTH, VOCABULARY)

    def get_output_embeddings(self):
        return self.head

    def forward(self, input_ids, **_):
        hidden = nn.functional.dropout(self.embedding(input_ids), 0.2, self.training)
        return SimpleNamespace(logits=self.head(hidden))


class TimedReplica(Replica):
    def __init__(self, take_time=lambda: None):
        super().__init__(Network(Bigrams(), nn.ModuleList()), RECIPE, torch.device("cpu"), 1, SFT)
        self._take_time = take_time

    def compute(self, *arguments, **options):
        self._take_time()
        return super().compute(*arguments, **options)


class ToySource(ModelSource):
    def initial_weights(self):
        weights = Flat(self.layout)
        weights.values.copy_(torch.arange(len(weights.values)).sin())
        return weights

    def replica(self, device, threads, loss):
        return TimedReplica()


def export(weights, state, folder):
    with folder.writing("model") as partial:
        partial.mkdir()


def runner(config, store):
    layout = layout_of(dict(Bigrams().named_parameters()))
    sizes = {"vocab_size": VOCABULARY, "width": WIDTH, "layers": 1, "frozen_weights": 0}
    source, plan = ToySource(recipe=RECIPE, layout=layout, **sizes), Plan(config, CORPUS, SFT)
    fingerprint = RunFingerprint.of(config, source, CORPUS.sha256, plan.steps)
    return TermRunner(
        config, plan, fingerprint, store, export, Launch(), lambda *_: nullcontext([])
    )
