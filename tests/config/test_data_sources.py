"""The entries of `data`, prompt templates, labels and the criterion, as people write them."""

from pathlib import Path

import pytest

from cloud_agents.config import Settings, load_settings
from cloud_agents.config.data_sources import sources_in
from cloud_agents.config.prompt_template import PromptTemplate
from cloud_agents.errors import ConfigError


def loaded(text, *overrides):
    Path("run.yaml").write_text(text)
    return load_settings("run.yaml", overrides)


def test_a_source_has_the_runs_settings_where_it_gives_none():
    config = loaded(
        """
        prompt_template: "Q: {q}"
        system_prompt: Be so.
        data:
          - a.csv
          - {path: ~/007, weight: 2.5e-1, columns: {prompt: 2024}, prompt_template: null}
          - {path: c.csv, system_prompt: no}
        """
    )
    for each in (config, load_settings(config), Settings(**config.model_dump(mode="json"))):
        a, b, c = sources = sources_in(each.data)
        assert (b.path, b.weight, a.weight, c.path) == (f"{Path.home()}/007", 0.25, 1, "c.csv")
        own = map(each.for_source, sources)
        assert [(s.prompt_template, s.system_prompt, s.columns.prompt) for s in own] == [
            ("Q: {q}", "Be so.", None),
            (None, "Be so.", "2024"),
            ("Q: {q}", "no", None),
        ]


def test_one_source_needs_no_list_and_a_typed_template_no_quotes():
    config = load_settings(
        None, ["data={path: a.csv, weight: '2'}", "prompt_template={q}, or not?"]
    )
    assert (sources_in(config.data)[0].weight, config.prompt_template) == (2, "{q}, or not?")


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ("{path: b.csv, wieght: 2}", 'line 3: the source b.csv has no key "wieght". It takes path'),
        ("{path: b.csv, columns: {promt: a}}", 'b.csv has no key "columns.promt". It takes text'),
        ("{path: b.csv, columns: a}", "b.csv: columns must be a group"),
        ("{path: b.csv, weight: 0}", "b.csv: weight must be above 0"),
        ("{path: b.csv, weight: -1}", "b.csv: weight must be above 0"),
        ("{path: b.csv, weight: 1e9}", "b.csv: weight must be at most 1000"),
        ("{path: b.csv, weight: half}", "b.csv: weight must be a number"),
        ("{path: b.csv, weight: true}", "b.csv: weight must be a number"),
        ("{path: b.csv, weight: .nan}", "b.csv: weight must be a number"),
        ("{path: b.csv, prompt_template: Hello}", "b.csv: prompt_template must be a text with"),
        ("{path: b.csv, prompt_template: {text}}", "b.csv: prompt_template must be text"),
        ("{weight: 2}", "the source in data: path must be text"),
    ],
)
def test_a_wrong_source_is_refused_by_name(entry, message):
    with pytest.raises(ConfigError, match=message):
        loaded(f"data:\n  - a.csv\n  - {entry}\n")


def test_rows_to_evaluate_on_take_no_weight():
    with pytest.raises(ConfigError, match=r"t\.csv has a weight, which is only for training"):
        loaded("eval_data: [{path: t.csv, weight: 2}]")


@pytest.mark.parametrize(
    ("template", "prompt"),
    [
        ("{a} and { b c }, {a}", "<a> and <b c>, <a>"),
        ('As {"x": {"y": 1}}: {a.0}', 'As {"x": {"y": 1}}: <a.0>'),
        ('As {{"x": {a}}}, not {{a}}', 'As {"x": <a>}, not {a}'),
        ("{} {a!r} {", "{} <a!r> {"),
    ],
)
def test_only_a_name_in_braces_is_a_column(template, prompt):
    assert PromptTemplate(template).fill("<{}>".format) == prompt


def test_labels_stay_as_they_are_typed():
    assert loaded("labels: [yes, no, 007, None, 1.0]").labels == ["yes", "no", "007", "None", "1.0"]
    for wrong in ("yes", "[a]", "[a, ' a']", "[a, '']"):
        with pytest.raises(ConfigError, match="labels must be"):
            loaded(f"labels: {wrong}")


@pytest.mark.parametrize(
    ("overrides", "criterion"),
    [
        ([], ("eval_loss", False)),
        (["metric_for_best_model=loss"], ("eval_loss", False)),
        (["metric_for_best_model=eval_macro_f1"], ("macro_f1", True)),
        (["metric_for_best_model=length", "greater_is_better=false"], ("length", False)),
    ],
)
def test_a_score_is_better_when_it_is_greater(overrides, criterion):
    assert load_settings(None, overrides).criterion == criterion
