"""The package's functions, in a program and in a notebook."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import datasets
import nbformat
import pytest
import torch
from nbclient import NotebookClient

import cloud_agents
from cloud_agents.errors import ConfigError, DataError, JobFailedError
from tests.support.lab import begins, metrics, wait_until
from tests.support.samples import pretrained

pytestmark = pytest.mark.two_jobs

CELLS = (
    "import cloud_agents\nsettings = {settings}",
    "def short(completions, **_):\n    return [float(len(text) < 99) for text in completions]",
    "summary = cloud_agents.train(scores=short, **settings)",
    "print(cloud_agents.evaluate(scores=short, **settings)['scores'])",
    "print(cloud_agents.export('exported', adapter=True, **settings))",
)


def rows_in(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def test_importing_the_package_imports_no_library():
    code = "import sys, cloud_agents; print(*sys.modules)"
    imported = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
    assert not imported & {"torch", "pydantic", "ray", "transformers", "cloud_agents.api"}


@pytest.mark.parametrize("kind", [list, datasets.Dataset.from_list])
def test_rows_train_as_their_file_does_and_the_callback_gets_each_step(kind, lab, calm, rows):
    lab.add_agent()
    seen = []
    summary = cloud_agents.train(
        **lab.settings | {"data": kind(rows_in(rows))}, callback=seen.append
    )
    assert summary["weights_sha256"] == calm["weights_sha256"]
    assert [(line["step"], line["loss"]) for line in seen] == calm["losses"]


def test_a_row_that_is_no_mapping_is_named(lab):
    with pytest.raises(DataError, match="row 2 is a int"):
        cloud_agents.train(**lab.settings | {"data": [{"text": "a"}, 7]})


def test_an_interrupt_saves_and_the_same_call_resumes(lab, calm):
    def interrupt(job, compute):
        if begins(3, job):
            os.kill(os.getpid(), signal.SIGINT)
            wait_until(lambda: list(lab.output.glob("checkpoints/*")))
        return compute()

    agent = lab.add_agent(meddle=interrupt)
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        cloud_agents.train(**lab.settings)
    signal.signal(signal.SIGINT, before)
    assert [path.name for path in lab.output.glob("checkpoints/*")] == ["checkpoint_step_2.pt"]
    agent.leave()
    lab.add_agent()
    assert cloud_agents.train(**lab.settings)["weights_sha256"] == calm["weights_sha256"]


def test_functions_reward_and_score_and_all_three_ways_of_asking_agree(lab):
    def letters(completions, **_):
        return [float(sum(map(str.isalpha, text))) for text in completions]

    lab.add_agent()
    rows = [{"prompt": f"{n}?"} for n in range(8)]
    grpo = {"objective": "grpo", "grpo": {"num_generations": 2}, "max_new_tokens": 5}
    cloud_agents.train(**lab.settings | grpo | {"data": rows, "max_steps": 1}, rewards=letters)
    assert any(line.get("reward") for line in metrics(lab.output))
    run = {"output_dir": lab.output}
    found = cloud_agents.evaluate(rows[:2], rewards=letters, **run)
    answers = cloud_agents.generate(["0?", [{"role": "user", "content": "1?"}]], **run)
    assert [each["answer"] for each in found["answers"]] == answers
    assert found["scores"] == {"letters": sum(letters(answers)) / 2}
    assert cloud_agents.generate("0?", **run) == answers[0]


def test_a_programs_run_is_seen_as_running_and_then_as_failed(lab, command):
    def state():
        return json.loads(command("runs", lab.output, "--json").out)["runs"][0]["state"]

    def look(_):
        seen.append((state(), "Interrupt it there" in command("stop", *lab.command_line()).err))

    seen, diverging = [], {"optimizer": "sgd", "max_grad_norm": 0, "learning_rate": 1e30}
    lab.add_agent()
    with pytest.raises(JobFailedError, match="diverged"):
        cloud_agents.train(**lab.settings | diverging, callback=look)
    assert (seen[0], state()) == (("running", True), "failed")


def test_a_moved_run_is_evaluated_on_its_rows_without_its_functions(lab, rows, tmp_path):
    lab.add_agent()
    settings = lab.settings | {"data": rows_in(rows), "max_steps": 1, "max_new_tokens": 1}
    summary = cloud_agents.train(**settings, scores=lambda completions: [1] * len(completions))
    moved = lab.output.rename(tmp_path / "moved")
    found = cloud_agents.evaluate(output_dir=moved, scores=[])
    assert (found["eval_loss"], found["scores"]) == (pytest.approx(summary["eval_loss"]), {})
    with pytest.raises(ConfigError, match="for a merged folder"):
        cloud_agents.export(output_dir=moved, gguf=True, dtype="bf16")


def test_a_notebook_trains_scores_and_exports(lab, base_model, tmp_path):
    lab.add_agent()
    settings = lab.settings | pretrained(base_model, lora=True, max_steps=2, max_new_tokens=4)
    cells = [nbformat.v4.new_code_cell(cell.format(settings=settings)) for cell in CELLS]
    notebook = nbformat.v4.new_notebook(cells=cells)
    NotebookClient(notebook, resources={"metadata": {"path": tmp_path}}).execute()
    shown = [json.dumps(cell.outputs) for cell in notebook.cells]
    assert "<progress" in shown[2]
    assert "{'short': 1.0}" in shown[3]
    assert (tmp_path / "exported/adapter_model.safetensors").exists()


def test_evaluate_and_generate_leave_torch_as_the_program_had_it(base_model, rows):
    def state():
        modes = torch.get_num_threads(), torch.are_deterministic_algorithms_enabled()
        return modes, torch.get_rng_state().tolist()

    torch.use_deterministic_algorithms(False)
    torch.set_num_threads(3)
    torch.manual_seed(123)
    before, model = state(), {"model_id": base_model, "checkpoint": 0, "max_new_tokens": 2}
    cloud_agents.evaluate(rows, scores="exact", **model)
    after = state()
    cloud_agents.generate("a", **model)
    assert before == after == state()
