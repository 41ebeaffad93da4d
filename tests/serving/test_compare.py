import numpy as np
import pytest
from scipy import stats

from hf_dgsam import Predictor
from tests.helpers import read_json
from tests.stand_ins import reviews

ROWS = reviews(["York", "new"], 40, seed=1)


def test_each_sites_difference_is_paired(fitted, probe, cli):
    weak = probe(reviews(["Ely", "Rye"], 20, noise=0.5))
    ROWS.to_csv("rows.csv", index=False)
    printed = cli(
        "compare", fitted, weak, "--dataset_name", "rows.csv", "--metric", "accuracy", "--output", "c.json"
    ).out
    found = read_json("c.json")
    a, b = (1.0 * (Predictor.from_pretrained(each).predict(ROWS).prediction == ROWS.label) for each in (fitted, weak))
    for site, differences in (b - a).groupby(ROWS.domain):
        half = stats.t.ppf(0.975, 39) * np.hypot(differences.sem(), 1 / 40)
        assert found["domains"][site]["interval"] == pytest.approx(differences.mean() + np.array([-half, half]))
    assert (
        found["mean"]["difference"] == pytest.approx((b - a)[ROWS.domain != "York"].mean())
        and found["mean"]["better"] == "A"
    )
    assert "which the mean is of" in printed and "has trained on rows of York." in printed


def test_a_model_is_no_better_than_itself(fitted, cli):
    ROWS.to_csv("rows.csv", index=False)
    assert "Neither model is clearly better" in cli("compare", fitted, fitted, "--dataset_name", "rows.csv").out


def test_two_tasks_are_not_compared(fitted, probe, sources, cli):
    other = probe(sources.assign(label=(sources.label == "sick") + 0.5))
    ROWS.assign(label=ROWS.index % 2).to_csv("rows.csv", index=False)
    assert "same task" in cli("compare", fitted, other, "--dataset_name", "rows.csv", status=2).err
