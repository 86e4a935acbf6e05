"""Labels, the best checkpoint by a score, and runs side by side on one file."""

import io
import json
import re
import sys
from pathlib import Path

import datasets
import pytest
import torch
import yaml
from sklearn import metrics as sklearn
from transformers import AutoModelForCausalLM, AutoTokenizer

import cloud_agents
from cloud_agents.checkpoints.state import RunState
from cloud_agents.config import Settings
from cloud_agents.errors import ConfigError, DataError
from cloud_agents.inference.model import open_model
from cloud_agents.inference.rows import read_all
from tests.support.lab import metrics
from tests.support.samples import pretrained, save_model

# One begins as another does, and one is markup.
LABELS = ["<b>", "no", "not yet"]
SPELLINGS = [*LABELS, *(f" {label}" for label in LABELS)]
TEMPLATE = "Sort {prompt}:"


def write(name, head, numbers):
    rows = (f"{'xyz'[n % 3] * 3}{n},{LABELS[n % 3]}" for n in numbers)
    Path(name).write_text("\n".join([head, *rows, ""]))


@pytest.fixture
def run_settings(tmp_path):
    write("a.csv", "text,label", range(24))
    write("b.csv", "Satz,Art", range(30, 54))
    write("test.csv", "Satz,Art", range(100, 112))
    base = save_model(tmp_path / "base", initializer_range=0.2)
    german = {"path": "b.csv", "columns": {"prompt": "Satz", "completion": "Art"}}
    return pretrained(base, chat_template="chatml", data=["a.csv", german]) | {
        "prompt_template": TEMPLATE,
        "labels": "auto",
        "eval_fraction": 0.25,
        "max_steps": 3,
        "learning_rate": 0.003,
        "max_length": 64,
        "agent_threads": 1,
    }


@pytest.fixture
def trained(lab):
    lab.add_agent()
    return lab.train(eval_steps=1, metric_for_best_model="macro_f1")


def chosen_by_a_plain_loop(folder, text):
    """Return the label and its confidence, with each token picked among those that can follow."""
    tokenizer = AutoTokenizer.from_pretrained(folder)
    model, end = AutoModelForCausalLM.from_pretrained(folder), "<|im_end|>"
    turns = [{"role": "user", "content": TEMPLATE.format(prompt=text)}]
    tokens = tokenizer.apply_chat_template(turns, add_generation_prompt=True)["input_ids"]
    left, confidence = {text: tokenizer.encode(text + end) for text in SPELLINGS}, 1.0
    while all(left.values()):
        allowed = sorted({own[0] for own in left.values()})
        best = model(torch.tensor([tokens])).logits[0, -1, allowed].softmax(0).max(0)
        tokens, confidence = [*tokens, allowed[best.indices]], confidence * best.values.item()
        left = {label: own[1:] for label, own in left.items() if own[0] == tokens[-1]}
    return next(iter(left)).strip(), pytest.approx(confidence, abs=1e-3)


def test_every_answer_is_a_label_and_is_asked_as_in_training(trained, lab, command, monkeypatch):
    run, texts = f"output_dir={lab.output}", ["xxx", "yyy1", "zzz22", "{prompt}"]
    expected = [chosen_by_a_plain_loop(lab.output / "model", text) for text in texts]
    Path("asked.txt").write_text("\n".join(texts))
    Path("asked.csv").write_text("\n".join(["Satz", *texts]))
    for file in ("asked.txt", "asked.csv"):
        lines = list(map(json.loads, command("generate", "--file", file, run).out.splitlines()))
        assert [(line["answer"], line["confidence"]) for line in lines] == expected
        assert [line["prompt"] for line in lines] == texts
    answers = [label for label, _ in expected]
    assert (
        cloud_agents.generate([*texts[:3], {"prompt": texts[3]}], output_dir=lab.output) == answers
    )
    monkeypatch.setattr(sys, "stdin", io.StringIO("\n".join(texts)))
    assert command("chat", run).out.splitlines() == answers
    untrained = ("generate", "xxx", "--checkpoint", 0, "--max-new-tokens", 1, run)
    assert command(*untrained).out.strip() in LABELS
    assert command(*untrained, "labels=null").out.strip() not in LABELS
    card = (lab.output / "model/README.md").read_text().partition("## How to ask")[2]
    assert json.loads(card.split("```")[1].removeprefix("json")) == {
        "prompt_template": TEMPLATE,
        "labels": LABELS,
    }


