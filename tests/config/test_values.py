"""What a written value means."""

from pathlib import Path

import pytest

from cloud_agents.config import Columns, Lora, Settings, load_settings


@pytest.mark.parametrize(
    ("key", "text", "expected"),
    [
        ("learning_rate", "1e-4", {"learning_rate": 0.0001}),
        ("max_steps", "1e3", {"max_steps": 1000}),
        ("max_steps", "10_000", {"max_steps": 10000}),
        ("seed", "010", {"seed": 10}),
        ("run_name", "007", {"run_name": "007"}),
        ("run_name", "no", {"run_name": "no"}),
        ("run_name", "2024-01-31", {"run_name": "2024-01-31"}),
        ("run_name", "'null'", {"run_name": "null"}),
        ("model_revision", "1234e5", {"model_revision": "1234e5"}),
        ("output_dir", "1.10", {"output_dir": Path("1.10")}),
        ("data", "[1.csv, b.csv]", {"data": ["1.csv", "b.csv"]}),
        ("columns", "{prompt: 1.0}", {"columns": Columns(prompt="1.0")}),
        ("chat_template", "No", {"chat_template": False}),
        ("precision", "BF16", {"precision": "bf16"}),
        ("agents", "auto", {"agents": "auto"}),
        ("agents", "0", {"agents": 0}),
        ("lora", "true", {"lora": Lora()}),
        ("lora", "{}", {"lora": Lora()}),
        ("lora", "null", {"lora": None}),
        ("lora", "false", {"lora": None}),
        (
            "architecture",
            "{model_type: gpt2, n_layer: 2, eps: 1e-5, tied: true}",
            {"architecture": {"model_type": "gpt2", "n_layer": 2, "eps": 1e-5, "tied": True}},
        ),
        ("num_train_epochs", "3.0", {"num_epochs": 3}),
        ("model_name_or_path", "a/b", {"model_id": "a/b"}),
        ("lr_scheduler_type", "constant_with_warmup", {"lr_scheduler": "constant"}),
        ("warmup_ratio", "0.1", {"warmup_ratio": 0.1}),
        ("optim", "adamw_torch", {"optimizer": "adamw"}),
        ("max_steps", "-1", {"max_steps": None}),
        ("bf16", "true", {"precision": "bf16"}),
        ("fp16", "false", {}),
        ("lora_r", "8", {"lora": Lora(r=8)}),
        ("lora", "{lora_alpha: 8}", {"lora": Lora(alpha=8)}),
    ],
)
def test_a_value_means_the_same_in_a_file_and_on_the_command_line(key, text, expected):
    Path("a.yaml").write_text(f"{key}: {text}\n")
    assert load_settings("a.yaml") == Settings(**expected)
    assert load_settings(None, [f"{key}={text}"]) == Settings(**expected)


def test_patterns_and_passwords_need_no_yaml_quotes_on_the_command_line():
    loaded = load_settings(None, ["data=*.csv", "couchdb_password=[a=b #c"])
    assert loaded.data == "*.csv"
    assert loaded.couchdb_password.get_secret_value() == "[a=b #c"


def test_paths_may_be_objects_and_begin_at_home(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    loaded = load_settings(
        {"data": (Path("~/a.csv"), "b.csv"), "model_id": Path("m"), "tensor_store": "s3://b/~"},
        ["output_dir=~/run"],
    )
    assert loaded.data == [str(tmp_path / "a.csv"), "b.csv"]
    assert (loaded.model_id, loaded.tensor_store) == ("m", "s3://b/~")
    assert loaded.output_dir == tmp_path / "run"


def test_anchors_and_merges_work():
    Path("a.yaml").write_text("data: &d a.csv\neval_data: *d\nlora: {<<: {r: 2, alpha: 4}, r: 3}")
    assert load_settings("a.yaml") == Settings(
        data="a.csv", eval_data="a.csv", lora=Lora(r=3, alpha=4)
    )
