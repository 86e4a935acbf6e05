"""Compression, overlap and local steps keep the same-bits promise."""

import copy
import threading
from contextlib import closing

import pytest
import torch
from transformers import AutoModelForCausalLM

from cloud_agents.checkpoints.store import CheckpointStore
from cloud_agents.engine.replica import Replica
from cloud_agents.errors import ConfigError, StoppedError
from tests.support import reference, samples
from tests.support.lab import Lab, metrics, wait_until

LOCAL = {"mode": "local", "local_steps": 3, "num_epochs": 3}
WAYS = {
    "fp16": {"compression": "fp16"},
    "int8": {"compression": "int8"},
    "int4": {"compression": "int4"},
    "overlap": {"overlap": True},
    "overlap-int8": {"overlap": True, "compression": "int8"},
    "local": LOCAL,
    "local-int4": LOCAL | {"compression": "int4"},
}


@pytest.fixture(scope="module", params=WAYS)
def way(request, couchdb_url, rows, tmp_path_factory):
    """The settings, and what one agent makes of them when nothing happens."""
    settings = WAYS[request.param]
    with closing(Lab(couchdb_url, tmp_path_factory.mktemp("way"), samples.tiny_run(rows))) as lab:
        lab.add_agent()
        return settings, lab.train(**settings) | {"losses": lab.losses()}


def assert_same(lab, summary, alone):
    assert summary["weights_sha256"] == alone["weights_sha256"]
    assert summary["bit_exact"]
    assert lab.losses() == alone["losses"]


def test_three_agents_of_which_one_dies_end_on_the_hash_of_one(lab, way):
    fatal = []

    def die_once(job, compute):
        if job.params.step >= 4 and job.attempt == 1 and not fatal:
            fatal.append(job)
            next(agent for agent in agents if agent.id == job.agent).halt.request(StoppedError())
        return compute()

    agents = lab.add_agents(3, meddle=die_once)
    summary = lab.train(lease_seconds=2, **way[0])
    assert lab.client.get_job(fatal[0].id).status != "completed"
    assert_same(lab, summary, way[1])


def test_a_resumed_run_ends_on_the_same_hash_and_its_audit_agrees(lab, way, command):
    assert isinstance(lab.train_until(4, **way[0]), StoppedError)
    assert 0 < CheckpointStore(lab.output).peek().state.step <= 4
    lab.add_agents(2)
    assert_same(lab, lab.train(**way[0]), way[1])
    assert "The hashes agree" in command("audit", *lab.command_line(**way[0])).out


def test_int8_moves_a_fifth_of_the_bytes_for_the_same_loss(lab, calm):
    lab.add_agent()
    summary = lab.train(compression="int8")
    assert summary["bytes_up"] == pytest.approx(calm["bytes_up"] / 4, rel=0.02)
    # Its first version and its last come in full.
    assert summary["bytes_down"] < 0.35 * calm["bytes_down"]
    assert summary["eval_loss"] == pytest.approx(calm["eval_loss"], rel=0.005)
    assert summary["weights_sha256"] != calm["weights_sha256"]


def test_what_agents_hold_stays_close_to_the_masters_however_long_the_run(lab):
    lab.add_agent()
    lab.train(compression="int4", max_steps=40, jobs_per_step=1, lr_scheduler="constant")
    last = CheckpointStore(lab.output).peek()
    gaps = [(last.published["current"][name] - w).abs().max() for name, w in last.weights.items()]
    # One step's rounding is at most a fourteenth of its largest move. Forty would add up to more.
    assert 0 < max(gaps) < 3e-3 / 14


@pytest.mark.parametrize(("compression", "then"), [("none", "version"), ("int8", "delta")])
def test_a_joiner_whose_download_outlasts_steps_catches_up(lab, compression, then):
    fetched, joiners = [], []

    def slow_first_download(verb, blob):
        if blob.name.startswith("version") and not fetched:
            step = len(lab.losses())
            wait_until(lambda: len(lab.losses()) > step + 3)
        if blob.name.startswith(("version", "delta")):
            fetched.append(blob.name.partition("-")[0])

    def join_late(job, compute):
        if job.params.step == 4 and not joiners:
            joiners.append(lab.add_agent("joiner", before_chunk=slow_first_download))
        return compute()

    lab.add_agent("first", meddle=join_late)
    run = lab.start(compression=compression, max_steps=10**6, steps_per_epoch=10**6)
    wait_until(lambda: lab.losses() and "joiner" in lab.workers())
    run.coordinator.stop()
    assert fetched[0] == "version" and then in fetched[1:]
    assert not [job for job in lab.jobs() if job["status"] == "failed"]


def test_a_result_goes_up_while_the_next_job_computes(lab, calm):
    second_done = threading.Event()

    class Watched(Replica):
        trained = 0

        def compute(self, *arguments, train, **options):
            outcome = super().compute(*arguments, train=train, **options)
            self.trained += train
            if self.trained == 3:
                second_done.set()
            return outcome

    def hold_the_first_result(verb, blob):
        if verb == "put" and ".step-0000001-job-0001" in blob.name:
            assert second_done.wait(60)

    lab.add_agent(build=Watched.build, before_chunk=hold_the_first_result)
    summary = lab.train()
    assert (summary["weights_sha256"], summary["jobs_reissued"]) == (calm["weights_sha256"], 0)


