"""Whatever is wrong, the user gets one message with the place and the remedy."""

import dataclasses
import traceback
from pathlib import Path

import pytest
import trl
from hypothesis import given, settings
from hypothesis import strategies as st

from cloud_agents.config import Settings, load_settings
from cloud_agents.config.fields import FIELDS
from cloud_agents.config.trainer_names import ADVICE, SAME_MEANING
from cloud_agents.errors import ConfigError

ALIAS_BOMB = "a0: &a0 [x, x, x, x, x, x]\n" + "".join(
    f"a{n}: &a{n} [{', '.join([f'*a{n - 1}'] * 9)}]\n" for n in range(1, 12)
)
PASSWORD = "hunter2"


def error_for(text):
    Path("a.yaml").write_text(text, encoding="utf-8")
    with pytest.raises(ConfigError) as caught:
        load_settings("a.yaml")
    return caught.value


@pytest.mark.parametrize(
    ("text", "parts"),
    [
        ("seed: 1\nlerning_rate: 1", ["a.yaml, line 2", "Did you mean learning_rate?"]),
        ("lr: 1", ["Did you mean learning_rate?"]),
        ("lora:\nalpha: 1", ["line 2", "Did you mean lora.alpha?"]),
        ("lora:\n  droput: 0", ["line 2", "Did you mean lora.dropout?"]),
        ("per_device_train_batch_size: 2", ["Write batch_size", "global_batch_size"]),
        ("seed: 1\nseed: 2", ["line 2", "twice", "line 1"]),
        ("num_epochs: 1\nnum_train_epochs: 2", ["line 2", "num_epochs is given twice"]),
        ("bf16: true\nfp16: true", ["precision is given twice"]),
        ("batch_size: yes", ["batch_size must be a whole number, not true"]),
        ("lora: {alpha: true}", ["lora.alpha must be a number"]),
        ("batch_size: 0", ["batch_size must be at least 1, not 0"]),
        ("max_length:", ["max_length has no value"]),
        (
            "global_batch_size: 9\nbatch_size: 2\ngradient_accumulation_steps: 2\njobs_per_step: 2",
            ["global_batch_size is 9", "is 8"],
        ),
        ("learning_rate: 0,001", ["must be a number", "0,001"]),
        ("learning_rate: 1e999", ["must be a number"]),
        ("optimizer: lion", ["adamw or sgd"]),
        ("encoding: klingon", ["encoding must be the name of an encoding"]),
        ("data: []", ["data must be text or a list"]),
        ("model_id: ''", ["model_id must be text"]),
        ("columns: prompt", ["columns must be a group"]),
        ("warmup_steps: 1\nwarmup_ratio: 0.1", ["not both"]),
        ("lora:\n\tr: 1", ["line 2", "tab"]),
        ('seed: 1\ndata: "C:\\Users\\me"', ["line 2", "single quotes"]),
        ("seed: 1\ndata: [a, b\nmax_steps: 2", ["line 2", "not valid YAML"]),
        ("data: !!python/object/apply:os.getcwd []", ["line 1", "tag"]),
        ("", ["a.yaml is empty"]),
        ("- a\n- b", ["not a list of settings"]),
        pytest.param("# x\n" * 20_000, ["larger than 64 KiB"], id="oversized"),
        pytest.param("data: " + "[" * 5000, ["levels deep"], id="deep"),
        pytest.param(ALIAS_BOMB, ["aliases"], id="alias bomb"),
        ("data: &a [*a]", ["levels deep"]),
    ],
)
def test_a_fault_in_a_file_is_named_with_its_remedy(text, parts):
    message = str(error_for(text))
    assert [part for part in parts if part not in message] == [], message


def test_another_trainers_names_are_taken_and_all_its_other_keys_are_told_of_at_once():
    same = "sequence_len: 64\ncutoff_len: 64\nlora_rank: 8\nlora_target: all\nval_set_size: 0.1\n"
    Path("a.yaml").write_text(same + "adapter: qlora\nbf16: auto")
    config = load_settings("a.yaml")
    assert (config.max_length, config.eval_fraction, config.quantization) == (64, 0.1, "nf4")
    assert (config.lora.r, config.lora.target_modules) == (8, "all-linear")
    lines = str(error_for(same + "max_samples: 9\ntf32: true\nmicro_batch_size: 2")).splitlines()
    wanted = ["no counterpart", "no counterpart", "Write batch_size"]
    assert all(part in line for part, line in zip(wanted, lines, strict=True))


def test_no_key_of_trl_gets_a_guess_by_its_spelling():
    configs = (trl.SFTConfig, trl.DPOConfig, trl.GRPOConfig, trl.ModelConfig, trl.ScriptArguments)
    keys = {field.name for config in configs for field in dataclasses.fields(config)}
    said = str(error_for("".join(f"{key}: x\n" for key in keys - {*FIELDS, *SAME_MEANING})))
    assert "scale_rewards" in said and "Did you mean" not in said


