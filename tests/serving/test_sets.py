"""The operating point, prediction sets, and the check of new data."""

import json
import runpy
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from safetensors.torch import load_file, save_file

from hf_dgsam.metrics.distance import FeatureProfile
from hf_dgsam.reports.reference import COVERAGES, Reference
from tests.helpers import read_json
from tests.stand_ins import reviews

NEW = reviews(["new"], 1000, noise=0.1, seed=1)


def test_min_sensitivity_holds_at_left_out_sites_and_a_new_one(fit_probe, sources):
    result = fit_probe(sources, "model", positive_class="sick", min_sensitivity=0.95)
    left_out = [each["sensitivity"][0] for each in result.estimate["operating_points"].values()]
    assert len(left_out) == 4 and 0.95 <= np.mean(left_out) < 0.97
    found = result.predict(NEW)
    assert 0.92 < (found.prediction[NEW.label == "sick"] == "sick").mean() < 0.99
    assert (
        found.score_sick[found.prediction == "healthy"].max() < found.score_sick[found.prediction == "sick"].min() < 0.4
    )


@pytest.mark.parametrize("coverage", [0.7, 0.95])
def test_a_fits_sets_cover_at_a_new_site(coverage, fitted, predict):
    rows, warnings = predict(fitted, NEW, "--coverage", coverage)
    assert np.mean([row.label in row.prediction_set for row in rows.itertuples()]) == pytest.approx(coverage, abs=0.05)
    lowest = np.exp(-read_json(fitted / "site_reference.json")["cuts"][round(100 * coverage) - 1])
    for row in rows.head(100).to_dict("records"):
        likeliest_first = sorted(("healthy", "sick"), key=lambda name: -row[f"score_{name}"])
        assert row["prediction_set"] == [name for name in likeliest_first if row[f"score_{name}"] >= lowest - 1e-7]
    assert "calibrated on" not in warnings and "lie further" not in warnings and "typical" not in warnings


def test_a_left_out_sites_cut_comes_from_the_other_sites(fit_probe, sources):
    is_flipped = sources.domain == "York"
    flipped = sources.label.map({"sick": "healthy", "healthy": "sick"})
    sets = fit_probe(sources.assign(label=flipped.where(is_flipped, sources.label)), "model").estimate["sets"]
    assert sets.pop("York")["coverage"] < 0.45 < 0.95 < min(each["coverage"] for each in sets.values())


def test_regression_gets_intervals(fit_probe):
    def doses(frame):
        return frame.assign(label=10.0 * (frame.label == "sick") + np.random.default_rng(0).normal(size=len(frame)))

    new = doses(reviews(["new"], 600, seed=1))
    found = fit_probe(doses(reviews("abcd", 100)), "model").predict(new, coverage=0.8)
    assert new.label.between(found.lower, found.upper).mean() == pytest.approx(0.8, abs=0.06)
    assert ((found.lower + found.upper) / 2).to_numpy() == pytest.approx(found.prediction.to_numpy())


def test_doubtful_rows_come_first(fitted, predict):
    rows, _ = predict(fitted, NEW.head(50), "--coverage", 0.9, "--least_certain_first")
    assert rows.score.is_monotonic_increasing and rows.text.tolist() == NEW.text[rows.row].tolist()


def test_the_calibration_holds_no_row_and_is_dropped_with_the_weights(fitted, sources, cli, predict):
    stored = (fitted / "site_reference.json").read_text()
    assert not any(text in stored for text in sources.text) and len(stored) < 6000
    weights = load_file(path := shutil.copytree(fitted, Path("changed")) / "model.safetensors")
    predict("changed", NEW.head(5), "--coverage", 0.9)
    save_file({name: 1.01 * each for name, each in weights.items()}, path, {"format": "pt"})
    flags = ["--model_name_or_path", "changed", "--dataset_name", "rows.csv"]
    assert "no calibration" in cli("predict", *flags, "--coverage", 0.9, status=2).err
    assert not Path("predictions.csv").exists() and len(predict("changed", NEW.head(5))[0]) == 5


def test_a_percentage_is_no_coverage(fitted, cli):
    NEW.head(5).to_csv("rows.csv")
    flags = ["--model_name_or_path", fitted, "--dataset_name", "rows.csv", "--coverage", 90]
    assert "such as 0.9" in cli("predict", *flags, status=2).err


def test_only_the_site_that_differs_is_named(fitted, predict):
    long = reviews(["odd"], seed=2).assign(text=lambda rows: rows.text + " lamp" * 30)
    _, warnings = predict(fitted, pd.concat([NEW.head(60), long]))
    assert "lie further" in warnings and "The typical length" in warnings
    assert warnings.count(" in odd") == 2 and " in new" not in warnings


def test_another_class_mix_is_no_distance():
    rng, classes = np.random.default_rng(0), np.arange(256) % 2
    profile = FeatureProfile.of(rng.normal(size=(256, 8)) + 5 * classes[:, None], classes, np.arange(256) // 64)
    residuals = profile.residuals(5 + rng.normal(size=(200, 8)), np.ones(200, int))
    assert profile.distance_if_far(residuals.sum(axis=0), 200) is None


def test_images_of_another_size_and_colour_are_named(train, cli):
    train()
    Path("new").mkdir()
    for number in range(6):
        Image.new("L", (400, 400), 40 * number).save(f"new/{number}.png")
    warnings = cli("predict", "--model_name_or_path", "run", "--dataset_name", "new").err
    assert "differs: 400, against" in warnings and "channels differs: 1, against 3" in warnings


@pytest.mark.parametrize("rows", [5, 50, 500])
def test_chance_is_not_taken_for_a_distance(rows):
    rng = np.random.default_rng(0)
    profile = FeatureProfile.of(rng.normal(size=(256, 32)), np.zeros(256, int), np.arange(256) % 4)

    def is_far(shift):
        residuals = profile.residuals(shift + rng.normal(size=(rows, 32)), np.zeros(rows, int))
        return profile.distance_if_far(residuals.sum(axis=0), rows) is not None

    assert not any(is_far(0) for _ in range(50)) and all(is_far(1.5) for _ in range(50))


def test_sets_that_were_calibrated_on_short_runs_are_refused():
    cuts = list(COVERAGES)
    assert Reference(cuts, "left_out").cut_for(0.9, at_source_sites=False) == 0.9
    with pytest.raises(ValueError, match="far shorter than its own"):
        Reference(cuts, "short_runs").cut_for(0.9, at_source_sites=True)


def test_an_export_leaves_out_the_cuts_that_predict_refuses(fitted, cli):
    path = shutil.copytree(fitted, Path("short")) / "site_reference.json"
    path.write_text(json.dumps(read_json(path) | {"calibrated_on": "short_runs"}))
    cli("export", "--model_name_or_path", "short")
    about = read_json("model.onnx.json")
    assert about["cuts_by_coverage"] == {}

    # A cut of zero rules every doubtful class out. Only a missing one rules none out.
    Path("model.onnx.json").write_text(json.dumps(about | {"cuts_by_coverage": {"0.5": 0.0, "0.9": None}}))
    client = runpy.run_path("model_client.py")["Client"]()
    narrow, wide = (client.predict(["a good film"], coverage)[0]["prediction_set"] for coverage in (0.5, 0.9))
    assert len(narrow) < len(wide) == 2
