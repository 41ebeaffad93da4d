"""The two benchmarks, on stand-ins in their layout."""

import csv
import json
from pathlib import Path

import numpy as np
import pytest
from transformers import pipeline

from hf_dgsam import leave_one_domain_out, load_domain_dataset
from hf_dgsam.data.readers.wilds import _poverty_fold
from hf_dgsam.errors import UsageError
from tests import stand_ins
from tests.helpers import REPOSITORY, make_trainer, read_json, same_state, trained

RECIPES = REPOSITORY / "recipes/wilds"


@pytest.fixture(scope="module")
def wilds(tmp_path_factory):
    return stand_ins.write_global_wheat(stand_ins.write_poverty_map(tmp_path_factory.mktemp("wilds")), 30)


@pytest.fixture(scope="module")
def detector(tmp_path_factory):
    return stand_ins.save_detector(tmp_path_factory.mktemp("detector"))


def test_the_folds_test_every_country_once_and_validate_on_the_next_group(wilds):
    data = load_domain_dataset("poverty_map", data_dir=wilds)
    countries = [
        {name: {data.features["domain"].names[each] for each in rows["domain"]} for name, rows in splits.items()}
        for splits in (leave_one_domain_out(data, None, split_column=f"fold_{fold}") for fold in "abcde")
    ]
    assert countries[4]["test"] == {"kenya", "lesotho", "senegal", "zambia"}
    assert sum(len(each["test"]) for each in countries) == len(set().union(*(each["test"] for each in countries))) == 23
    for place, each in enumerate(countries):
        assert each["validation"] == countries[(place + 1) % 5]["test"] and len(each["train"]) in (13, 14)


def test_the_in_domain_rows_are_drawn_as_in_wilds():
    countries = np.resize(["kenya", "angola", "togo", "benin", "ghana"], 4000)
    rows = np.flatnonzero(~np.isin(countries, ["angola", "benin"]))
    np.random.default_rng(541433 + 65).shuffle(rows)
    assert (
        np.array(_poverty_fold(countries, "A"))[rows].tolist()
        == ["id_val"] * 1000 + ["id_test"] * 1000 + ["train"] * 400
    )


def test_dgsam_learns_poverty_from_eight_channels_and_gives_wilds_metric(wilds, models, cli):
    flags = ["--model_name_or_path", models["resnet"], "--data_dir", wilds, "--image_size", 8, "--num_train_epochs", 1]
    flags += ["--per_domain_batch_size", 4, "--output_dir"]
    cli("train", RECIPES / "poverty_map.yaml", *flags, "untrained", "--learning_rate", 0)
    printed = cli(
        "train", RECIPES / "poverty_map.yaml", *flags, "run", "--num_train_epochs", 8, "--learning_rate", 0.01
    ).out
    before, after = (read_json(f"{name}/all_results.json") for name in ("untrained", "run"))
    assert after["test_worst_group_pearson"] > max(0.8, before["test_worst_group_pearson"] + 0.2)
    assert after["test_mse"] < before["test_mse"] / 2 and "x 5 domains" in printed and "(worst group)" in printed

    cli(
        "predict",
        "--model_name_or_path",
        "run",
        "--dataset_name",
        "poverty_map",
        "--data_dir",
        wilds,
        "--output",
        "p.jsonl",
    )
    rows = [row for row in map(json.loads, Path("p.jsonl").read_text().splitlines()) if row["fold_a"] == "test"]
    pairs = ([(r["prediction"], r["label"]) for r in rows if r["urban"] == kind] for kind in ("urban", "rural"))
    lower = min(np.corrcoef(np.transpose(each))[0, 1] for each in pairs)
    assert after["test_worst_group_pearson"] == pytest.approx(lower, abs=1e-5)
    assert f"{lower:.3g}"[:4] in cli("report", "run", "--metric", "worst_group_pearson").out
    cli("train", "run/recipe.yaml", "--output_dir", "again", "--max_steps", 1)
    assert read_json("again/all_results.json")["rows"] == after["rows"]
    cli("soup", "run", "again", "--greedy", "--output_dir", "soup")
    assert read_json("soup/all_results.json")["eval_worst_group_pearson"] >= after["eval_worst_group_pearson"] - 1e-6


