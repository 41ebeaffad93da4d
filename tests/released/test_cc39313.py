"""What the release at commit cc39313 stored. These tests, and their files, stay for good."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from hf_dgsam import Predictor
from hf_dgsam.reports.store import read_outputs
from tests.helpers import read_json
from tests.released.test_bd72951 import lines
from tests.released.test_format_1 import assert_holds
from tests.released.write_bd72951 import set_times
from tests.released.write_cc39313 import COMPARE, EXPORT, FIT, PREDICT


@pytest.fixture(autouse=True)
def stored_files(own_folder):
    shutil.copytree(Path(__file__).with_name("cc39313"), ".", dirs_exist_ok=True)
    set_times()


@pytest.mark.parametrize("name", ["fit", "adapted"])
def test_a_model_gives_its_releases_predictions_and_sets_and_knows_its_columns(name, cli):
    cli(*PREDICT.split(), name, "--output", "now.jsonl")
    assert_holds(lines("now.jsonl"), lines(f"{name}.jsonl"))
    found = Predictor.from_pretrained(name).predict(pd.read_csv("new.csv").assign(text="a book"))
    assert found.prediction.tolist() == [each["prediction"] for each in lines(f"{name}.jsonl")]


def test_a_finished_fit_is_known_as_finished(cli):
    assert "trainable=none" in cli(*FIT.split(), status=2).err
    upgraded = FIT.replace(" --ladder ladder.yaml", "")
    assert "already finished" in cli(*upgraded.split()).out
    assert "already finished" not in cli(*upgraded.replace("0.9", "0.8").split(), "--trainable", "none").out
    assert read_json("fit/fit.json").keys() >= read_json(Path(__file__).with_name("cc39313") / "fit/fit.json").keys()


def test_a_fits_kept_outputs_are_read():
    stored = read_json("fit/fit.json")["estimate"]
    for site, (logits, labels) in read_outputs(Path("fit/left_out_outputs.npz")).items():
        assert len(logits) == len(labels) == stored["rows"][site] and np.isfinite(logits).all()


def test_a_comparison_is_repeated(cli):
    stored = read_json("comparison.json")
    cli(*COMPARE.split(), "now.json", "--metric", stored["metric"])
    assert_holds(read_json("now.json"), stored)


def test_an_adapted_model_is_replaced_by_a_new_one_whose_record_has_every_key(cli):
    stored = read_json("adapted/adapt.json")
    flags = ["--dataset_name", "new.csv", "--output_dir", "adapted", "--metric", stored["metric"]]
    cli("adapt", "--model_name_or_path", "fit", *flags, "--overwrite_output_dir")
    now = read_json("adapted/adapt.json")
    assert now.keys() >= stored.keys()
    assert_holds(now, {key: stored[key] for key in ("format_version", "before", "rows", "changed")})


def test_an_exports_description_keeps_its_keys(cli):
    cli(*EXPORT.split(), "new.onnx")
    now, stored = read_json("new.onnx.json"), read_json("model.onnx.json")
    assert now.keys() >= stored.keys()
    assert_holds(now, {key: stored[key] for key in ("format_version", "task", "inputs", "classes", "preprocessing")})
