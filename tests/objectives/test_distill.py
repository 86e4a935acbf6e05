"""Distillation gives the weights of a plain loop, and needs its teacher only once."""

import json
import re
import shutil
from collections import Counter
from functools import partial
from itertools import count
from pathlib import Path

import pytest
import torch
from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoTokenizer

from cloud_agents.checkpoints.base import starts_folder
from cloud_agents.config import load_settings
from cloud_agents.engine import files, logits
from cloud_agents.engine.replica import Replica
from cloud_agents.errors import ConfigError, OtherRunError, StoppedError
from cloud_agents.training.loading import load_run
from tests.objectives.test_against_trl import PLAIN, SGD, assert_same_move, their_model, train
from tests.objectives.test_bit_exact import foreign_at
from tests.objectives.test_on_the_pool import done
from tests.support.lab import metrics, trains
from tests.support.reference import batches, byte_rows, padded
from tests.support.samples import save_model, save_tokenizer
from tests.training.test_shares import waiting

LARGER = {"num_hidden_layers": 3, "hidden_size": 96, "initializer_range": 0.2}
BOTH = pytest.mark.parametrize("settings", ["distill", "on_policy"], indirect=True)


@pytest.fixture(scope="session")
def teacher(tmp_path_factory):
    return str(save_model(tmp_path_factory.mktemp("teacher"), **LARGER))


@pytest.fixture
def distill(short, teacher):
    return short | {"objective": "distill", "distill": {"teacher": teacher}, "max_steps": 10}


@pytest.fixture
def on_policy(distill, prompts):
    return changed(distill, on_policy=True) | {"data": prompts, "max_new_tokens": 6, "max_steps": 4}


@pytest.fixture
def calm(calm_runs, run_settings, settings):
    return calm_runs(json.dumps(run_settings | settings))


def changed(settings, **own):
    return settings | {"distill": settings["distill"] | own}


def descend(model, loss, rate):
    loss.backward()
    trained = [each for each in model.parameters() if each.requires_grad]
    torch.nn.utils.clip_grad_norm_(trained, 1.0)
    torch.optim.SGD(trained, rate).step()
    model.zero_grad()
    return loss.item()


def counted_logits(model, rows):
    inputs = padded(rows)
    labels = inputs.pop("labels")[:, 1:]
    return model(**inputs).logits[:, :-1][labels != -100], labels[labels != -100]


@pytest.mark.parametrize("lora", [None, {"r": 4}], ids=["full", "lora"])
def test_the_weights_are_a_plain_loops_with_logits_in_pieces(
    lab, distill, base_model, teacher, rows, lora, monkeypatch
):
    monkeypatch.setitem(logits.LOGITS_AT_ONCE, "cpu", 7 * 256)
    options = changed(distill, top_k=5, temperature=2, sft_weight=0.3)
    changes = {"lora": lora, "batch_size": 5, "max_steps": 4, "learning_rate": 0.05}
    first, ours = train(lab, options | SGD | changes)
    model, large = (
        their_model(base_model, first, lora),
        AutoModelForCausalLM.from_pretrained(teacher),
    )
    steps = [batch for epoch in (0, 1) for batch in batches(byte_rows(rows), 15, epoch)]
    for line, batch in zip(metrics(lab.output), steps, strict=True):
        own, labels = counted_logits(model, batch)
        top, tokens = counted_logits(large, batch)[0].detach().topk(5)
        wanted, found = (top / 2).softmax(-1), (own / 2).log_softmax(-1).gather(1, tokens)
        kl = (wanted * (wanted.log() - found)).sum(1).mean()
        loss = 0.7 * 4 * kl + 0.3 * torch.nn.functional.cross_entropy(own, labels)
        agreement = (own.argmax(1) == tokens[:, 0]).float().mean().item()
        assert [line["kl"], line["agreement"]] == pytest.approx([kl.item(), agreement], rel=1e-4)
        assert line["loss"] == pytest.approx(descend(model, loss, 0.05), rel=1e-4)
    assert_same_move(first, ours, model)