def test_an_evaluation_has_scikit_learns_figures_and_names_an_unknown_label(
    trained, lab, command, caplog
):
    with Path("test.csv").open("a") as file:
        file.write("www,maybe\n")
    ended = command("evaluate", "test.csv", "--json", *lab.command_line())
    found = json.loads(ended.out)
    assert 'counted as wrong, having an unknown label: "maybe" in test.csv, line 14' in caplog.text
    rows = yaml.safe_load((lab.output / "evaluations/step-3-test.yaml").read_text())
    sides = [row["reference"] for row in rows], [row["answer"] for row in rows]
    theirs = sklearn.classification_report(*sides, output_dict=True, zero_division=0)
    assert found["scores"] == pytest.approx(
        {"accuracy": theirs["accuracy"], "macro_f1": theirs["macro avg"]["f1-score"]}
    )
    for label, own in found["classes"].items():
        assert list(own.values()) == pytest.approx(list(theirs[label].values()))
    assert found["confusion"]["maybe"] == {rows[-1]["answer"]: 1}
    assert "maybe as " in command("evaluate", "test.csv", f"output_dir={lab.output}").out


def test_each_source_is_reported_apart_and_the_report_draws_the_confusions(trained, lab, command):
    lines = [line for line in metrics(lab.output) if "eval_loss" in line]
    last, found = lines[-1], json.loads(command("evaluate", "--json", *lab.command_line()).out)
    assert found["confusion"] == last["confusion"]
    for name, own in last["sources"].items():
        assert own["examples"] == 6
        assert found["sources"][name]["eval_loss"] == pytest.approx(own["eval_loss"], rel=1e-5)
    accuracies = [last["sources"][name]["scores"]["accuracy"] for name in ("a.csv", "b.csv")]
    assert last["scores"]["accuracy"] == pytest.approx(sum(accuracies) / 2)
    best = max(lines[1:], key=lambda line: (line["scores"]["macro_f1"], -line["eval_loss"]))
    assert (trained["best_step"], trained["best_scores"]) == (best["step"], best["scores"])

    page = (lab.output / "report.html").read_text()
    cells = re.findall(r"<title>(.*?) as (.*?): (\d+)</title>", page.replace("&lt;b&gt;", "B"))
    drawn = {(true, given): int(count) for true, given, count in cells}
    rows = json.loads(json.dumps(last["confusion"]).replace("<b>", "B"))
    assert drawn == {(true, given): n for true, row in rows.items() for given, n in row.items()}
    mistakes = page.partition("confident mistakes")[2].partition("</table>")[0]
    confidences = [int(each) for each in re.findall(r'"confidence">(\d+)%', mistakes)]
    assert len(confidences) == round(12 * (1 - last["scores"]["accuracy"])) > 0
    assert (confidences, "<b>" in page) == (sorted(confidences, reverse=True), False)


def test_a_source_without_labels_is_trained_on_and_not_classified(lab):
    Path("chat.csv").write_text("question,answer\n" + "".join(f"{n}?,{n}\n" for n in range(8)))
    lab.add_agent()
    chat = {"path": "chat.csv", "prompt_template": None}
    lab.train(data=["a.csv", chat], labels=LABELS, scores="exact", max_new_tokens=2, max_steps=1)
    sources = metrics(lab.output)[-1]["sources"]
    assert {name: set(own["scores"]) for name, own in sources.items()} == {
        "a.csv": {"exact", "accuracy", "macro_f1"},
        "chat.csv": {"exact"},
    }


