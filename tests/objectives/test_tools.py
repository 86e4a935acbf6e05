"""Episodes with tools keep the promise, and no call ends a run."""

import asyncio
import io
import json
import random
import runpy
import threading
from pathlib import Path

import pytest
import trl
import yaml
from datasets import Dataset
from transformers import AutoTokenizer
from trl.chat_template_utils import qwen3_template

import cloud_agents
from cloud_agents.config import load_settings
from cloud_agents.data.conversation import Call
from cloud_agents.errors import ConfigError, ScoreError, StoppedError
from cloud_agents.objectives.tools import Toolbox
from cloud_agents.system.clock import Halt
from cloud_agents.training.loading import load_run
from tests.objectives.conftest import write_lines
from tests.objectives.test_against_trl import (
    PLAIN,
    SGD,
    assert_same_move,
    in_our_order,
    their_model,
    train,
)
from tests.support.caller import save_caller, spelt
from tests.support.lab import metrics
from tests.training.test_shares import waiting

CALLS = [spelt("add", a=2), spelt("add", a=5), spelt("add", a=-1), spelt("get_reward")]
BROKEN = ['<tool_call>\n{"name": "add", "argu</tool_call>', "<tool_call>[1]</tool_call>"]
CODE = '''
import json, os, random, sqlite3

def note(name, what):
    with open(os.path.join(os.environ["NOTES"], name), "a") as file:
        print(json.dumps(what), file=file)

def add(a: int) -> int:
    """Add one.

    Args:
        a: To this.
    """
    note("calls", a)
    if a < 0:
        raise ValueError("not so low")
    return a + 1

class Tally:
    def __init__(self):
        self.total = random.random()

    def reset(self, goal, **_):
        note("calls", "reset")
        self.total, self.goal = random.randrange(3), goal
        return f" Reach {goal}."

    def add(self, a: int) -> int:
        """Add to the total.

        Args:
            a: So much.
        """
        self.total += add(a)
        return self.total

    def get_reward(self):
        note("calls", "reward")
        return -abs(self.total - self.goal)

class Steady(Tally):
    def reset(self, **row):
        text, self.total = super().reset(**row), 0
        return text

class InSqlite(Tally):
    def reset(self, **row):
        self.database = sqlite3.connect(":memory:")
        return super().reset(**row)

    def add(self, a: int) -> int:
        """Add to the total.

        Args:
            a: So much.
        """
        return self.database.execute("select ?", [super().add(a)]).fetchone()[0]

def in_sqlite():
    return InSqlite()

def turns(prompts, completions, completion_ids, **_):
    for each in zip(prompts, completions, completion_ids):
        note("episodes", each)
    return [len(messages) + sum(ids) % 3 for messages, ids in zip(completions, completion_ids)]
'''
BOTH = pytest.mark.parametrize("settings", ["functions", "environment"], indirect=True)


@pytest.fixture(scope="session")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tools")
    (folder / "tally.py").write_text(CODE)
    rows = [{"prompt": [{"role": "user", "content": f"Count {n}."}], "goal": n} for n in range(10)]
    write_lines(folder / "rows.jsonl", rows)
    save_caller(folder / "caller", CALLS + BROKEN)
    return folder


@pytest.fixture
def functions(short, files, tmp_path, monkeypatch):
    monkeypatch.setenv("NOTES", str(tmp_path))
    grpo = {"num_generations": 4, "max_tool_rounds": 2, "tools": f"{files}/tally.py:add"}
    own = {"model_id": f"{files}/caller", "data": f"{files}/rows.jsonl", "max_steps": 3}
    own |= {"objective": "grpo", "grpo": grpo, "rewards": f"{files}/tally.py:turns"}
    return short | own | {"max_length": 400, "max_new_tokens": 200, "learning_rate": 1e-4}


@pytest.fixture
def environment(functions, files):
    own = {"tools": None, "environment": f"{files}/tally.py:Tally"}
    return functions | {"grpo": functions["grpo"] | own}


@pytest.fixture
def calm(calm_runs, run_settings, settings):
    summary = calm_runs(json.dumps(run_settings | settings))
    Path("calls").unlink(missing_ok=True)
    return summary


def noted(name):
    return list(map(json.loads, Path(name).read_text().splitlines())) if Path(name).exists() else []


