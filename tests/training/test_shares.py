"""Every machine adds its speed, and the bits stay those of one."""

import json
import time

import pytest

from cloud_agents.engine.replica import Replica
from cloud_agents.pool.progress import PROGRESS_ID, RunProgress
from cloud_agents.training.events import speedup
from cloud_agents.training.results import Share

ODD = {"global_batch_size": 13, "gradient_accumulation_steps": None, "jobs_per_step": 1}


def waiting(seconds):
    class Waiting(Replica):
        def perform(self, *arguments):
            time.sleep(seconds)
            return super().perform(*arguments)

    return Waiting.build


@pytest.mark.parametrize("more", [{}, {"compression": "int8", "overlap": True}])
def test_unequal_agents_share_each_step_and_end_on_the_hash_of_one(
    lab, calm_runs, run_settings, more
):
    calm = calm_runs(json.dumps(run_settings | ODD | more))
    meddle = lab.until_all_have_worked(2, "gradient_computation")
    lab.add_agent("fast", build=waiting(0.04), meddle=meddle)
    lab.add_agent("slow", build=waiting(0.2), meddle=meddle)
    summary = lab.train(**ODD | more)
    assert (summary["weights_sha256"], summary["bit_exact"]) == (calm["weights_sha256"], True)
    assert (lab.losses(), summary["eval_loss"]) == (calm["losses"], calm["eval_loss"])

    lines = list(map(json.loads, (lab.output / "jobs.jsonl").read_text().splitlines()))
    assert [sum(line["shares"].values()) for line in lines] == [13, 13, 1] * 2
    assert lab.workers() == {"fast", "slow"}
    page = (lab.output / "report.html").read_text()
    assert "<td>slow<td>" in page.partition("share of the work")[2]
    assert "against the fastest agent alone" in page
    assert lab.client.read(RunProgress, lab.client.database, PROGRESS_ID).speedup


def test_the_speedup_is_against_the_fastest_agent_doing_each_kind_of_job_alone():
    def job(agent, job_type, cost, seconds):
        return Share(agent, job_type, 1, cost, seconds)

    gradients = [job("fast", "gradient_computation", *each) for each in [(4, 2), (2, 1)]]
    assert speedup(gradients, 3.5) == 1
    gradients.append(job("slow", "gradient_computation", 2, 3))
    assert speedup(gradients, 3.5) == round(4.5 / 3.5, 2)
    answers = [job(agent, "generation", 1, 10) for agent in ("fast", "slow")]
    assert speedup(gradients + answers, 13.5) == round(24.5 / 13.5, 2)


def test_a_factor_that_global_batch_size_overrides_is_pointed_out(lab, command, caplog):
    ended = command("train", "--dry-run", *lab.command_line(**ODD))
    assert "13 sequences in 13 part(s), so a step has work for up to 13 agent(s)" in ended.out
    assert "since global_batch_size is set" in caplog.text