def test_with_overlap_a_step_computes_while_the_one_before_goes_up(lab):
    later = threading.Event()

    def hold_the_first_result(verb, blob):
        if verb == "get" and blob.name.startswith("step-0000003"):
            later.set()
        if verb == "put" and ".step-0000002" in blob.name:
            assert later.wait(60)

    lab.add_agent(before_chunk=hold_the_first_result)
    assert lab.train(overlap=True, max_steps=4)["jobs_reissued"] == 0
    jobs = [job["params"] for job in lab.jobs() if job["job_type"] == "gradient_computation"]
    assert {(job["step"], job["version"]) for job in jobs} == {(1, 0), (2, 0), (3, 1), (4, 2)}


def test_overlap_matches_a_plain_loop_whose_gradients_are_one_step_old(lab, rows, base_model):
    settings = samples.pretrained(base_model, overlap=True, optimizer="sgd", learning_rate=0.3)
    settings |= {"jobs_per_step": 1, "batch_size": 5, "gradient_accumulation_steps": 1}
    settings |= {"eval_fraction": 0, "num_epochs": 1, "lr_scheduler": "constant"}
    lab.add_agents(2)
    lab.train(max_grad_norm=0, **settings)

    versions, expected = [AutoModelForCausalLM.from_pretrained(base_model)] * 2, []
    for batch in reference.batches(reference.byte_rows(rows), 5):
        loss, newest = versions[-2](**reference.padded(batch)).loss, copy.deepcopy(versions[-1])
        gradients = torch.autograd.grad(loss, list(versions[-2].parameters()))
        for weight, gradient in zip(newest.parameters(), gradients, strict=True):
            weight.data -= 0.3 * gradient
        versions.append(newest)
        expected.append(loss.item())
    assert [loss for _, loss in lab.losses()] == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("overlap", [False, True])
def test_local_steps_match_a_plain_diloco_loop(lab, rows, base_model, overlap):
    local = {"optimizer": "adamw", "rate_factor": 1, "beta1": 0.9, "warmup_steps": 0}
    local |= {"outer_rate": 0.7, "outer_momentum": 0.5, "overlap": overlap}
    settings = samples.pretrained(base_model, mode="local", local_steps=2, local=local)
    settings |= {"jobs_per_step": 1, "batch_size": 5, "gradient_accumulation_steps": 1}
    settings |= {"eval_fraction": 0, "num_epochs": 1, "lr_scheduler": "constant"}
    lab.add_agents(2)
    lab.train(learning_rate=1e-3, **settings)

    outer_model = AutoModelForCausalLM.from_pretrained(base_model)
    outer = torch.optim.SGD(outer_model.parameters(), 0.7, momentum=0.5, nesterov=True)
    batches, expected = reference.batches(reference.byte_rows(rows), 5), []
    versions = [copy.deepcopy(outer_model)] * 2
    for first in (0, 2, 4):
        start = versions[-2 if overlap else -1]
        model = copy.deepcopy(start)
        inner = torch.optim.AdamW(model.parameters(), 1e-3, (0.9, 0.95), weight_decay=0)
        expected += [reference.step(model, inner, batch) for batch in batches[first : first + 2]]
        for own, was, now in zip(
            *(m.parameters() for m in (outer_model, start, model)), strict=True
        ):
            own.grad = (was - now).detach()
        outer.step()
        versions.append(copy.deepcopy(outer_model))

    assert [loss for _, loss in lab.losses()] == pytest.approx(expected, rel=1e-4)
    ours = reference.flat(AutoModelForCausalLM.from_pretrained(lab.output / "model"))
    theirs = reference.flat(outer_model)
    assert (ours - theirs).norm() < 1e-3 * (theirs - reference.flat(versions[0])).norm()


def test_local_steps_count_and_log_as_steps_do(lab, calm):
    lab.add_agent()
    summary = lab.train(mode="local", local_steps=3, eval_steps=2)
    assert [summary[k] for k in ("steps", "examples", "tokens")] == [8, 54, calm["tokens"]]
    assert [step for step, _ in lab.losses()] == list(range(1, 9))
    assert [line["step"] for line in metrics(lab.output) if "eval_loss" in line] == [0, 3, 4, 7, 8]
    assert list(CheckpointStore(lab.output).by_step())[-1] == 8


def test_an_audit_has_the_coordinator_recompute_a_coded_round(lab, way):
    lab.add_agent()
    assert_same(lab, lab.train(audit_fraction=0.2, **way[0]), way[1])


def test_resuming_with_another_compression_or_with_overlap_is_refused(lab):
    lab.train_until(2)
    with pytest.raises(ConfigError, match="compression was none and is now int8"):
        lab.train(compression="int8")
    with pytest.raises(ConfigError, match="overlap was False and is now True"):
        lab.train(overlap=True)
