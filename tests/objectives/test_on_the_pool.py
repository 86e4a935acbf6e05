"""DPO and GRPO keep the promise, and a user's functions never lose a run."""

import json
import logging
from collections import Counter
from pathlib import Path

import pytest

from cloud_agents.config import load_settings
from cloud_agents.engine.replica import Replica
from cloud_agents.errors import ConfigError, ScoreError, StoppedError
from cloud_agents.training.loading import load_run
from cloud_agents.work.rows import TokenRow
from tests.support.lab import metrics, wait_until

BOTH = pytest.mark.parametrize("settings", ["dpo", "grpo"], indirect=True)


@pytest.fixture
def calm(calm_runs, run_settings, settings):
    return calm_runs(json.dumps(run_settings | settings))


def done(lab, job_type):
    return [j for j in lab.jobs() if (j["job_type"], j["status"]) == (job_type, "completed")]


@BOTH
@pytest.mark.parametrize("agents", [2, 3])
def test_any_number_of_agents_give_the_same_bits(lab, settings, calm, agents):
    kind = "generation" if settings["objective"] == "grpo" else "reference"
    lab.add_agents(agents, meddle=lab.until_all_have_worked(agents, kind))
    summary = lab.train(**settings)
    assert (summary["weights_sha256"], summary["bit_exact"]) == (calm["weights_sha256"], True)
    assert (summary["examples"], summary["scores"]) == (12, calm["scores"])
    assert len({job["agent"] for job in done(lab, kind)}) == agents


@BOTH
def test_a_resume_gives_the_same_bits_and_a_replay_too(lab, settings, calm, command):
    assert isinstance(lab.train_until(2, **settings), StoppedError)
    lab.add_agent()
    assert lab.train(**settings)["weights_sha256"] == calm["weights_sha256"]
    assert all("test" in job["key"] for job in done(lab, "reference"))
    assert "The hashes agree" in command("audit", f"output_dir={lab.output}", "--from", 0).out


@pytest.mark.parametrize("settings", ["grpo"], indirect=True)
def test_an_agent_that_dies_in_mid_answer_leaves_the_bits_unchanged(lab, settings, calm):
    tokens = []

    class Mortal(Replica):
        def perform(self, request, progress):
            def after_each_token():
                if request.job_type == "generation" and request.step == 2:
                    tokens.append(1)
                if len(tokens) == 3:
                    mortal.halt.request(StoppedError())  # It says no word to the pool.
                progress()

            return super().perform(request, after_each_token)

    mortal = lab.add_agent("mortal", build=Mortal.build)
    run = lab.start(**settings, lease_seconds=2)
    wait_until(lambda: mortal.halt.reason)
    lab.add_agent()
    summary = run.result(120)
    assert (summary["weights_sha256"], len(tokens)) == (calm["weights_sha256"], 3)
    assert summary["jobs_reissued"]


@pytest.mark.parametrize("settings", ["dpo"], indirect=True)
def test_a_lost_reference_is_computed_again_to_the_same_bits(
    lab, settings, calm_runs, run_settings
):
    longer = settings | {"max_steps": 7, "compression": "int8"}
    lab.train_until(5, **longer)
    (lab.output / "reference.jsonl").unlink()
    lab.add_agent()
    calm = calm_runs(json.dumps(run_settings | longer))
    assert lab.train(**longer)["weights_sha256"] == calm["weights_sha256"]
    again = [job["params"] for job in done(lab, "reference") if "test" not in job["key"]]
    assert sum(each["leaves"] for each in again) == 12


@pytest.mark.parametrize(
    "changes",
    [
        {"lora": {"r": 4, "dropout": 0.5}, "quantization": "nf4", "gradient_checkpointing": True},
        {"mode": "local", "local_steps": 2},
        {"mode": "async"},
    ],
    ids=["nf4", "local", "async"],
)
def test_dpo_learns_and_computes_each_pairs_reference_once(lab, dpo, changes):
    lab.add_agent()
    summary = lab.train(**dpo | changes | {"max_steps": 8})
    first = metrics(lab.output)[0]
    assert (first["eval_loss"], first["scores"]["reward_margin"]) == (pytest.approx(0.693147), 0)
    assert summary["scores"]["reward_accuracy"] >= 0.75
    lines = map(json.loads, (lab.output / "reference.jsonl").read_text().splitlines())
    assert Counter(pair for line in lines for pair in line["pairs"]) == Counter(range(12))
    outcomes = [job["result"]["outcome"] for job in done(lab, "gradient_computation")]
    assert not any(outcome["used_dropout"] for outcome in outcomes)


