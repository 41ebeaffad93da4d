from dataclasses import replace

import pytest

from hf_dgsam.experiments.fit.choice import choose, projected
from hf_dgsam.experiments.fit.ladder import Ladder
from hf_dgsam.metrics.details import restored_scores

LADDER = Ladder(["small", "big"], {"a": {}, "b": {}}, {"erm": {"method": "erm"}, "dgsam": {"method": "dgsam"}}, {})
PROBES = [*LADDER.probes_of("small"), *LADDER.probes_of("big")]
SMALL = replace(LADDER, training={"model_name_or_path": "tiny"}).training_of("tiny")
CANDIDATES = [*PROBES, SMALL, *LADDER.tuning_from(PROBES[0], 12)]


def chosen(scores, metric="accuracy", rows=1000, growth=1, row_seconds=lambda candidate: 1, prefers_training=False):
    def scores_of(candidate):
        own = {f"s{i}": restored_scores({metric: v}, {"rows": rows}) for i, v in enumerate(scores[candidate.name])}
        return projected(own, metric, growth if candidate.is_timed else 1)

    entries = [each for each in CANDIDATES if each.name in scores]
    return choose(entries, scores_of, metric, row_seconds, prefers_training).name


@pytest.mark.parametrize(
    ("big", "rows", "winner"),
    [
        ([0.83, 0.82, 0.84], 1000, "big: a"),
        ([0.83, 0.82, 0.84], 30, "small: a"),  # within the noise of so few rows
        ([0.99, 0.74, 0.76], 1000, "small: a"),  # one site makes the whole lead
        ([0.7, 0.7, 0.7], 1000, "small: a"),
    ],
)
def test_a_costlier_model_must_win_by_more_than_the_noise(big, rows, winner):
    assert chosen({"small: a": [0.8, 0.8, 0.8], "big: a": big}, rows=rows) == winner


@pytest.mark.parametrize(("probe", "prefers", "wins"), [(0.801, False, False), (0.801, True, True), (0.9, True, False)])
def test_a_model_with_long_training_ahead_wins_a_tie_with_a_probe(probe, prefers, wins):
    winner = chosen({"small: a": [probe] * 3, SMALL.name: [0.8] * 3}, prefers_training=prefers)
    assert (winner == SMALL.name) == wins


def test_between_probes_of_one_model_any_lead_counts():
    assert chosen({"small: a": [0.8] * 3, "small: b": [0.801] * 3}) == "small: b"


def test_lower_errors_win():
    assert chosen({"small: a": [2.0] * 3, "big: a": [1.0] * 3}, "mse") == "big: a"
    assert chosen({"small: a": [1.0] * 3, "big: a": [2.0] * 3}, "mse") == "small: a"


def test_dgsam_must_beat_erm_and_not_only_the_probe():
    scores = {"small: a": [0.8] * 3, "small: a, then erm": [0.81] * 3, "small: a, then dgsam": [0.82] * 3}
    assert chosen(scores) == "small: a, then erm"
    assert chosen(scores | {"small: a, then dgsam": [0.85] * 3}) == "small: a, then dgsam"


def test_tuning_counts_only_if_these_scores_lead_to_its_probe():
    assert chosen({"small: a": [0.7] * 3, "big: a": [0.8] * 3, "small: a, then erm": [0.9] * 3}) == "big: a"


@pytest.mark.parametrize(("seconds", "winner"), [(0.5, "big: a"), (0.9, "small: a"), (2, "small: a")])
def test_of_two_that_tie_the_faster_wins(seconds, winner):
    scores = {"small: a": [0.8] * 3, "big: a": [0.799] * 3}
    assert chosen(scores, row_seconds=lambda each: seconds if each.model == "big" else 1) == winner


@pytest.mark.parametrize(
    ("metric", "probe", "short_run", "growth", "wins"),
    [
        ("accuracy", 0.6, 0.58, 1, False),
        ("accuracy", 0.6, 0.58, 16, True),
        ("accuracy", 0.9, 0.58, 16, False),
        ("mse", 1.0, 1.05, 1, False),
        ("mse", 1.0, 1.05, 16, True),
    ],
)
def test_a_short_run_is_judged_by_what_its_final_training_should_reach(metric, probe, short_run, growth, wins):
    scores = {"small: a": [probe] * 3, SMALL.name: [short_run] * 3}
    assert (chosen(scores, metric, growth=growth) == SMALL.name) == wins
