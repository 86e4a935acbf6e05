"""To the pool, a group is one agent."""

import pytest
import torch
from transformers import AutoModelForCausalLM

from cloud_agents.agent.worker import Worker
from cloud_agents.engine.parallel.choice import choose
from cloud_agents.engine.parallel.options import GroupOptions
from cloud_agents.errors import ConfigError
from cloud_agents.jobs import Recipe, Run
from cloud_agents.scheduler.dispatch import Offer
from tests.support import reference
from tests.support.lab import wait_until
from tests.support.reference import flat
from tests.support.samples import pretrained

NAMES = ["plain", "ddp", "fsdp", "pipeline"]


class OneJobEach:
    """A dispatch that always gives each leaf to the agent of its number."""

    def __init__(self, roster, attempts, now, eager):
        self._agents = {member.id.split(".")[1]: member.id for member in roster.available()}

    def offers(self, futures):
        for future in futures:
            for node in future.group_nodes:
                if not future.issued[node] and (agent := self._agents.get(NAMES[node.start])):
                    yield Offer(future, node, agent)


def test_one_of_each_and_a_plain_agent_match_the_plain_loop_though_a_rank_dies(
    lab, rows, base_model, monkeypatch
):
    class LosesARank(Worker):
        def compute(self, job, *arguments):
            if job.params.step == 2:
                killed.extend(self.model.engine.processes.running)
                killed[1].kill()
            return super().compute(job, *arguments)

    monkeypatch.setattr("cloud_agents.scheduler.scheduler.Dispatch", OneJobEach)
    agents, killed = {"plain": lab.add_agent("plain")}, []
    for name in NAMES[1:]:
        worker = LosesARank if name == "fsdp" else Worker
        agents[name] = lab.add_agent(name, worker=worker, options={"group": GroupOptions(2, name)})
    settings = pretrained(base_model, optimizer="sgd", learning_rate=0.3, warmup_steps=2)
    settings |= {"eval_fraction": 0, "batch_size": 3, "gradient_accumulation_steps": 1}
    summary = lab.start(**settings).result(280)

    model = AutoModelForCausalLM.from_pretrained(base_model)
    before, data = flat(model), reference.byte_rows(rows)
    expected = reference.plain_loop(
        model, data, optimizer="sgd", rate=0.3, batch=12, epochs=2, warmup=2, decay=0
    )
    assert [loss for _, loss in lab.losses()] == pytest.approx(expected, rel=1e-4)
    ours = flat(AutoModelForCausalLM.from_pretrained(lab.output / "model"))
    assert (ours - flat(model)).norm() < 1e-4 * (flat(model) - before).norm()
    assert lab.workers() == set(agents)
    assert not summary["bit_exact"]
    assert [process.poll() is not None for process in killed] == [True, True]
    assert not [job for job in lab.jobs() if job["status"] == "failed"]
    wait_until(lambda: sorted(len(a.memory) for a in lab.client.get_agents()[0]) == [1, 2, 2, 2])
    assert {each.name for each in lab.client.get_agents()[0] if each.is_group} == set(NAMES[1:])


@pytest.mark.parametrize(
    ("weights", "chosen"), [(1e9, "ddp"), (8e9, "fsdp"), (20e9, "fsdp with offload")]
)
def test_auto_chooses_by_the_model_and_the_memory(monkeypatch, weights, chosen):
    sizes = {"cuda": 40e9, "cpu": 200e9}
    monkeypatch.setattr("cloud_agents.engine.devices.memory", lambda device: sizes[device.type])
    run = Run(
        id="run", recipe=Recipe(architecture={}, precision="fp32"), layout={"w": (int(weights),)}
    )
    assert str(choose(GroupOptions(4), run, torch.device("cuda:0"))) == chosen
    with pytest.raises(ConfigError, match="need 800 GB"):
        choose(GroupOptions(4), run.replace(layout={"w": (10**11,)}), torch.device("cuda:0"))


def test_a_flag_of_another_strategy_is_refused(lab, command):
    ended = command("agent", "--devices", 2, "--offload", *lab.command_line())
    assert (ended.status, ended.err) == (2, "error: --offload needs --parallel fsdp\n")