@BOTH
def test_given_the_same_turns_trl_makes_the_same_episodes_and_gradient(lab, settings, files):
    folder, code = save_caller(Path("model"), CALLS), runpy.run_path(str(files / "tally.py"))
    own = {"tools": [code["add"]]}
    if settings["grpo"].get("environment"):
        own, settings["grpo"]["environment"] = (
            {"environment_factory": code["Steady"]},
            f"{files}/tally.py:Steady",
        )
    changes = {"model_id": folder, "max_steps": 2, "learning_rate": 0.02}
    first, ours = train(lab, settings | SGD | changes)
    tokenizer = AutoTokenizer.from_pretrained(folder, padding_side="left")
    tokenizer.response_template, episodes = qwen3_template, noted("episodes")
    Path("episodes").unlink()

    class Replaying(trl.GRPOTrainer):
        def _generate(self, prompts):
            mine = episodes[12 * self.state.global_step :][:12]
            self.wholes = []
            for prompt in prompts:
                ids = mine.pop(next(n for n, each in enumerate(mine) if each[0] == prompt))[2]
                asked = tokenizer.apply_chat_template(
                    prompt, tools=self.tools, add_generation_prompt=True
                )
                self.wholes.append(asked["input_ids"] + ids)
            return super()._generate(prompts)

        def _generate_single_turn(self, prompt_ids, *_, **__):
            left, turns = iter(self.wholes), []
            for ids in prompt_ids:
                whole = next(each for each in left if each[: len(ids)] == ids)
                turn = [*whole[len(ids) :], tokenizer.eos_token_id]
                turns.append(whole[len(ids) :][: turn.index(tokenizer.eos_token_id) + 1])
            return turns, None, None

    steps = {"max_steps": 2, "per_device_train_batch_size": 12, "learning_rate": 0.02}
    order = {"shuffle_dataset": False, "lr_scheduler_type": "constant", "optim": "sgd"}
    limits = {"num_generations": 4, "max_completion_length": 200, "max_tool_calling_iterations": 2}
    trainer = Replaying(
        model := their_model(folder, first, None),
        code["turns"],
        trl.GRPOConfig(**PLAIN, **steps, **order, **limits),
        train_dataset=Dataset.from_list(in_our_order(settings["data"], 3)),
        processing_class=tokenizer,
        **own,
    )
    trainer.train()
    assert sorted(each[2] for each in noted("episodes")) == sorted(each[2] for each in episodes)
    for line, theirs in zip(metrics(lab.output), trainer.state.log_history[:2], strict=True):
        assert (
            line["tool_calls"] == pytest.approx(theirs["tools/call_frequency"])
            and line["tool_calls"] > 1
        )
        assert line["reward"] == pytest.approx(theirs["reward"], rel=1e-5)
        assert line["grad_norm"] == pytest.approx(theirs["grad_norm"], rel=1e-4)
    assert_same_move(first, ours, model)


@BOTH
def test_three_unequal_agents_give_the_bits_of_one(lab, settings, calm):
    meddle = lab.until_all_have_worked(3, "generation")
    for number, seconds in enumerate((0, 0.02, 0.1)):
        lab.add_agent(f"agent{number}", build=waiting(seconds), meddle=meddle)
    summary = lab.train(**settings | {"eval_fraction": 0.2})
    assert (summary["weights_sha256"], summary["bit_exact"]) == (calm["weights_sha256"], True)


@BOTH
def test_kills_in_mid_episode_leave_the_bits_and_an_audit_calls_nothing(
    lab, settings, calm, command
):
    def second_round_of(step):
        return lambda job: job.key.startswith(f"step-{step:07}-answers-2")

    run = lab.start_and_lose_an_agent(second_round_of(1), **settings)
    assert isinstance(lab.stop_at(run, second_round_of(3)), StoppedError)
    for path in (lab.output / "checkpoints").iterdir():  # A kill would have left none.
        path.unlink()
    lab.add_agent()
    summary = lab.train(**settings)
    assert (summary["weights_sha256"], summary["bit_exact"]) == (calm["weights_sha256"], True)
    assert not summary["jobs_reissued"]

    lines, made = noted(lab.output / "tool-calls.jsonl"), noted("calls")
    calls = [call for line in lines for own in line.get("calls", ()) for call in own]
    assert [call.get("name") for call in calls].count("add") == sum(
        isinstance(n, int) for n in made
    )
    again = len(lines) - len({line["key"] for line in lines})
    assert again == (2 if "environment" in settings["grpo"] else 0)
    assert "The hashes agree" in command("audit", *lab.command_line(**settings), "--from", 0).out
    assert noted("calls") == made
    (lab.output / "tool-calls.jsonl").unlink()
    ended = command("audit", *lab.command_line(**settings), "--from", 0)
    assert ("cannot be replayed" in ended.err, noted("calls")) == (True, made)


@pytest.mark.parametrize("settings", ["environment"], indirect=True)
def test_an_environment_that_fails_in_a_thread_begins_anew_on_the_main_one(
    lab, settings, calm, files
):
    settings["grpo"]["environment"] = f"{files}/tally.py:in_sqlite"
    lab.add_agent()
    summary = cloud_agents.train(**lab.settings | settings | {"eval_fraction": 0.2})
    assert (summary["weights_sha256"], summary["bit_exact"]) == (calm["weights_sha256"], True)


