import json
import random

import pytest

from tests.support.samples import pretrained


def write_lines(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


@pytest.fixture(scope="session")
def pairs(tmp_path_factory):
    """Pairs of very unequal length."""
    chance = random.Random(0)

    def answer(letters):
        return "".join(chance.choices(letters, k=chance.choice([1, 3, 20, 60])))

    rows = [
        {"prompt": f"Question number {n}?", "chosen": answer("abc"), "rejected": answer("xyz")}
        for n in range(16)
    ]
    return write_lines(tmp_path_factory.mktemp("pairs") / "pairs.jsonl", rows)


@pytest.fixture(scope="session")
def prompts(tmp_path_factory):
    rows = [{"prompt": f"Say {'a' * n}:", "letter": "aeiou"[n % 5]} for n in range(12)]
    return write_lines(tmp_path_factory.mktemp("prompts") / "prompts.jsonl", rows)


@pytest.fixture
def short(base_model):
    steps = {"jobs_per_step": 3, "gradient_accumulation_steps": 1, "max_steps": 4}
    return pretrained(base_model, **steps, learning_rate=0.003, eval_fraction=0.2)


@pytest.fixture
def dpo(short, pairs):
    return short | {"objective": "dpo", "data": pairs}


@pytest.fixture
def grpo(short, prompts):
    answers = {"max_new_tokens": 6, "grpo": {"num_generations": 4}}
    return short | answers | {"objective": "grpo", "data": prompts, "rewards": "regex:[a-z]"}


@pytest.fixture
def settings(request):
    return request.getfixturevalue(request.param)