@pytest.mark.slow
def test_dgsam_learns_to_detect_and_pipeline_finds_the_scored_boxes(wilds, detector, cli):
    flags = [
        "--model_name_or_path",
        detector,
        "--data_dir",
        wilds,
        "--per_domain_batch_size",
        4,
        "--random_color",
        "false",
    ]
    flags += ["--eval_strategy", "no", "--save_strategy", "no", "--load_best_model_at_end", "false", "--output_dir"]
    for name, rate, updates in (("untrained", 0, 1), ("run", 3e-3, 150)):
        rates = ["--learning_rate", rate, "--head_learning_rate", rate, "--max_steps", updates]
        cli("train", RECIPES / "global_wheat.yaml", *flags, name, *rates)
    before, after = (read_json(f"{name}/all_results.json") for name in ("untrained", "run"))
    assert after["test_map_50"] > before["test_map_50"] + 0.25
    assert after["test_detection_accuracy"] > before["test_detection_accuracy"] + 0.2

    saved = [
        "--model_name_or_path",
        "run",
        "--dataset_name",
        "global_wheat",
        "--data_dir",
        wilds,
        "--domains",
        "session_30",
    ]
    cli("evaluate", *saved, "--output", "scores.json", "--html", "page.html")
    assert read_json("scores.json")["test_map"] == pytest.approx(after["test_session_30_map"], abs=1e-3)
    cli("predict", *saved)
    served, accuracies = pipeline("object-detection", "run"), []
    with open("predictions.csv") as file:
        for row in csv.DictReader(file):
            ours, true = json.loads(row["prediction"]), json.loads(row["objects"])["bbox"]
            theirs = served(str(wilds / "globalwheat_v1.1" / row["path"]), threshold=0.5)
            assert [each["score"] for each in theirs] == pytest.approx(ours["score"], abs=1e-3)
            assert [each["box"]["xmin"] for each in theirs] == pytest.approx([box[0] for box in ours["bbox"]], abs=1)
            found = any(overlap(a, b) >= 0.5 for a in true for b in ours["bbox"])
            accuracies.append(found / (len(true) + len(theirs) - found) if true or theirs else 1)
    assert np.mean(accuracies) == pytest.approx(after["test_session_30_detection_accuracy"])
    assert "pipeline('object-detection'" in Path("run/README.md").read_text()


def overlap(a, b):
    shared = np.prod([max(0, min(a[k] + a[k + 2], b[k] + b[k + 2]) - max(a[k], b[k])) for k in (0, 1)])
    return shared / (a[2] * a[3] + b[2] * b[3] - shared)


def test_the_wheat_recipe_runs_whole(wilds, detector, cli):
    flags = ["--model_name_or_path", detector, "--data_dir", wilds, "--max_steps", 2, "--max_held_out_rows", 4]
    cli("train", RECIPES / "global_wheat.yaml", *flags, "--max_rows_per_domain", 6)
    stored = read_json("runs/global_wheat/results.json")
    assert list(stored["final"]["test"]) == ["session_30", "session_31"] and "best validation" in stored["weights"]
    assert "map" in cli("report", "runs").out


def test_detection_resumes_exactly_in_bf16(wilds, detector):
    data = leave_one_domain_out(load_domain_dataset("global_wheat", data_dir=wilds), None, split_column="split")[
        "train"
    ]
    settings = {"output_dir": "run", "save_strategy": "steps", "save_steps": 2, "domains_per_step": 2, "bf16": True}
    settings |= {"gradient_accumulation_steps": 2, "averaging": "swa", "learning_rate": 1e-3}
    whole = trained(detector, data, **settings).model
    (resumed := make_trainer(detector, data, **settings)).train("run/checkpoint-2")
    assert len(data) == 6 * 30 and same_state(resumed.model, whole)


def test_a_malformed_box_is_named_and_never_evaluated(tmp_path):
    table = stand_ins.write_global_wheat(tmp_path) / "globalwheat_v1.1/official_val.csv"
    table.write_text(table.read_text().replace("no_box", "1+1 2 30 30"))
    with pytest.raises(UsageError, match=r"official_val.csv, row 2: BoxesString"):
        load_domain_dataset("global_wheat", data_dir=tmp_path)
    with pytest.raises(UsageError, match=r"holds poverty_v1.1/dhs_metadata.csv"):
        load_domain_dataset("poverty_map", data_dir=tmp_path)
