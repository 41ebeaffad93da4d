import math

import numpy as np
import pytest
from scipy import special, stats

from hf_dgsam.metrics.details import restored_scores
from hf_dgsam.results.estimate import (
    make_estimate,
    new_domain_interval,
    score_interval,
    with_updates,
)
from hf_dgsam.results.fit_answers import fit_answers
from hf_dgsam.results.fit_page import render_fit_page
from tests.helpers import REPOSITORY, read_json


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
@pytest.mark.parametrize(("count", "spread"), [(4, 0.5), (10, 0.5), (5, 0.1), (30, 0.3)])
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


def in_words(estimate):
    fit = read_json(REPOSITORY / "tests/released/bd72951/fit/fit.json") | {"estimate": estimate}
    answer = fit_answers(fit)[0]
    return " ".join([answer.lead, *answer.tables[0].notes])


def test_several_held_out_sites_get_a_table_and_their_mean_leaves_out_an_undefined_one():
    fit = read_json(REPOSITORY / "tests/released/bd72951/fit/fit.json")
    answer = fit_answers(fit | {"held_out": {"a": 0.5, "b": None, "c": 0.8}})[0]
    assert answer.lead.startswith("At 2 sites that were held out") and "is 65.0% on average." in answer.lead
    assert answer.tables[1].rows == [["a", "50.0%"], ["b", "n/a"], ["c", "80.0%"]]


def test_three_sites_get_no_interval_and_an_undefined_one_does_not_count():
    estimate = make_estimate(sites("auroc", [0.7, 0.9, math.nan, 0.8]), "auroc", left_out=True, nested=False)
    assert (estimate["interval"], estimate["domains"]["s2"], estimate["worst"]) == (None, None, 0.7)
    assert estimate["mean"] == pytest.approx(0.8)
    assert all(words in in_words(estimate) for words in ("too few", "may flatter it", "undefined in 1"))


@pytest.mark.parametrize(("compared", "delivered", "bounded"), [(50, 100, True), (50, 101, False), (100, 900, True)])
def test_short_runs_give_no_interval_for_a_much_longer_one(compared, delivered, bounded):
    estimate = make_estimate(sites("accuracy", [0.7, 0.9, 0.6, 0.8]), "accuracy", left_out=True, nested=False)
    estimate = with_updates(estimate, compared, delivered)
    assert bool(estimate["interval"]) == bounded != ("too short to bound" in in_words(estimate))


def test_the_worst_error_is_the_largest():
    assert make_estimate(sites("mse", [1, 3]), "mse", left_out=True, nested=False)["worst"] == 3


def test_a_rare_class_widens_the_interval_of_balanced_accuracy():
    confusion = [(0, 0, 792), (0, 1, 198), (1, 1, 8), (1, 0, 2)]
    values = restored_scores({"balanced_accuracy": 0.8}, {"rows": 1000, "confusion": confusion})
    low, high = score_interval(values, "balanced_accuracy")
    assert (high - low) / 2 == pytest.approx(1.96 * math.sqrt(0.16 / 990 + 0.16 / 10) / 2, rel=0.05)


@pytest.mark.parametrize(("updates", "is_named"), [([7, 166], False), ([120, 900], True)])
def test_a_weak_class_of_very_short_runs_is_not_said_to_be_the_models(updates, is_named):
    fit = read_json(REPOSITORY / "tests/released/bd72951/fit/fit.json")
    fit["estimate"]["updates"] = updates
    fit["classes"] = [{"name": "adjective", "recall": 0.0, "rows": 9}, {"name": "noun", "recall": 0.9, "rows": 9}]
    assert ("adjective" in render_fit_page("model", fit)) == is_named


def test_a_held_out_score_from_a_sample_says_so():
    fit = read_json(REPOSITORY / "tests/released/bd72951/fit/fit.json") | {"held_out": {"York": 0.5}}
    call = {"data": "a", "model": "b", "flags": {"max_held_out_rows": ["50"]}, "reading": []}
    said = ["at most 50 rows a site" in render_fit_page("model", each) for each in (fit, fit | {"call": call})]
    assert said == [False, True]
