"""Intervals over groups and of paired differences hold the truth as often as they say, in simulation."""

import math

import numpy as np
import pytest
from scipy import stats
from sklearn.metrics import precision_score, recall_score, roc_auc_score

from hf_dgsam.engine.evaluation.rescoring import from_tables, mean_difference, paired_difference, rescore
from hf_dgsam.metrics.coverage import covering_cuts
from hf_dgsam.metrics.details import resampled_interval
from hf_dgsam.metrics.grouped import error_interval, ranking_interval, share_interval
from hf_dgsam.metrics.table import MSE
from hf_dgsam.tasks import CLASSIFICATION, REGRESSION
from hf_dgsam.tasks.outputs import Outputs

GROUPS = np.repeat(np.arange(20), 15)


def draws(count=300):
    """Standard normal values, of whose variance half is the group's."""
    rng = np.random.default_rng(0)
    return [(rng.normal(size=20)[GROUPS] + rng.normal(size=len(GROUPS))) / math.sqrt(2) for _ in range(count)]


def share_covered(intervals, truth):
    return np.mean([low <= truth <= high for low, high in intervals])


def area_interval(noise, groups):
    is_positive = GROUPS % 2 == 1
    scores = noise + is_positive
    return ranking_interval(roc_auc_score(is_positive, scores), is_positive, scores, groups)


@pytest.mark.parametrize(
    ("interval", "truth"),
    [
        (lambda noise, groups: share_interval(noise < 0.7, groups), stats.norm.cdf(0.7)),
        (lambda noise, groups: error_interval((noise + 3) ** 2, groups), 10),
        (area_interval, stats.norm.cdf(1 / math.sqrt(2))),
    ],
)
def test_only_an_interval_over_groups_covers_when_rows_are_alike(interval, truth):
    assert 0.91 < share_covered([interval(each, GROUPS) for each in draws()], truth) < 0.99
    assert share_covered([interval(each, None) for each in draws()], truth) < 0.75


def test_groups_of_one_row_change_nothing_and_copies_add_nothing():
    hits = np.arange(50) % 5 > 0
    wilson = stats.binomtest(40, 50).proportion_ci(method="wilson")
    assert share_interval(hits, None) == pytest.approx(wilson) == share_interval(hits, np.arange(50))
    assert share_interval(hits.repeat(8), np.arange(50).repeat(8)) == pytest.approx(wilson)
    copied = resampled_interval(lambda counts: np.average(hits.repeat(8), weights=counts), 400, np.arange(50).repeat(8))
    assert copied == pytest.approx(resampled_interval(lambda counts: np.average(hits, weights=counts), 50))


@pytest.mark.parametrize("positive", ["no", "yes"])
def test_the_operating_point_equals_scikit_learns(positive):
    rng = np.random.default_rng(0)
    truth, logits = rng.integers(2, size=200), rng.normal(size=(200, 2))
    place = ["no", "yes"].index(positive)
    called = np.exp(logits[:, place]) / np.exp(logits).sum(axis=1) > 0.3
    outputs = Outputs(["no", "yes"], positive, {positive: 0.3})
    scores = rescore(CLASSIFICATION, from_tables(logits, truth[:, None]), outputs)
    assert scores["sensitivity"] == recall_score(truth == place, called)
    assert scores["specificity"] == recall_score(truth != place, ~called)
    assert scores["precision"] == precision_score(truth == place, called)
    found = stats.binomtest(int((called & (truth == place)).sum()), int(called.sum()))
    assert scores.details.intervals["precision"] == pytest.approx(found.proportion_ci(method="wilson"))


def test_a_cut_is_the_conformal_quantile_and_domains_count_alike():
    values = np.random.default_rng(0).permutation(39).astype(float)
    assert covering_cuts([values], [0.5, 0.9, 0.975, 0.98]) == [19, 35, 38, math.inf]
    assert covering_cuts([np.zeros(10_000), np.linspace(1, 2, 1000)], [0.75]) == pytest.approx([1.5], abs=0.01)


def test_a_paired_difference_of_means_is_students():
    rng = np.random.default_rng(0)
    targets, first, second = rng.normal(size=(3, 30, 1))
    sides = [(from_tables(each, targets), Outputs(None)) for each in (first, second)]
    found = paired_difference(REGRESSION, MSE, *sides)
    expected = stats.ttest_rel(((second - targets) ** 2)[:, 0], ((first - targets) ** 2)[:, 0]).confidence_interval()
    assert found.interval == pytest.approx(expected)
    both = mean_difference([found, found])
    assert (both.value, both.variance, both.degrees_of_freedom) == pytest.approx((found.value, found.variance / 2, 58))


def test_a_paired_difference_covers_with_groups():
    zeros, outputs = np.zeros((len(GROUPS), 1)), Outputs(None)
    pairs = [
        [(from_tables(each, zeros, GROUPS), outputs) for each in (zeros, noise[:, None] + 3)] for noise in draws(100)
    ]
    assert share_covered([paired_difference(REGRESSION, MSE, *pair).interval for pair in pairs], 10) > 0.89