def test_an_evaluation_holds_only_some_environments_at_once(lab, environment, files):
    code, made = runpy.run_path(str(files / "tally.py")), []
    rows = [{"prompt": "Count.", "goal": n} for n in range(40)]
    given = lab.settings | environment | {"rewards": None, "grpo": {"max_tool_rounds": 1}}
    given.pop("data")

    def make():
        made.append(code["Steady"]())
        return made[-1]

    found = cloud_agents.evaluate(rows, **given, checkpoint=0, environment=make)
    assert [each["scores"]["Steady"] for each in found["answers"]] == [
        -abs(3 - n) for n in range(40)
    ]
    assert len(made) == 16


def test_a_class_without_a_file_is_known_by_its_code():
    sources = set()
    for reward in (0, 1, 1):
        exec(f"class A:\n def reset(s): ...\n def get_reward(s): return {reward}", names := {})
        sources.add(toolbox(environment=names["A"]).source)
    assert len(sources) == 2


def test_whatever_goes_wrong_with_a_call_is_a_result_that_the_model_sees(lab, functions):
    lab.add_agent()
    lab.train(**functions)
    tokenizer, results = AutoTokenizer.from_pretrained(functions["model_id"]), set()
    for _, messages, ids in noted("episodes"):
        own = [message["content"] for message in messages if message["role"] == "tool"]
        assert all(f"tool\n{result}<|im_end|>" in tokenizer.decode(ids) for result in own)
        assert len(ids) <= 200 and sum(each["role"] == "assistant" for each in messages) <= 3
        results.update(result[:32] for result in own)
    errors = ["not so low", "Tool get_reward not found.", "The call is malformed."]
    assert results == {"3", "6", *(str({"error": text})[:32] for text in errors)}


@BOTH
def test_evaluate_chat_generate_and_the_report_use_the_tools(lab, settings, command, monkeypatch):
    lab.add_agent()
    summary, words = lab.train(**settings | {"max_steps": 1}), lab.command_line(**settings)
    assert "add(a=2)\n→ " in (lab.output / "report.html").read_text()
    assert json.loads(command("evaluate", "--json", *words).out)["scores"] == summary["scores"]
    (first, *_) = yaml.safe_load(next((lab.output / "evaluations").iterdir()).read_text())
    assert [each["role"] for each in first["episode"]] == [*["assistant", "tool"] * 2, "assistant"]
    answered = command("generate", "--file", settings["data"], *words).out.splitlines()
    assert [len(json.loads(line)["episode"]) for line in answered] == [5] * 10
    monkeypatch.setattr("sys.stdin", io.StringIO("One\nTwo\n"))
    chat = command("chat", *words)
    if "environment" in settings["grpo"]:
        assert "Tally.reset raised TypeError" in chat.err and "goal" in chat.err
    else:
        assert chat.out == "add(a=2)\n→ 3\nadd(a=2)\n→ 3\nadd(a=2)\n" * 2
    assert "To allow it" in command("chat", f"output_dir={lab.output}").err


def test_a_program_gives_its_own_functions(lab, functions, files):
    lab.add_agent()
    code = runpy.run_path(str(files / "tally.py"))
    given = lab.settings | functions | {"max_steps": 1, "rewards": None, "grpo": {}}
    summary = cloud_agents.train(**given, environment=code["Tally"])
    assert summary["scores"].keys() == {"Tally"}
    asked = {"prompt": "Count.", "goal": 3}
    Path("calls").unlink()
    cloud_agents.generate(asked, output_dir=lab.output, environment=code["Tally"])
    assert noted("calls") == ["reset", 2, 2, 2, 2]


def toolbox(*tools, environment=None, **settings):
    given = {each.__name__: each for each in (*tools, environment) if each}
    grpo = {"tools": [each.__name__ for each in tools] or None}
    grpo["environment"] = environment and environment.__name__
    return Toolbox(load_settings({"objective": "grpo", "grpo": grpo, **settings}), given, {})


def results_of(box, *names, environment=None):
    return box.results([(environment, [Call(name, {}) for name in names])], Halt())[0]


def test_all_calls_of_a_round_run_side_by_side():
    everyone = threading.Barrier(40, timeout=60)

    def meet():
        """Wait for the others."""
        return everyone.wait() >= 0

    async def meet_later():
        """Wait for the others."""
        return await asyncio.sleep(0, "later")

    turn = None, [Call(name, {}) for name in ("meet", "meet_later", "meet")]
    assert (
        toolbox(meet, meet_later).results([turn] * 20, Halt()) == [["True", "later", "True"]] * 20
    )


