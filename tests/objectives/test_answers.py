"""Generation jobs, and the scores that judge their answers."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig

from cloud_agents.config import load_settings
from cloud_agents.data import Question
from cloud_agents.errors import InputError
from cloud_agents.jobs import Sampling
from cloud_agents.objectives.score_functions import load_scores
from cloud_agents.objectives.scoring import Answer, Scoring
from cloud_agents.training.loading import load_model, load_run
from cloud_agents.work.rows import TokenRow
from tests.support.families import saved
from tests.support.lab import metrics
from tests.support.samples import SFT, examples, one_leaf, pretrained


def replica_of(folder):
    source = load_model(load_settings({"model_id": str(folder), "max_length": 24})).source
    replica = source.replica(torch.device("cpu"), 1, SFT)
    replica.weights.values.copy_(source.initial_weights().values)
    return replica


def written(replica, prompts, seed=0, **sampling):
    request = one_leaf(prompts, 3, "generation", seed, sampling=Sampling(**sampling))
    return [row.tokens.tolist() for row in replica.perform(request).rows]


@pytest.mark.parametrize(
    "family", ["llama", "gemma2", "qwen2", "gpt2", "bloom", "mamba2", "mixtral"]
)
def test_greedy_answers_in_batches_are_those_of_transformers_one_by_one(family, tmp_path):
    context = {} if family in ("bloom", "mamba2") else {"max_position_embeddings": 24}
    model = saved(tmp_path, family, initializer_range=0.3, **context).eval()
    prompts, ends, expected = examples([12, 1, 5, 20, 9]), list(range(0, 256, 9)), []
    for prompt in prompts:
        tokens = torch.tensor(prompt.tokens).long()[None]
        most = min(8, 24 - len(prompt.tokens)) if context else 8
        output = model.generate(tokens, max_new_tokens=most, eos_token_id=ends, do_sample=False)
        expected += [output[0, tokens.shape[1] :].tolist()] * 2
    greedy = {"count": 2, "temperature": 0, "max_new_tokens": 8, "ends": ends}
    assert written(replica_of(tmp_path), prompts, **greedy) == expected


@pytest.mark.parametrize("family", ["llama", "gpt2", "gemma2", "mistral"])
@pytest.mark.parametrize("count", [1, 2])
def test_prompts_that_share_a_prefix_get_the_answers_that_each_gets_alone(family, count, tmp_path):
    window = {"sliding_window": 12} if family in ("gemma2", "mistral") else {}
    model = saved(tmp_path, family, initializer_range=0.3, **window).eval()
    prefix, *ends = (row.tokens for row in examples([20, 1, 9, 4]))
    prompts = [np.concatenate([prefix, ends[n]]) for n in (0, 1, 2, 1, 1, 2)]
    expected = [
        model.generate(torch.tensor(each).long()[None], max_new_tokens=5, eos_token_id=999)[0, -5:]
        for each in prompts
        for _ in range(count)
    ]
    greedy = {"count": count, "temperature": 0, "max_new_tokens": 5, "ends": []}
    found = written(replica_of(tmp_path), list(map(TokenRow.uncounted, prompts)), **greedy)
    assert found == [each.tolist() for each in expected]


def test_answers_come_from_the_whole_distribution_whatever_the_model_prefers(tmp_path):
    model, (prompt,) = saved(tmp_path, "llama", initializer_range=0.1), examples([5])
    narrow = {"top_k": 3, "top_p": 0.2, "temperature": 0.1, "suppress_tokens": list(range(128))}
    GenerationConfig(do_sample=True, repetition_penalty=9.0, **narrow).save_pretrained(tmp_path)
    replica, how = replica_of(tmp_path), {"temperature": 0.7, "max_new_tokens": 1, "ends": []}
    drawn = written(replica, [prompt], count=8000, **how)
    logits = model(torch.tensor(prompt.tokens).long()[None]).logits[0, -1].detach()
    counts = np.bincount(np.ravel(drawn), minlength=256)

    def chi_squared(temperature):
        expected = 8000 * (logits / temperature).softmax(0).numpy()
        return ((counts - expected) ** 2 / expected).sum()

    assert chi_squared(0.7) < 350 < 600 < chi_squared(1.0)  # It has 255 degrees of freedom.
    once, again, other = (written(replica, [prompt], seed, count=9, **how) for seed in (1, 1, 2))
    assert once == again != other


def test_a_prompt_is_computed_once_for_all_its_answers(base_model):
    replica, seen = replica_of(base_model), []
    table = replica.network.model.get_input_embeddings()
    table.register_forward_pre_hook(lambda _, given: seen.append(given[0].numel()))
    written(replica, examples([20]), count=8, temperature=1, max_new_tokens=3, ends=[])
    assert seen == [19, 8, 8, 8]
    seen.clear()
    prompts = [TokenRow.uncounted([*range(1, 21), *end]) for end in ([7, 7], [8, 8, 8], [7, 7])]
    written(replica, prompts, count=1, temperature=1, max_new_tokens=2, ends=[])
    assert seen == [20, 2 * 2, 3, 3]


def judged(score, text, reference=None, prompt="?", **columns):
    answer = Answer(Question("a row", [1], prompt, reference, columns), [2], text, {})
    (scored,) = Scoring().scored(load_scores("scores", [score], {}), [answer], 0)
    return next(iter(scored.scores.values()))


@pytest.mark.parametrize(
    ("score", "text", "reference", "expected"),
    [
        ("exact", " Oslo\n", "Oslo", 1),
        ("exact", "oslo", "Oslo", 0),
        ("exact", "cafe\N{COMBINING ACUTE ACCENT}", "café", 1),
        ("exact", "Oslo", None, None),
        ("json", '{"b": [1.0], "a": null}', '{"a":null,"b":[1]}', 1),
        ("json", '```json\n{"a": 1}\n```', '{"a": 1}', 1),
        ("json", '<tool_call>\n{"a": 1}\n</tool_call>', '{"a": 1}', 1),
        ("json", "<tool_call>1</tool_call>\n<tool_call>2</tool_call>", "[1, 2]", 1),
        ("json", "<tool_call>1</tool_call> or so", "1", 0),
        ("json", '<think>\n{"b": 2}\n</think>\n\n{"a": 1}', '{"a": 1}', 1),
        ("exact", "<think>Or Bergen?</think> Oslo", "<think>North.</think>Oslo", 1),
        ("json", '{"a": true}', '{"a": 1}', 0),
        ("json", "[" * 10**5, "null", 0),
        (r"regex:^\d+\.py:f$", "12.py:f", None, 1),
        ("regex:^a", "ba", None, 0),
    ],
    ids=lambda value: str(value)[:20],
)
def test_the_built_in_scores(score, text, reference, expected):
    assert judged(score, text, reference) == expected


@pytest.mark.parametrize(
    ("prompt", "text", "expected"),
    [("Sum? <think>\n", "So 4", 0), ("Sum? <think>\n", "3?</think>4", 1), ("Sum?", "So 4", 1)],
)
def test_reasoning_that_the_template_opened_must_be_finished_too(prompt, text, expected):
    answer = Answer(Question("a row", list(prompt.encode()), "Sum?", "4", {}), [2], text, {})
    scoring = Scoring(decode=lambda tokens: bytes(tokens).decode())
    (scored,) = scoring.scored(load_scores("scores", ["number"], {}), [answer], 0)
    assert scored.scores == {"number": expected}


def test_trls_own_rewards_and_one_that_waits_work_unchanged():
    Path("theirs.py").write_text(
        "from trl.rewards import think_format_reward\n"
        "async def weigh(completions, weight, log_metric, **kwargs):\n"
        "    log_metric('calls', 1)\n"
        "    return weight\n"
    )
    chat = [{"role": "user", "content": "?"}]
    assert judged("theirs.py:think_format_reward", "<think>a</think>b", prompt=chat) == 1
    assert judged("theirs.py:weigh", "", weight=2.5) == 2.5


@pytest.mark.parametrize(
    ("changes", "said"),
    [
        ({"scores": "exakt"}, "is not exact, number"),
        ({"scores": "regex:("}, "no regular expression"),
        ({"scores": "absent.py:f"}, "absent.py does not exist"),
        ({"scores": "empty.py:f"}, "has no function f"),
        ({"scores": "broken.py:f"}, "NameError.*broken.py, line 2"),
        ({"scores": "exact", "eval_fraction": 0}, "needs held-out rows"),
        ({"scores": "number"}, "columns.reference"),
        ({"objective": "grpo", "rewards": "number"}, "can read that of no row: .*line"),
        ({"objective": "grpo"}, "needs rewards"),
    ],
)
def test_a_score_that_cannot_work_is_refused_before_the_run(run_settings, changes, said):
    Path("empty.py").touch()
    Path("broken.py").write_text("\nundefined")
    with pytest.raises(InputError, match=said):
        load_run(load_settings(run_settings | changes))


@pytest.mark.two_jobs
def test_a_run_and_evaluate_give_the_scores_of_the_exported_model(lab, base_model, rows, command):
    Path("mine.py").write_text("def length(completions):\n    return map(len, completions)")
    scores = {"scores": ["exact", "mine.py:length", "regex:<b>$"], "max_new_tokens": 5}
    lab.settings |= pretrained(base_model, lora={"r": 4}, learning_rate=0.02, **scores)
    lab.add_agent()
    summary = lab.train()
    before, after = (line for line in metrics(lab.output) if "eval_loss" in line)
    assert summary["scores"] == after["scores"] and list(after["scores"])[:2] == ["exact", "length"]
    status = json.loads(command("status", "--json", *lab.command_line()).out)
    assert status["run"]["scores"] == summary["scores"]
    report = (lab.output / "report.html").read_text()
    assert (
        "at step 0<th>at step 8" in report and "regex:&lt;b&gt;" in report and "<b>" not in report
    )

    for which, line in {"0": before, "last": after}.items():
        found = json.loads(
            command("evaluate", *lab.command_line(), "--checkpoint", which, "--json").out
        )
        assert (found["format"], found["examples"], found["scores"]) == (1, 3, line["scores"])
        assert found["eval_loss"] == pytest.approx(line["eval_loss"], rel=1e-5)

    assert "give the run's --config" in command("evaluate", f"output_dir={lab.output}").err
    ended = command("evaluate", f"output_dir={lab.output}", rows, "scores=exact")
    assert ended.out.split()[:4] == ["step", "8", "examples", "30"]
    records = yaml.safe_load((lab.output / "evaluations/step-8-rows.yaml").read_text())
    model = AutoModelForCausalLM.from_pretrained(lab.output / "model")
    words = AutoTokenizer.from_pretrained(lab.output / "model")
    for record, row in zip(
        records, map(json.loads, Path(rows).read_text().splitlines()), strict=True
    ):
        output = model.generate(**words(row["prompt"], return_tensors="pt"), max_new_tokens=5)
        answer = words.decode(output[0, len(row["prompt"]) :], skip_special_tokens=True)
        assert [record[key] for key in ("prompt", "answer", "reference")] == [
            row["prompt"],
            answer,
            row["completion"],
        ]


def test_the_untrained_model_is_evaluated_without_a_run(base_model, rows, command):
    ended = command("evaluate", rows, "--checkpoint", 0, f"model_id={base_model}", "--json")
    assert json.loads(ended.out)["eval_loss"] == pytest.approx(np.log(256), rel=0.05)


@pytest.mark.two_jobs
def test_a_run_in_the_folder_does_not_stand_in_for_the_model_that_is_named(
    lab, base_model, rows, command, monkeypatch
):
    def loss(*more):
        return json.loads(command("evaluate", rows, "--json", *more).out)["eval_loss"]

    lab.add_agent()
    lab.train(max_steps=1)
    other, here = f"model_id={base_model}", f"output_dir={lab.output}"
    assert loss("--checkpoint", 0, other, here) == loss("--checkpoint", 0, other)
    last = loss(*lab.command_line())
    assert "has another model_id" in command("evaluate", rows, other, here).err
    monkeypatch.setenv("MODEL_ID", base_model)
    assert loss(here) == last


def test_a_run_on_pairs_is_evaluated_on_plain_answers_and_is_not_ranked_among_others(
    lab, dpo, rows, command, monkeypatch, caplog
):
    def evaluated(*more):
        words = ("evaluate", rows, "output_dir=all/dpo", "scores=exact", "max_new_tokens=2")
        return json.loads(command(*words, "--json", *more).out)

    lab.add_agent()
    lab.train(**dpo | {"max_steps": 1, "output_dir": "all/dpo"})
    assert evaluated() == evaluated("objective=sft") and "exact" in evaluated()["scores"]

    lab.train(max_steps=1, output_dir="all/sft")
    monkeypatch.setenv("COLUMNS", "80")
    ended = command("runs", "all")
    assert "(best)" not in ended.out and "none is marked as the best" in caplog.text
    assert max(map(len, ended.out.splitlines())) <= 80 and "objective=dpo" in ended.out
