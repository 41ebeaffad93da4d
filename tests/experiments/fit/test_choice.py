import pytest

from hf_dgsam.experiments.fit.choice import choose
from hf_dgsam.experiments.fit.ladder import Ladder
from hf_dgsam.metrics.details import restored_scores

LADDER = Ladder(["small", "big"], {"a": {}, "b": {}}, {"erm": {"method": "erm"}, "dgsam": {"method": "dgsam"}}, {})
PROBES = [*LADDER.probes_of("small"), *LADDER.probes_of("big")]
CANDIDATES = [*PROBES, *LADDER.tuning_from(PROBES[0], 12)]


def chosen(scores, metric="accuracy", rows=1000):
    def scores_of(candidate):
        return {f"s{i}": restored_scores({metric: v}, {"rows": rows}) for i, v in enumerate(scores[candidate.name])}

    return choose([each for each in CANDIDATES if each.name in scores], scores_of, metric).name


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