def test_on_policy_the_weights_are_a_plain_loops(lab, on_policy, base_model, teacher):
    trained_on = []

    class Telling(Replica):
        def train(self, request, progress):
            trained_on.extend((request.step, row) for row in request.rows)
            return super().train(request, progress)

    settings = changed(on_policy, temperature=0.8) | SGD | {"learning_rate": 0.05}
    first, ours = train(lab, settings, build=Telling.build)
    model, large = (
        their_model(base_model, first, None),
        AutoModelForCausalLM.from_pretrained(teacher),
    )
    for line in metrics(lab.output):
        rows = [row for step, row in trained_on if step == line["step"]]
        prompts = [bytes(row.tokens[~row.counted].tolist()).decode() for row in rows]
        assert len(prompts) == 3 and all(re.fullmatch("Say a*:", text) for text in prompts)
        batch = [
            (r.tokens.tolist(), (r.tokens * r.counted - 100 * ~r.counted).tolist()) for r in rows
        ]
        own, theirs = (
            (found / 0.8).log_softmax(-1).gather(1, tokens[:, None])
            for found, tokens in (counted_logits(each, batch) for each in (model, large))
        )
        advantages = (theirs - own).detach()
        descend(model, -(advantages * own).mean(), 0.05)
        assert line["loss"] == pytest.approx(-advantages.mean().item(), rel=1e-4)
    assert_same_move(first, ours, model)


def test_over_the_whole_vocabulary_the_losses_and_weights_are_trls(
    lab, distill, base_model, teacher, rows, monkeypatch
):
    monkeypatch.setenv("TRL_EXPERIMENTAL_SILENCE", "1")
    from trl.experimental.gkd import GKDConfig, GKDTrainer

    changes = {"batch_size": 2, "max_steps": 4, "learning_rate": 0.05}
    first, ours = train(lab, changed(distill, top_k=256, sft_weight=0) | SGD | changes)
    ordered = [row for batch in batches(byte_rows(rows), 6) for row in batch]
    steps = {"max_steps": 4, "per_device_train_batch_size": 6, "learning_rate": 0.05}
    order = {"train_sampling_strategy": "sequential", "lr_scheduler_type": "constant"}
    trainer = GKDTrainer(
        model := their_model(base_model, first, None),
        AutoModelForCausalLM.from_pretrained(teacher),
        GKDConfig(**PLAIN, **steps, **order, optim="sgd", lmbda=0, beta=0, temperature=1),
        data_collator=lambda some: padded([(row["input_ids"], row["labels"]) for row in some]),
        train_dataset=Dataset.from_list([{"input_ids": a, "labels": b} for a, b in ordered]),
        processing_class=AutoTokenizer.from_pretrained(base_model),
    )
    trainer.train()
    for line, theirs in zip(metrics(lab.output), trainer.state.log_history[:4], strict=True):
        assert line["loss"] == pytest.approx(theirs["loss"], rel=1e-4)
    assert_same_move(first, ours, model)


@BOTH
def test_three_unequal_agents_give_the_bits_of_one(lab, settings, calm):
    meddle = lab.until_all_have_worked(3, "teacher")
    for number, seconds in enumerate((0, 0.02, 0.1)):
        lab.add_agent(f"agent{number}", build=waiting(seconds), meddle=meddle)
    summary = lab.train(**settings)
    assert (summary["weights_sha256"], summary["bit_exact"]) == (calm["weights_sha256"], True)
    assert summary["scores"] == calm["scores"] and summary["scores"].keys() == {"kl", "agreement"}