def test_each_file_is_asked_with_the_template_of_the_source_that_it_is_like(lab):
    write("other.csv", "text,label", range(60, 66))
    Path("tests").mkdir()
    write("tests/1.csv", "text,label", range(3))
    write("tests/2.csv", "Satz,Art", range(3))
    other = {"path": "other.csv", "prompt_template": "Translate {prompt}"}
    lab.add_agent()
    lab.train(data=[other, "a.csv", lab.settings["data"][1] | {"prompt_template": "Nun {Satz}"}])

    def asked(data):
        _, corpus = read_all(
            open_model(Settings(output_dir=lab.output), "last"), data, [lambda c: c], tools=()
        )
        return [rows.question(0).prompt for rows in corpus.held_out.sources.values()]

    assert asked(["a.csv", "other.csv"]) == ["Sort xxx0:", "Translate xxx60"]
    assert asked("tests") == ["Sort xxx0:", "Nun xxx0"]


def test_a_data_set_with_only_a_train_split_is_evaluated_like_its_file(trained, lab, command):
    datasets.DatasetDict(train=datasets.Dataset.from_csv("test.csv")).save_to_disk("set")
    run = f"output_dir={lab.output}"
    of_set, of_file = (command("evaluate", name, run).out for name in ("set", "test.csv"))
    assert "macro" in of_file.lower()
    assert of_set == of_file


def test_a_prompt_that_is_no_text_row_or_conversation_is_refused(trained, lab):
    with pytest.raises(DataError, match=r"prompt 2: .*message"):
        cloud_agents.generate(["xxx", 42], output_dir=lab.output)


def test_a_sweep_over_templates_has_a_best_run_and_each_keeps_its_own(lab, command, caplog):
    lab.add_agent()
    config = lab.command_line(metric_for_best_model="accuracy")
    ended = command("sweep", *config, "prompt_template=A {prompt},B {prompt}", "output_dir=sweep")
    assert "(best)" in ended.out
    lab.train(output_dir="sweep/unevaluated", eval_fraction=0, max_steps=1)
    words = ["runs", "sweep", "--evaluate", "test.csv", "--json", "--checkpoint", "best"]
    plain, configured = (json.loads(command(*words, *more).out)["runs"] for more in ([], config))
    losses = [{run["output_dir"]: run["eval_loss"] for run in each} for each in (plain, configured)]
    assert losses[0] == losses[1]
    assert (len(set(losses[0].values())), losses[0]["sweep/unevaluated"]) == (4, None)
    assert "sweep/unevaluated: no checkpoint is the best" in caplog.text


def test_a_program_gives_sources_and_rows_as_dicts(lab):
    lab.add_agent()
    settings = {name: value for name, value in lab.settings.items() if name != "data"}
    with pytest.raises(ConfigError, match=r'the source a\.csv has no key "wieght"'):
        cloud_agents.train(data=[{"path": "a.csv", "wieght": 2}], **settings)
    settings["prompt_template"] = "{text} {more}"
    rows = [{"path": "a.csv", "text": "a", "more": n, "label": LABELS[n % 2]} for n in range(8)]
    cloud_agents.train(data=rows, **settings)
    assert cloud_agents.generate({"text": "a", "more": 1}, output_dir=lab.output) in LABELS
    with pytest.raises(ConfigError, match="one text cannot fill the columns of prompt_template"):
        cloud_agents.generate("a", output_dir=lab.output)


def test_a_dry_run_shows_each_source(lab, command):
    data = ["a.csv", lab.settings["data"][1] | {"weight": 2}]
    out = command("train", "--dry-run", *lab.command_line(data=data)).out
    first, second = out.split("# The source ")[1:]
    assert "rows: 18 with a weight of 2, so 36 in a pass, and 6 more held out" in second
    assert all(re.search(r"Sort \w+:.*\[\[", each, re.DOTALL) for each in (first, second))
    shares = [float(each) for each in re.findall(r"share of tokens: ([\d.]+)%", out)]
    assert (shares, "examples: 54\n" in out) == (pytest.approx([33.3, 66.7], abs=1), True)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"metric_for_best_model": "f1"}, "give only eval_loss, accuracy, macro_f1"),
        ({"metric_for_best_model": "accuracy", "eval_fraction": 0}, "needs held-out rows"),
        ({"labels": ["Yes", "No"]}, "of no row to evaluate on is one of the labels: a.csv, line"),
        ({"labels": ["no", "no<|im_end|>x"]}, "the tokenizer cannot tell"),
    ],
)
def test_what_cannot_be_measured_is_refused_before_the_run(lab, command, changes, message):
    ended = command("train", *lab.command_line(**changes))
    assert (ended.status, message in ended.err, lab.output.exists()) == (2, True, False), ended.err


