"""A fit must see a class that is rare."""

import pandas as pd
import pytest

from tests.helpers import read_json


def write_table(is_positive):
    rows = [(f"this is a {'good' if is_positive(row) else 'bad'} toy", is_positive(row), row % 5) for row in range(200)]
    table = pd.DataFrame(rows, columns=["text", "label", "domain"])
    table["text"] += [" ".join(" film" if digit == "1" else " book" for digit in f"{row:08b}") for row in range(200)]
    table.to_csv("t.csv", index=False)
    return "t.csv"


def test_a_class_at_two_of_five_sites_decides_the_metric(fit):
    result = fit(write_table(lambda row: row % 5 < 2 and row < 25), kinds=["text"])
    assert (result.estimate["metric"], result.estimate["constant"]) == ("auroc", 0.5)


def test_the_model_names_a_rare_class(fit):
    fit(write_table(lambda row: row < 20), kinds=["text"], probe_penalty=10.0, test_domain="4")
    scores = read_json("model/all_results.json")
    assert scores["test_auroc"] > 0.8 and scores["test_balanced_accuracy"] == pytest.approx(
        scores["test_auroc"], abs=0.2
    )


def test_a_report_of_a_fit_is_the_fits(fit, cli):
    result = fit()
    printed = cli("report", "model").out
    assert "Leaderboard" in printed and f"{100 * result.estimate['mean']:.1f}% on average" in printed
    assert "answer scores 33.3%" in cli("report", "model", "--format", "markdown").out
    cli("report", "model", "--output", "t.csv")
    rows = pd.read_csv("t.csv").query("candidate == '(estimate)'")
    assert dict(zip(rows["domain"], rows["value"], strict=True)) == pytest.approx(result.estimate["domains"])
