import math

import numpy as np
import pytest
from scipy import special, stats

from hf_dgsam.fitting.result import render_fit_page
from hf_dgsam.fitting.summary import open_summary
from hf_dgsam.metrics.details import restored_scores
from hf_dgsam.reports.estimate import (
    make_estimate,
    new_domain_interval,
    score_interval,
)
from hf_dgsam.reports.verdict import range_of_mean, verdict
from tests.helpers import REPOSITORY


def sites(metric, values, rows=500):
    sizes = np.broadcast_to(rows, len(values)).tolist()
    return {f"s{i}": restored_scores({metric: float(v)}, {"rows": sizes[i]}) for i, v in enumerate(values)}


def test_the_interval_is_students_on_the_logits():
    right = np.array([410, 350, 470, 390, 440])
    logits = np.log((right + 0.5) / (500 - right + 0.5))
    ends = stats.t.interval(0.95, 4, logits.mean(), logits.std(ddof=1) * math.sqrt(1 + 1 / 5))
    assert new_domain_interval(sites("accuracy", right / 500), "accuracy") == pytest.approx(
        special.expit(ends), abs=1e-3
    )


def simulated(metric, rng, count, spread, rows):
    effects = spread * rng.normal(size=count)
    if metric == "accuracy":
        return rng.binomial(rows, special.expit(1.4 + effects)) / rows
    if metric == "mse":
        return np.exp(effects) * rng.chisquare(rows) / rows
    return np.tanh(0.8 + effects + rng.normal(size=count) / np.sqrt(rows - 3))


@pytest.mark.parametrize("metric", ["accuracy", "mse", "pearson"])
@pytest.mark.parametrize(("count", "spread"), [(3, 0.5), (4, 0.5), (10, 0.5), (5, 0.1), (30, 0.3)])
def test_the_interval_covers_a_new_site_at_its_stated_rate(metric, count, spread):
    rng, covered = np.random.default_rng(0), []
    for _ in range(800):
        rows = rng.integers(200, 800, count + 1)
        *known, new = simulated(metric, rng, count + 1, spread, rows)
        low, high = new_domain_interval(sites(metric, known, rows[:-1]), metric)
        covered.append(low <= new <= high)
    # Where the sites differ by little more than their rows' noise, it errs on the wide side.
    assert 0.93 <= np.mean(covered) <= (0.975 if spread > 0.1 else 1)


def test_perfect_sites_give_an_interval_with_some_width_that_holds_them():
    low, high = new_domain_interval(sites("accuracy", [1.0] * 4, 50), "accuracy")
    assert low < 0.9 and high == 1


def test_the_worst_error_is_the_largest():
    assert make_estimate(sites("mse", [1, 3]), "mse", left_out=True)["worst"] == 3


def test_a_rare_class_widens_the_interval_of_balanced_accuracy():
    confusion = [(0, 0, 792), (0, 1, 198), (1, 1, 8), (1, 0, 2)]
    values = restored_scores({"balanced_accuracy": 0.8}, {"rows": 1000, "confusion": confusion})
    low, high = score_interval(values, "balanced_accuracy")
    assert (high - low) / 2 == pytest.approx(1.96 * math.sqrt(0.16 / 990 + 0.16 / 10) / 2, rel=0.05)


def test_two_sites_get_no_interval_and_an_undefined_one_does_not_count():
    estimate = make_estimate(sites("auroc", [0.7, 0.9, math.nan]), "auroc", left_out=True)
    assert (estimate["interval"], estimate["domains"]["s2"], estimate["worst"]) == (None, None, 0.7)
    assert estimate["mean"] == pytest.approx(0.8)


@pytest.mark.parametrize(
    ("score", "constant", "cheap", "first"),
    [
        (0.592, 0.589, 0.4, "The model is no better than the best constant answer,"),
        (0.8, 0.5, 0.79, "The model is no better than TF-IDF,"),
        (0.6, 0.5, 0.8, "The model is worse than TF-IDF."),
        (0.8, 0.5, 0.6, "The model is better than both baselines."),
    ],
)
def test_the_verdict_starts_with_a_baseline_that_the_model_does_not_beat(score, constant, cheap, first):
    scores = {"York": restored_scores({"accuracy": score}, {"rows": 500, "constant": {"accuracy": constant}})}
    estimate = make_estimate(scores, "accuracy", left_out=False)
    said = verdict(estimate | {"baseline": "TF-IDF", "baseline_domains": {"York": cheap}}, "At York")
    low, high = stats.binomtest(round(500 * score), 500).proportion_ci(method="wilson")
    assert said.startswith(first) and f"is {score:.1%} (95% interval {low:.1%} to {high:.1%})." in said
    assert said.endswith(f"the best constant answer scores {constant:.1%}, and TF-IDF scores {cheap:.1%}.")


def test_a_small_error_is_better_and_the_verdict_says_so():
    scores = {"York": restored_scores({"mse": 1.0}, {"rows": 500, "constant": {"mse": 4.0}})}
    said = verdict(make_estimate(scores, "mse", left_out=False), "At York")
    assert said.startswith("The model is better") and "lower is better" in said


def test_the_range_of_a_mean_over_sites_is_that_of_their_rows():
    low, high = range_of_mean(make_estimate(sites("accuracy", [0.7, 0.9]), "accuracy", left_out=False))
    assert (high - low) / 2 == pytest.approx(1.96 * math.sqrt((0.21 + 0.09) / 500) / 2, rel=0.01)


def test_rows_in_few_groups_get_a_wide_interval():
    alone, grouped = (restored_scores({"macro_f1": 0.8}, {"rows": 1000, "groups": each}) for each in (0, 10))
    assert np.ptp(score_interval(grouped, "macro_f1")) > 5 * np.ptp(score_interval(alone, "macro_f1"))


@pytest.mark.parametrize(("updates", "is_named"), [([7, 166], False), ([120, 900], False), ([800, 900], True)])
def test_an_earlier_releases_shorter_runs_are_not_taken_for_the_model(updates, is_named):
    fit = open_summary(REPOSITORY / "tests/released/bd72951/fit/fit.json") | {"held_out_estimate": None}
    fit["estimate"]["updates"] = updates
    fit["classes"] = [{"name": "adjective", "recall": 0.0, "rows": 9}, {"name": "noun", "recall": 0.9, "rows": 9}]
    page = render_fit_page("model", fit)
    assert ("adjective" in page) == is_named != ("There is no figure" in page)