def test_equal_rewards_cost_no_backward_pass_and_the_run_says_so(lab, grpo, caplog):
    lab.add_agent()
    summary = lab.train(**grpo | {"rewards": "regex:.*", "max_steps": 10, "jobs_per_step": 1})
    assert not done(lab, "gradient_computation")
    assert summary["tokens"] >= 10 * 4
    assert "nothing to learn from" in caplog.text


@pytest.mark.parametrize(
    ("fault", "said"),
    [
        ("[1 / (p != 'Say aaa:') for p in prompts]", r"ZeroDivisionError.*line 3\) for .*line 4"),
        ("[0.0] * (len(prompts) + 1)", "returned 41 values, in place of 40, for .*line"),
        ("[float('nan' if p == 'Say aa:' else 0) for p in prompts]", "returned nan for .*line 3"),
        ("'good'", "no list of numbers"),
    ],
)
def test_a_faulty_reward_saves_and_the_fixed_one_resumes(lab, grpo, caplog, fault, said):
    head, good = (
        "def judge(prompts, completions, trainer_state):\n",
        "    return map(len, completions)",
    )
    Path("judge.py").write_text(
        f"{head}    if trainer_state.global_step == 2:\n        return {fault}\n{good}"
    )
    whole = {"rewards": "judge.py:judge", "jobs_per_step": 1, "batch_size": 10, "eval_fraction": 0}
    Path("ten.jsonl").write_text("".join(Path(grpo["data"]).read_text().splitlines(True)[:10]))
    lab.add_agent()
    with pytest.raises(ScoreError, match=f"the function judge .*{said}"):
        lab.train(**grpo | whole | {"data": "ten.jsonl"})
    Path("judge.py").write_text(head + good)
    caplog.set_level(logging.INFO)
    summary = lab.train(**grpo | whole | {"data": "ten.jsonl"})
    assert "The rewards have changed" in caplog.text and "Resuming after step 2" in caplog.text
    assert summary["bit_exact_reason"] == "the rewards changed after step 2"


@pytest.mark.parametrize("settings", ["grpo"], indirect=True)
@pytest.mark.parametrize(("token", "said"), [(256, "is not that of"), (7, "is set aside")])
def test_made_up_answers_are_refused_or_fail_their_audit(lab, settings, calm, caplog, token, said):
    class Inventor(Replica):
        def perform(self, request, progress):
            found = super().perform(request, progress)
            is_lie = request.job_type == "generation" and request.step == 1
            rows = [TokenRow.uncounted([token])] * len(found.rows)
            return found._replace(rows=rows) if is_lie else found

    meddle = lab.until_all_have_worked(2, "generation")
    lab.add_agent("inventor", build=Inventor.build, meddle=meddle)
    lab.add_agent("honest", meddle=meddle)
    assert lab.train(**settings, audit_fraction=1)["weights_sha256"] == calm["weights_sha256"]
    assert said in caplog.text


@pytest.mark.parametrize(
    ("given", "said"),
    [
        ({"objective": "grpo", "mode": "local"}, "mode: local cannot serve"),
        ({"objective": "grpo", "mode": "async"}, "mode: async cannot serve"),
        ({"objective": "grpo", "agent_parallel": "fsdp"}, "agent_parallel: ddp"),
        ({"scores": "exact", "agent_parallel": "pipeline"}, "agent_parallel: ddp"),
        ({"objective": "dpo", "multi_token_prediction": True}, "need objective: sft"),
        ({"rewards": "exact"}, "are for objective: grpo"),
        ({"dpo": {"beta": 1}}, "is for objective: dpo"),
    ],
)
def test_what_cannot_serve_an_objective_is_refused(given, said):
    with pytest.raises(ConfigError, match=said):
        load_run(load_settings(given))
