"""sweep and runs."""

import json
from pathlib import Path

import pytest

from cloud_agents.config.sweep import load_sweep
from cloud_agents.errors import ConfigError
from tests.support.lab import losses

pytestmark = pytest.mark.two_jobs


def test_only_commas_outside_brackets_and_quotes_part_values():
    words = ["lora={r: 4, alpha: 8}", "data=[a,b],c", 'system_prompt="Yes, sir",don\'t', "seed=1,1"]
    runs = load_sweep(None, words).runs
    assert [(run.data, run.system_prompt) for run in runs] == [
        (data, prompt) for data in (["a", "b"], "c") for prompt in ("Yes, sir", "don't")
    ]
    assert {run.lora.alpha for run in runs} == {8}


def test_every_run_has_a_folder_of_its_own_under_the_sweeps():
    runs = load_sweep(None, ["data=../a/b,..,../A/b,../a_b," + "x" * 300]).runs
    assert len({run.output_dir.name.lower() for run in runs}) == 5
    assert {run.output_dir.resolve().parent for run in runs} == {Path("runs/default").resolve()}


@pytest.mark.parametrize(
    ("words", "said"),
    [
        (["seed=1"], "several values"),
        (["agents=1,2"], "same for all runs"),
        (["seed=1,-1"], "with seed=-1"),
    ],
)
def test_a_sweep_that_cannot_be_is_refused(words, said):
    with pytest.raises(ConfigError, match=said):
        load_sweep(None, words)


def test_all_runs_are_checked_before_the_first_starts(lab, command, rows):
    ended = command("sweep", *lab.command_line(), f"data={rows},absent.csv")
    assert (ended.status, "No run was started" in ended.err) == (2, True)
    assert not lab.output.exists()


def test_a_failed_run_does_not_end_the_others_and_the_command_resumes(lab, command, monkeypatch):
    monkeypatch.setenv("COLUMNS", "100")
    lab.add_agent()
    line = lab.command_line(optimizer="sgd", max_grad_norm=0, max_steps=3)
    ended = command("sweep", *line, "learning_rate=1e30,0.001,0.1")
    heads, *rows = (row.split() for row in ended.out.splitlines())
    assert (ended.status, heads[:3]) == (1, ["run", "learning_rate", "state"])
    assert rows[0][:4] == ["learning_rate-0.1", "(best)", "0.1", "finished"]
    assert "diverged" in (lab.output / "learning_rate-1e30/failure.txt").read_text()

    finished = (lab.output / "learning_rate-0.1/summary.json").stat().st_mtime_ns
    assert command("sweep", *line, "learning_rate=0.1,0.01").status == 0
    assert (lab.output / "learning_rate-0.1/summary.json").stat().st_mtime_ns == finished
    found = json.loads(command("runs", lab.output, "--json").out)
    assert sorted(run["state"] for run in found["runs"]) == ["failed", *["finished"] * 3]
    assert (found["format"], found["warning"]) == (1, None)

    lab.train(max_steps=1, eval_fraction=0.3, output_dir=str(lab.output / "other"))
    assert "same rows" in json.loads(command("runs", lab.output, "--json").out)["warning"]

    lab.train(max_steps=1)  # A run in the sweep's own folder neither hides it nor stops it.
    assert len(json.loads(command("runs", lab.output, "--json").out)["runs"]) == 6
    assert command("sweep", *line, "learning_rate=0.1,0.01").status == 0


def test_without_any_pool_the_runs_share_one_and_its_agents(spawn, run_settings, calm):
    Path("sweep.yaml").write_text(json.dumps(run_settings | {"agents": 1, "output_dir": "all"}))
    sweep = spawn("sweep", "--config", "sweep.yaml", "weight_decay=0.1,0")
    assert sweep.summary(Path("all/weight_decay-0"))["weights_sha256"] == calm["weights_sha256"]
    assert losses(Path("all/weight_decay-0.1")) != calm["losses"]
    ledgers = [path.read_text().splitlines()[0] for path in Path("all").glob("*/jobs.jsonl")]
    assert len({json.loads(line)["agents"][0] for line in ledgers}) == 1
