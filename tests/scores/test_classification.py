"""A classifier's figures against scikit-learn's, and their intervals against chance."""

import numpy as np
import pytest
from hypothesis import given, strategies
from scipy import stats
from sklearn import metrics

from cloud_agents.scores import intervals
from cloud_agents.scores.classification import Confusion

PAIRS = strategies.tuples(strategies.sampled_from("abcd"), strategies.sampled_from("bcde"))


@pytest.mark.filterwarnings("ignore:A single label")
@given(strategies.lists(PAIRS, min_size=1, max_size=40))
def test_the_figures_equal_scikit_learns(pairs):
    confusion, sides = Confusion(pairs), list(zip(*pairs, strict=True))
    theirs = metrics.precision_recall_fscore_support(*sides, zero_division=0)
    ours = [list(each.values()) for each in confusion.classes().values()]
    assert np.allclose(np.transpose(ours), theirs)
    assert confusion.macro_f1 == pytest.approx(metrics.f1_score(*sides, average="macro"))
    rows, labels = confusion.by_true_label(), confusion.labels
    matrix = [[rows.get(true, {}).get(given, 0) for given in labels] for true in labels]
    assert matrix == metrics.confusion_matrix(*sides).tolist()


@pytest.mark.parametrize("right", [0, 7, 20])
def test_a_share_has_wilsons_interval(right):
    theirs = stats.binomtest(right, 20).proportion_ci(method="wilson")
    assert intervals.of_a_mean([1] * right + [0] * (20 - right)) == pytest.approx(theirs, abs=1e-6)


def test_an_interval_holds_the_true_value_about_19_times_in_20(monkeypatch):
    monkeypatch.setattr(intervals, "DRAWS", 200)
    chance, held = np.random.RandomState(0), []
    for _ in range(200):
        true = chance.randint(4, size=80)
        given = np.where(chance.rand(80) < 0.8, true, (true + 1) % 4)
        f1 = intervals.of_macro_f1(Confusion(zip(map(str, true), map(str, given), strict=True)))
        mean = intervals.of_a_mean(chance.normal(0.8, 1, 80).tolist())
        held.append([low <= 0.8 <= high for low, high in (f1, mean)])
    assert np.mean(held, 0) == pytest.approx([0.95, 0.95], abs=0.04)


def test_a_perfect_score_on_few_rows_is_not_certain():
    low, high = intervals.of_macro_f1(Confusion([("a", "a"), ("b", "b")] * 5))
    assert (0.5 < low < 0.8, high) == (True, 1)
