"""A new run that starts from a checkpoint of another."""

import shutil
from pathlib import Path

import pytest

import cloud_agents
from cloud_agents.errors import CloudAgentsError, StoppedError
from tests.support.lab import metrics
from tests.support.samples import pretrained

pytestmark = pytest.mark.two_jobs

LORA = {"r": 4}
FIRST = {"max_steps": 2, "save_steps": 1, "learning_rate": 0.01, "output_dir": "a"}


def first_loss(folder):
    return metrics(Path(folder))[0]["eval_loss"]


@pytest.mark.parametrize(
    ("first", "second", "exports"),
    [
        ({"lora": LORA}, {}, {"base-adapter", "adapter"}),
        ({"lora": LORA}, {"lora": LORA | {"dropout": 0.1}}, {"base-adapter", "adapter"}),
        ({"lora": LORA}, {"lora": {"r": 2}}, {"base", "adapter"}),
        ({"lora": LORA}, {"lora": False}, {"base"}),
        ({}, {"lora": LORA, "quantization": "none"}, {"base", "adapter"}),
    ],
)
def test_it_starts_from_that_steps_weights_with_any_settings(
    lab, base_model, first, second, exports
):
    lab.add_agent()
    lab.train(**pretrained(base_model, **FIRST | first, eval_steps=1))
    lab.train(**pretrained("a", model_revision="1", max_steps=1, output_dir="b", **second))
    losses = [line["eval_loss"] for line in metrics(Path("a")) if "eval_loss" in line]
    assert first_loss("b") == pytest.approx(losses[1], abs=1e-5) != losses[2]
    assert {path.name for path in Path("b").iterdir()} & {
        "base",
        "base-adapter",
        "adapter",
    } == exports


def test_it_resumes_as_if_unbroken_when_the_runs_before_it_are_gone(lab, command, base_model):
    Path("pairs.csv").write_text(
        "prompt,chosen,rejected\n" + "".join(f"{n},a,b\n" for n in range(9))
    )
    agent = lab.add_agent()
    lab.train(**FIRST)
    lab.train(**pretrained("a", lora=LORA, **FIRST | {"output_dir": "b"}))
    third = pretrained("b", objective="dpo", data="pairs.csv", max_steps=3, learning_rate=0.01)
    unbroken = lab.train(**third, output_dir="unbroken")
    agent.leave()
    assert isinstance(lab.train_until(1, **third, output_dir="c"), StoppedError)
    with pytest.raises(CloudAgentsError, match="holds a run with other data or settings"):
        lab.train(**third, model_revision="1", output_dir="c")

    for name in ("a", "b"):
        shutil.rmtree(name)
    assert "starts" in command("clean", "--cache").out
    Path("c").rename("moved")
    lab.add_agent()
    resumed = lab.train(**third, output_dir="moved")
    assert (resumed["weights_sha256"], resumed["bit_exact"]) == (unbroken["weights_sha256"], True)
    found = cloud_agents.evaluate(output_dir="moved")
    assert found["eval_loss"] == pytest.approx(resumed["eval_loss"], abs=1e-5)
    assert cloud_agents.export(output_dir="moved").is_dir()


def test_what_names_no_checkpoint_is_refused(lab, command):
    lab.add_agent()
    lab.train(max_steps=1, eval_fraction=0, output_dir="all/a")
    for changes, message in [
        ({"model_revision": "7"}, 'model_revision: all/a has no checkpoint "7"'),
        ({"model_revision": "best"}, "none was evaluated"),
        ({"output_dir": "all/a"}, "model_id and output_dir are both all/a"),
        ({"model_id": "all"}, "all holds 1 run(s). Set model_revision=best"),
    ]:
        ended = command("train", *lab.command_line(**pretrained("all/a") | changes))
        assert (ended.status, message in ended.err) == (2, True), ended.err