@pytest.mark.parametrize(
    ("settings", "best", "without_gain"),
    [
        ({}, 4, 0),
        ({"metric_for_best_model": "f"}, 3, 2),
        ({"metric_for_best_model": "f", "early_stopping_threshold": 0.5}, 3, 3),
        ({"metric_for_best_model": "f", "greater_is_better": False}, 1, 3),
    ],
)
def test_the_best_step_and_patience_go_by_the_metric(settings, best, without_gain):
    state = RunState()
    for state.step, (loss, score) in enumerate([(0, 1), (4, 0.5), (3, 0.9), (2, 0.9), (1, 0.6)]):
        state.note_evaluation(loss, {"f": score}, Settings(**settings))
    assert (state.best_step, state.evaluations_without_gain) == (best, without_gain)


def test_a_sweep_its_best_run_and_dpo_from_it_stand_in_one_table(lab, command, caplog):
    caplog.set_level("INFO")
    Path("pairs.csv").write_text("text,chosen,rejected\nxxx,<b>,no\nyyy,no,<b>\n")
    lab.add_agent()
    config = lab.command_line(metric_for_best_model="macro_f1", eval_steps=1)
    ended = command("sweep", *config, "learning_rate=1e-9,3e-3", "output_dir=runs/sweep")
    summaries = {
        p.parent: json.loads(p.read_text()) for p in Path().glob("runs/sweep/*/summary.json")
    }
    best = max(summaries, key=lambda run: summaries[run]["best_scores"]["macro_f1"])
    assert f"{best.name} (best)" in ended.out, ended.err
    ended = command("export", "--checkpoint", "best", f"output_dir={best}", "greater_is_better=no")
    assert "kept the checkpoint with the highest macro_f1" in ended.err

    going_on = ["model_id=runs/sweep", "model_revision=best", "objective=dpo", "data=pairs.csv"]
    ended = command("train", *config, *going_on, "eval_data=pairs.csv", "output_dir=runs/dpo")
    assert f"step {summaries[best]['best_step']} of {best}" in caplog.text, ended.err
    assert "not yet" in Path("runs/dpo/model/README.md").read_text()  # No pair has this label.
    ended = command("runs", "runs", "--evaluate", "test.csv", "--checkpoint", "best", "--json")
    rows = {Path(row["output_dir"]).name: row for row in json.loads(ended.out)["runs"]}
    assert rows.keys() == {"base", "dpo", *(run.name for run in summaries)}, ended.err
    for name, which in [("base", 0), (best.name, "best")]:
        alone = cloud_agents.evaluate("test.csv", output_dir=best, checkpoint=which)
        assert (rows[name]["scores"], rows[name]["eval_loss"]) == (
            alone["scores"],
            alone["eval_loss"],
        )
    for row in rows.values():
        assert all(
            low <= row["scores"][n] <= high > low for n, (low, high) in row["intervals"].items()
        )
        assert row["intervals"].keys() == {"accuracy", "macro_f1"}
    top = max(row["scores"]["macro_f1"] for row in rows.values())
    assert [row["scores"]["macro_f1"] for row in rows.values() if row["best"]] == [top]
    assert "so its lead may be noise" in caplog.text
    low, high = rows["dpo"]["intervals"]["accuracy"]
    assert f"({low:.3f} to {high:.3f})" in Path("runs/comparison.html").read_text()