@BOTH
def test_kills_in_the_teachers_work_leave_the_bits_unchanged(lab, settings, calm, command):
    def teachers_job(number):
        seen = count(1)
        return lambda job: job.job_type == "teacher" and next(seen) == number

    run = lab.start_and_lose_an_agent(teachers_job(4), **settings)
    assert isinstance(lab.stop_at(run, teachers_job(3)), StoppedError)
    lab.add_agent()
    summary = lab.train(**settings)
    assert (summary["weights_sha256"], summary["bit_exact"]) == (calm["weights_sha256"], True)
    assert "The hashes agree" in command("audit", f"output_dir={lab.output}", "--from", 0).out


@pytest.mark.parametrize("settings", ["distill"], indirect=True)
def test_each_row_meets_the_teacher_once_and_then_it_may_go(lab, settings, calm, teacher, command):
    own, seen = changed(settings, teacher=shutil.copytree(teacher, f"{Path.cwd()}/own")), Counter()

    class Counting(Replica):
        def log_probs(self, request, progress):
            seen.update(row.tokens.tobytes() for row in request.rows)
            return super().log_probs(request, progress)

    run = lab.start(**own)
    assert isinstance(lab.stop_at(run, partial(trains, 2), build=Counting.build), StoppedError)
    assert list(seen.values()) == [1] * 30
    shutil.rmtree("own")
    shutil.rmtree(
        files.cached_folder(run.coordinator.loaded.fingerprint.source.teacher.base.sha256)
    )
    lab.add_agent()
    assert lab.train(**own)["weights_sha256"] == calm["weights_sha256"]
    figures = json.loads(command("evaluate", "--json", f"output_dir={lab.output}").out)
    assert figures["scores"] == pytest.approx(calm["scores"], rel=1e-4)
    before = command("evaluate", "--json", f"output_dir={lab.output}", "--checkpoint", 0)
    assert json.loads(before.out)["scores"] == pytest.approx(
        metrics(lab.output)[0]["scores"], rel=1e-4
    )


@pytest.mark.parametrize("settings", ["distill"], indirect=True)
def test_a_damaged_file_is_made_anew(lab, settings, calm):
    lab.train_until(1, **settings)
    for path in (lab.output / "teacher").glob("*/*"):
        path.write_bytes(path.read_bytes()[:-9])
    lab.add_agent()
    assert lab.train(**settings)["weights_sha256"] == calm["weights_sha256"]


def test_a_padded_vocabulary_is_no_difference(lab, on_policy, teacher):
    large = AutoModelForCausalLM.from_pretrained(shutil.copytree(teacher, "padded"))
    large.resize_token_embeddings(320, mean_resizing=False)
    large.save_pretrained("padded")
    student = {"model_id": str(save_model(Path("student"), vocab_size=400)), "eval_fraction": 0}
    lab.add_agent()
    found = []
    for name in (teacher, "padded"):
        output = Path(f"run-{len(found)}")
        lab.train(**changed(on_policy, teacher=name) | student | {"output_dir": str(output)})
        found.append([line["loss"] for line in metrics(output)])
    assert found[0] == pytest.approx(found[1], rel=1e-4)


def test_other_tokens_are_refused_before_the_weights_are_read(run_settings, distill):
    save_tokenizer(save_model(Path("other"), vocab_size=258))
    Path("other/model.safetensors").unlink()
    with pytest.raises(
        ConfigError, match=r"distill\.teacher: its tokens differ from the student's"
    ):
        load_run(load_settings(run_settings | changed(distill, teacher="other")))


@BOTH
def test_a_quantised_teacher_streams_with_a_resident_ones_bits(
    lab, settings, calm_runs, run_settings
):
    kept = []

    def streaming(recipe, base, device, threads, loss, placement):
        if recipe.quantised:
            kept.append(placement := placement._replace(kept=0))
        return Replica.build(recipe, base, device, threads, loss, placement)

    quantised = changed(settings, teacher_quantization="nf4") | {"max_steps": 2}
    lab.add_agent(build=streaming)
    summary, calm = lab.train(**quantised), calm_runs(json.dumps(run_settings | quantised))
    assert (summary["weights_sha256"], summary["bit_exact"]) == (calm["weights_sha256"], True)
    assert len(kept) == 1


