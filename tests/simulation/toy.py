"""A run small enough to train thousands of times. Only the model and the data are toys."""

from contextlib import nullcontext
from types import SimpleNamespace

import torch
from torch import nn
from transformers import PreTrainedConfig

from cloud_agents.checkpoints.state import RunFingerprint
from cloud_agents.config.schema import listed
from cloud_agents.data import Corpus, MixedRows, Question
from cloud_agents.engine.network import Network
from cloud_agents.engine.replica import Replica
from cloud_agents.engine.source import ModelSource
from cloud_agents.jobs import Recipe, Workload
from cloud_agents.objectives.score_functions import load_scores
from cloud_agents.objectives.scoring import Scoring
from cloud_agents.tensor_ops import Flat, layout_of
from cloud_agents.training.agent_monitor import Launch
from cloud_agents.training.leader import TrainingRun
from cloud_agents.training.plan import Plan
from tests.simulation.faults import LEASE
from tests.support.samples import examples

VOCABULARY, WIDTH = 8, 4
RECIPE = Recipe(architecture={}, precision="fp32")
LENGTHS = {"sft": [4, 9, 5, 7, 6, 8, 3] * 2, "dpo": [4, 9, 5, 7] * 4, "grpo": [4, 2, 5, 3, 4, 3]}
SETTINGS = {
    "global_batch_size": 5,
    "batch_size": 1,
    "jobs_per_step": 3,
    "num_epochs": 2,
    "save_steps": 2,
    "save_total_limit": 1,
    "learning_rate": 0.05,
    "lease_seconds": LEASE,
    "job_timeout": 4 * LEASE,
}


class Rows(list):
    def __init__(self, lengths, objective):
        rows = examples(lengths, VOCABULARY)
        super().__init__((row.tokens, row.counted & (objective != "grpo")) for row in rows)

    def question(self, index):
        return Question("a row", self[index][0].tolist(), "", None, {})


class Bigrams(nn.Module):
    config, generation_config = PreTrainedConfig(vocab_size=VOCABULARY), None

    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(VOCABULARY, WIDTH), nn.Linear(WIDTH, VOCABULARY)

    def get_output_embeddings(self):
        return self.head

    def forward(self, input_ids, **_):
        hidden = nn.functional.dropout(self.embedding(input_ids), 0.2, self.training)
        return SimpleNamespace(logits=self.head(hidden))

    def generate(self, input_ids, **_):
        for _ in range(self.generation_config.max_new_tokens):
            odds = self(input_ids[:, -1]).logits.softmax(-1)
            input_ids = torch.cat([input_ids, torch.multinomial(odds, 1)], 1)
        return input_ids


class TimedReplica(Replica):
    def __init__(self, loss, take_time=lambda: None):
        super().__init__(Network(Bigrams(), nn.ModuleList()), RECIPE, torch.device("cpu"), 1, loss)
        self._take_time = take_time

    def perform(self, *arguments):
        self._take_time()
        return super().perform(*arguments)


class ToySource(ModelSource):
    def initial_weights(self):
        weights = Flat(self.layout)
        weights.values.copy_(torch.arange(len(weights.values)).sin())
        return weights

    def replica(self, device, threads, loss, placement, trains):
        return TimedReplica(loss)


class ToyPlan(Plan):
    def workload(self, source):
        return Workload()


def export(weights, state, folder):
    with folder.writing("model") as partial:
        partial.mkdir()


def training_run(config, store):
    layout = layout_of(dict(Bigrams().named_parameters()))
    sizes = {"vocab_size": VOCABULARY, "width": WIDTH, "layers": 1, "frozen_weights": 0}
    rows = (Rows(each, config.objective) for each in (LENGTHS[config.objective], [5, 4]))
    weights = sum(each.numel() for each in Bigrams().parameters())
    source, plan = (
        ToySource(recipe=RECIPE, layout=layout, **sizes),
        ToyPlan(config, Corpus(*(MixedRows({"rows": each}) for each in rows), "0"), weights),
    )
    rewards = load_scores("rewards", listed(config.rewards), {})
    plan.scoring = Scoring(
        rewards,
        decode=lambda tokens: "".join(map(str, tokens)).removesuffix("0"),
        ends=[0],
        max_new_tokens=3,
    )
    fingerprint = RunFingerprint.from_settings(config, source, plan.corpus.sha256, plan.steps)
    return TrainingRun(plan, fingerprint, store, export, Launch(), lambda *_: nullcontext([]))