def test_one_environments_calls_keep_their_order_and_only_its_tools_can_be_called():
    class Log:
        def reset(self):
            self.count = 0

        def count_up(self):
            """Count."""
            self.count += 1
            return self.count

        def _secret(self):
            raise AssertionError

    box = toolbox(environment=Log)
    log, _ = box.reset(0, {}, 0, "a row", Halt())
    others = ["reset", "_secret", "__init__", "count", "get_reward"]
    found = results_of(box, *["count_up"] * 30, *others, environment=log)
    assert found[:30] == [str(n) for n in range(1, 31)]
    assert found[30:] == [str({"error": f"Tool {name} not found."}) for name in others]


def test_a_call_that_never_returns_is_ended_and_is_a_result():
    ended = threading.Event()

    def spin():
        """Never return."""
        try:
            while True:
                pass
        finally:
            ended.set()

    def leave():
        """Exit."""
        raise SystemExit("bye")

    found = results_of(toolbox(spin, leave, reward_timeout=0.2), "spin", "leave")
    assert found == ["{'error': 'The tool did not return within 0.2 s.'}", "{'error': 'bye'}"]
    assert ended.wait(60)


def test_a_tool_that_needs_the_main_thread_gets_it():
    Path("alarm.py").write_text('''
import concurrent.futures, signal, sqlite3
database = sqlite3.connect(":memory:")

def ask():
    """Ask."""
    return database.execute("select 7").fetchall()

other_thread = concurrent.futures.ThreadPoolExecutor(1)
foreign = other_thread.submit(sqlite3.connect, ":memory:").result()

def astray():
    """Ask."""
    return foreign.execute("select 7").fetchall()

def timed():
    """Set an alarm."""
    try:
        signal.signal(signal.SIGALRM, signal.SIG_IGN)
    except Exception as error:
        return {"error": str(error)}
    return "set"
''')
    config = load_settings({"grpo": {"tools": ["alarm.py:ask", "alarm.py:timed"]}})
    assert results_of(Toolbox(config, {}, {}), "ask", "timed", "ask") == ["[(7,)]", "set", "[(7,)]"]
    box = Toolbox(load_settings({"grpo": {"tools": "alarm.py:astray"}}), {}, {})
    with pytest.raises(ScoreError, match="the tool astray uses what belongs to another thread"):
        results_of(box, "astray")


@pytest.mark.parametrize(
    ("body", "reason"),
    [("time.sleep(30)", "did not return in time"), ("return random.random()", "random generator")],
)
def test_a_result_that_depends_on_a_timing_ends_exactness(lab, functions, body, reason):
    head = (
        'import random, time\ndef add(a: int):\n    """Add.\n\n    Args:\n        a: A.\n    """\n'
    )
    Path("unsteady.py").write_text(f"{head}    {body}")
    functions["grpo"] |= {"tools": "unsteady.py:add", "max_tool_rounds": 1}
    lab.add_agent()
    summary = lab.train(**functions | {"max_steps": 1, "eval_fraction": 0, "reward_timeout": 1})
    assert reason in summary["bit_exact_reason"]


def test_a_reset_draws_by_its_seed_and_leaves_the_generator_alone():
    class Dice:
        def reset(self):
            return random.random()

    box, before = toolbox(environment=Dice), random.getstate()
    first, again, other = (box.reset(0, {}, seed, "a row", Halt())[1] for seed in (1, 1, 2))
    assert (first == again != other) and random.getstate() == before


@pytest.mark.parametrize(
    ("changes", "said"),
    [
        ({"tools": "bare.py:bare"}, "the tool bare cannot be described"),
        ({"tools": "exact"}, "is not FILE.py:FUNCTION"),
        ({"environment": "bare.py:bare"}, "bare.py:bare raised TypeError"),
        ({"environment": "bare.py:Bare"}, "a class with a method reset"),
        ({"environment": "TALLY:Tally"}, "two tools are called add"),
    ],
)
def test_tools_that_cannot_work_are_refused(run_settings, functions, files, changes, said):
    Path("bare.py").write_text("def bare(x): ...\nclass Bare: ...")
    changes = {key: text.replace("TALLY", f"{files}/tally.py") for key, text in changes.items()}
    with pytest.raises(ScoreError, match=said):
        load_run(load_settings(run_settings | functions | {"grpo": functions["grpo"] | changes}))


def test_a_template_without_tools_is_refused(run_settings, functions, base_model):
    with pytest.raises(ConfigError, match="chat_template: chatml"):
        load_run(load_settings(run_settings | functions | {"model_id": str(base_model)}))