@BOTH
def test_a_teacher_of_another_profile_ends_exactness(lab, settings):
    lab.add_agent(build=foreign_at("teacher"))
    assert "another kind" in lab.train(**settings | {"max_steps": 1})["bit_exact_reason"]


@BOTH
def test_a_lying_teacher_fails_its_audit(lab, settings, calm, caplog):
    class Liar(Replica):
        def log_probs(self, request, progress):
            found = super().log_probs(request, progress)
            for row in found.rows:
                row.arrays["log_probs"][:] += 1
            return found

    meddle = lab.until_all_have_worked(2, "teacher")
    lab.add_agent("liar", build=Liar.build, meddle=meddle)
    lab.add_agent("honest", meddle=meddle)
    assert lab.train(**settings, audit_fraction=1)["weights_sha256"] == calm["weights_sha256"]
    assert re.search(r"liar\S* is set aside", caplog.text)


def test_a_run_with_an_adapter_teaches_and_any_run_is_measured_against_it(
    lab, distill, short, base_model, rows, command
):
    lab.add_agent()
    lab.train(**short | {"lora": {"r": 4}, "learning_rate": 0.05, "output_dir": "tuned"})
    taught = changed(distill, teacher="tuned", top_k=256, sft_weight=0)
    summary = lab.train(**taught)
    assert summary["scores"]["kl"] < 0.7 * metrics(lab.output)[0]["scores"]["kl"]
    shutil.rmtree(starts_folder())
    for which in (0, "last"):
        measured = command("evaluate", rows, f"output_dir={lab.output}", "--checkpoint", which)
        assert "agreement" in measured.out, measured.err
    itself = ["output_dir=tuned", "objective=distill", "distill.teacher=tuned", "distill.top_k=256"]
    scores = json.loads(command("evaluate", rows, "--json", *itself).out)["scores"]
    assert scores == pytest.approx({"kl": 0, "agreement": 1}, abs=1e-5)
    with pytest.raises(OtherRunError, match="the teacher's hash was"):
        lab.train(**changed(taught, teacher=str(base_model)) | {"max_steps": 11})


@pytest.mark.parametrize("changes", [{"mode": "local", "local_steps": 2}, {"mode": "async"}])
def test_it_learns_in_the_modes_for_slow_links(lab, distill, changes):
    lab.add_agent()
    summary = lab.train(**distill | changes)
    assert summary["eval_loss"] < metrics(lab.output)[0]["eval_loss"]
    assert not done(lab, "teacher")


@BOTH
def test_a_dry_run_gives_the_teachers_memory_and_disk(lab, settings, command):
    said = command("train", "--dry-run", *lab.command_line(**settings)).out
    assert re.search(r"with the teacher: up to about \d+ MB, so it fits", said)
    assert "cannot be traced" not in said
    if promised := re.search(r"top k: about ([\d.]+) MB", said):
        lab.add_agent()
        lab.train(**settings)
        taken = sum(path.stat().st_size for path in (lab.output / "teacher").glob("*/*"))
        assert 1e6 * float(promised[1]) == pytest.approx(taken, rel=0.3)
    assert bool(promised) == ("on_policy" not in settings["distill"])


@pytest.mark.parametrize(
    ("own", "more", "said"),
    [
        ({"teacher": None}, {}, "needs distill.teacher"),
        ({"teacher": "./nowhere/at/all"}, {}, "distill.teacher: "),
        ({"on_policy": True, "top_k": 8}, {}, "no use for distill.top_k"),
        ({"on_policy": True}, {"mode": "local"}, "mode: local cannot serve"),
        ({}, {"objective": "sft"}, "is for objective: distill"),
    ],
)
def test_what_cannot_work_is_refused(run_settings, distill, own, more, said, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with pytest.raises(ConfigError, match=said):
        load_run(load_settings(run_settings | changed(distill, **own) | more))
