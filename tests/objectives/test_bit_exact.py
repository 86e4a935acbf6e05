"""`bit_exact` is false wherever something that bears on the weights may have had other bits."""

import shutil
from pathlib import Path

import pytest

from cloud_agents.checkpoints.state import ALWAYS_STATED, DEFAULTS, NOT_DECISIVE, RunFingerprint
from cloud_agents.config import Settings, load_settings
from cloud_agents.engine.replica import Replica
from cloud_agents.objectives import dpo as dpo_module
from cloud_agents.objectives.score_functions import load_scores
from cloud_agents.training.loading import load_run


def foreign_at(job_type):
    """An agent whose results of this kind are those of another numeric profile."""

    class Foreign(Replica):
        def perform(self, request, progress):
            output = super().perform(request, progress)
            if request.job_type != job_type:
                return output
            other = self.profile.replace(hardware="cpu of another kind")
            return output._replace(outcome=output.outcome.replace(profile=other))

    return Foreign.build


@pytest.mark.parametrize("is_foreign", [True, False])
def test_a_reference_keeps_its_profile_past_a_kill(lab, dpo, monkeypatch, is_foreign):
    monkeypatch.setattr(dpo_module, "STEPS_AHEAD", 2)
    lab.train_until(1, **dpo)
    shutil.copytree(lab.output / "checkpoints", "before")
    agent = lab.add_agent(build=foreign_at("reference" if is_foreign else None))
    lab.train(**dpo)
    agent.leave()
    # This is what a kill before the next checkpoint leaves.
    shutil.rmtree(lab.output / "checkpoints")
    shutil.move("before", lab.output / "checkpoints")
    (lab.output / "summary.json").unlink()
    lab.add_agent()
    summary = lab.train(**dpo)
    assert summary["bit_exact"] != is_foreign
    assert ("another kind" in str(summary["bit_exact_reason"])) == is_foreign


@pytest.mark.parametrize("patience", [None, 1])
def test_an_evaluation_counts_only_if_it_may_stop_the_run(lab, patience):
    lab.add_agent(build=foreign_at("evaluation"))
    summary = lab.train(max_steps=2, eval_steps=1, early_stopping_patience=patience)
    assert summary["bit_exact"] == (patience is None)


@pytest.mark.parametrize(
    ("statement", "file"),
    [
        ("import helper", "helper.py"),
        ("from helpers.deep import LIMIT", "helpers/deep.py"),
        ("from helpers import deep", "helpers/deep.py"),
        ("import helpers.other", "helpers/deep.py"),
    ],
)
def test_a_reward_changes_with_a_module_that_it_imports(monkeypatch, statement, file):
    monkeypatch.syspath_prepend(Path.cwd())
    Path("helpers").mkdir()
    Path("helpers/other.py").write_text("from . import deep")
    Path("judge.py").write_text(f"import numpy\ndef judge():\n    {statement}")

    def source(text, changed=file):
        Path(changed).write_text(text)
        return load_scores("rewards", ["judge.py:judge"], {})[0].source

    assert source("LIMIT = 1") == source("", "unrelated.py") != source("LIMIT = 2")


@pytest.mark.parametrize(
    ("first", "each", "is_exact"),
    [
        ("random.seed(0)", "random.random()", False),
        ("random.seed(0)", "len(text) + (random.random() < 1e-9)", False),
        ("own = random.Random(0)", "own.random()", False),
        ("", "random.seed(text) or random.random()", True),
    ],
)
def test_a_resume_is_not_exact_if_a_reward_draws_on_from_earlier_calls(
    lab, grpo, first, each, is_exact
):
    body = f"def judge(completions):\n    return [{each} for text in completions]"
    Path("judge.py").write_text(f"import random\n{first}\n{body}")
    settings = grpo | {"rewards": "judge.py:judge", "max_steps": 2, "eval_fraction": 0}
    lab.train_until(1, **settings)
    lab.add_agent()
    summary = lab.train(**settings)
    assert summary["bit_exact"] == is_exact
    assert ("judge is random" in str(summary["bit_exact_reason"])) != is_exact


def test_a_new_setting_decides_the_result_unless_it_opts_out(run_settings, monkeypatch):
    class Later(Settings):
        novelty: int = 0

    monkeypatch.setitem(DEFAULTS, "novelty", 0)
    source = load_run(load_settings(run_settings)).fingerprint.source
    plain, unused, used = (
        RunFingerprint.from_settings(config, source, "", 1)
        for config in (Settings(), Later(), Later(novelty=1))
    )
    assert unused.settings == plain.settings
    assert used.differences(plain) == ["novelty was 0 and is now 1"]
    assert set(Settings.model_fields).issuperset(NOT_DECISIVE | ALWAYS_STATED)
