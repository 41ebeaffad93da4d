"""The held-out rows decide neither the task nor the classes."""

from pathlib import Path

import pandas as pd
import pytest

import hf_dgsam
from tests import stand_ins
from tests.helpers import read_json


@pytest.fixture
def table(text_table):
    def write(names, changed=None):
        rows = pd.read_csv(text_table, dtype=object)
        rows["label"] = [names[row // 4 % len(names)] for row in range(len(rows))]
        rows.loc[3, "label"] = changed or rows.loc[3, "label"]  # a row of the domain "lamp"
        rows.to_csv(path := f"{changed}.csv".replace("|", ""), index=False)
        return path

    return write


@pytest.mark.parametrize(
    ("names", "changed", "flags"),
    [("123", "2.5", []), ("bd", "a", []), (["b", "d", "b|d"], "a|b", ["--task", "multi_label"])],
)
def test_the_model_is_the_same_whatever_a_held_out_label_is(names, changed, flags, table, train, models):
    flags = [*flags, "--model_name_or_path", models["text"], "--test_domain", "lamp", "--save_strategy", "no"]
    train(*flags, "--dataset_name", table(names), "--output_dir", "plain")
    assert "No source domain has" in train(*flags, "--dataset_name", table(names, changed)).err
    assert Path("run/model.safetensors").read_bytes() == Path("plain/model.safetensors").read_bytes()


def test_a_row_of_an_unknown_class_is_a_mistake(table, train, cli, models):
    flags = [
        "--model_name_or_path",
        models["text"],
        "--test_domain",
        "lamp",
        "--dataset_name",
        path := table("bd", "a"),
    ]
    train(*flags, "--per_device_eval_batch_size", 1)
    cli("predict", "--model_name_or_path", "run", "--dataset_name", path, "--domains", "lamp", "--output", "p.csv")
    rows, scores = pd.read_csv("p.csv"), read_json("run/all_results.json")
    assert len(rows) == 20 and scores["test_accuracy"] == (rows["prediction"] == rows["label"]).mean()
    train(*flags, "--output_dir", "twin")
    cli("soup", "run", "twin", "--output_dir", "soup")
    assert read_json("soup/all_results.json")["test_loss"] == pytest.approx(scores["test_loss"], rel=1e-5)


def test_a_folder_of_a_class_that_no_source_has(train):
    root = stand_ins.write_images(Path("data"), ("a", "b"), ("dog", "horse"), 3)
    stand_ins.write_images(root, ("c",), ("cat", "dog"), 2)
    train("--dataset_name", root, "--test_domain", "c")
    assert read_json("run/config.json")["id2label"] == {"0": "dog", "1": "horse"}


def test_a_fit_is_the_same(table, models):
    options = {"models": [models["text"]], "trainable": "none", "test_domain": "lamp", "use_cpu": True}
    plain, changed = (hf_dgsam.fit(table("123", label), str(label), **options) for label in (None, "2.5"))
    assert plain.estimate == changed.estimate
    assert Path("None/model.safetensors").read_bytes() == Path("2.5/model.safetensors").read_bytes()