@pytest.mark.parametrize("full", ["finetuning_type: full", "adapter:"])
def test_a_leftover_key_does_not_turn_full_tuning_into_lora(full):
    assert "line 2: lora.r turns LoRA on" in str(error_for(f"{full}\nlora_rank: 8"))
    Path("a.yaml").write_text("lora_target: q_proj, v_proj")
    assert load_settings("a.yaml").lora.target_modules == ["q_proj", "v_proj"]
    assert load_settings("a.yaml", ["finetuning_type=full"]).lora is None


def test_a_missing_file_is_named():
    with pytest.raises(ConfigError, match=r"nowhere\.yaml does not exist"):
        load_settings("nowhere.yaml")


def test_a_fault_in_the_environment_names_the_variable(monkeypatch):
    Path(".env").write_text("BATCH_SIZE=many")
    with pytest.raises(ConfigError, match=r"BATCH_SIZE in \.env: .* whole number"):
        load_settings()
    monkeypatch.setenv("BATCH_SIZE", "true")
    with pytest.raises(ConfigError, match="BATCH_SIZE in the environment"):
        load_settings()


def test_the_trainers_names_lead_to_settings_and_hide_none():
    assert set(SAME_MEANING.values()) <= set(FIELDS)
    assert not set(FIELDS) & {*SAME_MEANING, *ADVICE}


@pytest.mark.parametrize(
    "text",
    [
        "couchdb_password: *{}",
        "couchdb_password: !{}",
        "couchdb_password: '{}",
        "couchdb_password: [{}]",
        "couchdb_password: {{{}}}",
        "couchdb_password: {0}: {0}",
        "couchdb_pasword: {}",
        "{{couchdb_password:{}}}",
        "seed: 1\n  couchdb_password={}",
        "agents: http://admin:{}@db",
        "couchdb_password: {}\nmin_lr: 1",
    ],
)
def test_no_error_about_a_file_shows_the_password(text):
    error = error_for(text.format(PASSWORD))
    assert PASSWORD not in "".join(traceback.format_exception(error))


@pytest.mark.parametrize(
    "arguments",
    [["couchdb_password:{}"], ["couchdb_password=my", "{}"], ["couchdb_url=['http://a:{}@db"]],
)
def test_no_error_about_an_argument_shows_the_password(arguments):
    with pytest.raises(ConfigError) as caught:
        load_settings(None, [argument.format(PASSWORD) for argument in arguments])
    assert PASSWORD not in "".join(traceback.format_exception(caught.value))


def test_a_broken_line_in_dotenv_is_named_without_its_password():
    Path(".env").write_text(f'COUCHDB_PASSWORD="{PASSWORD}\n')
    with pytest.raises(ConfigError, match="COUCHDB_PASSWORD") as caught:
        load_settings()
    assert PASSWORD not in str(caught.value)


keys = st.sampled_from([*FIELDS, *SAME_MEANING, "bf16", "architecture.a", "architecture.a.b", "<<"])
words = st.sampled_from(
    [*"[]{}:,-?&*!|>'\"#~\\\t\n\0", "\n  ", ": ", "&a ", "*a", "null", "true", "1e9", "-1", "x"]
)
texts = st.lists(words | keys | st.text(max_size=3), max_size=5).map("".join)
values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.binary() | texts,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(keys | st.integers(), inner),
    max_leaves=4,
)


def assert_settings_or_our_error(*arguments):
    try:
        assert isinstance(load_settings(*arguments), Settings)
    except ConfigError as error:
        assert str(error)


@settings(max_examples=300)
@given(st.lists(st.tuples(keys, texts), max_size=3))
def test_any_text_gives_settings_or_our_error(pairs):
    Path("a.yaml").write_text("\n".join(map(": ".join, pairs)), encoding="utf-8")
    assert_settings_or_our_error("a.yaml")
    assert_settings_or_our_error(None, ["=".join(pair) for pair in pairs])


@settings(max_examples=300)
@given(st.dictionaries(keys, values, max_size=3))
def test_any_mapping_gives_settings_or_our_error(mapping):
    assert_settings_or_our_error(mapping)


@settings(max_examples=300)
@given(st.sampled_from([b"", b"\xff\xfe", b"BATCH_SIZE=", b"seed: "]), st.binary(max_size=40))
def test_any_bytes_give_settings_or_our_error(start, rest):
    Path(".env").write_bytes(start + rest)
    assert_settings_or_our_error()
    assert_settings_or_our_error(Path(".env").rename("a.yaml"))
