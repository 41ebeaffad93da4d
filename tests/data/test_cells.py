"""A cell means what its writer meant, or is refused."""

import csv
import json
from pathlib import Path

import datasets
import numpy as np
import pandas as pd
import pytest

from hf_dgsam import load_domain_dataset
from hf_dgsam.errors import UsageError
from hf_dgsam.fitting.schedule import parse_time_limit
from tests import stand_ins
from tests.helpers import read_json

FLAGS = [[1, 1, 0, 0], [0, 0, 1, 0], [0, 1, 0, 1], [0, 0, 0, 0]]
NAMED = [["cat", "sea lion"], ["dog"], ["dog", "sea lion"], []]


def load(labels, **options):
    table = {"text": [f"row {row}" for row in range(len(labels))], "label": labels, "domain": "site"}
    pd.DataFrame(table).to_csv("t.csv", index=False)
    return load_domain_dataset("t.csv", **options)


def label_sets(cells):
    data = load(cells, task="multi_label")
    return [sorted(data.features["label"].feature.names[each] for each in row) for row in data["label"]]


@pytest.mark.parametrize(
    "write",
    [
        str,
        lambda flags: str(np.array(flags)),
        lambda flags: repr(np.array(flags, dtype=np.float32)),
        lambda flags: str(list(np.array(flags))),
        lambda flags: str([bool(each) for each in flags]),
        lambda flags: str(tuple(map(float, flags))),
        lambda flags: f"c({', '.join('TRUE' if each else 'FALSE' for each in flags)})",
        lambda flags: "{" + ",".join(map(str, flags)) + "}",
        lambda flags: "{" + ",".join("ft"[each] for each in flags) + "}",
        lambda flags: "|".join("NY"[each] for each in flags),
        *(lambda flags, mark=mark: mark.join(map(str, flags)) for mark in (",", ";", " ", "|", "")),
    ],
)
def test_a_vector_of_flags(write):
    assert label_sets(list(map(write, FLAGS))) == [["0", "1"], ["2"], ["1", "3"], []]


@pytest.mark.parametrize(
    "write",
    [
        str,
        json.dumps,
        lambda names: str(np.array(names)),
        lambda names: str(set(names)),
        lambda names: json.dumps({"choices": names}) if names[1:] else "".join(names),
        lambda names: json.dumps({name: name in names for name in ("cat", "dog", "sea lion")}),
        lambda names: f"c({json.dumps(names)[1:-1]})" if names else "character(0)",
        lambda names: f"c({json.dumps(names)[1:-1]}, NA)" if names else "c(NA)",
        lambda names: str([*(name.encode() for name in names), None]),
        lambda names: json.dumps(names)[1:-1] if names[1:] else "".join(names) or "-",
        lambda names: "|".join(f"{name}:{int(name in names)}" for name in ("cat", "dog", "sea lion")),
        *(mark.join for mark in ("|", ", ", ";", ";#", "、")),
    ],
)
def test_a_list_of_names(write):
    assert label_sets(list(map(write, NAMED))) == NAMED


def test_numbers_between_commas():
    assert label_sets(["4,27", "4", "27,3"]) == [["27", "4"], ["4"], ["27", "3"]]


@pytest.mark.parametrize(
    "cells",
    [
        *(["[1, 0", "[0, 1]"], ["[0 1 ... 0]", "[1 0 ... 0]"], ["1100", "10", "1"], ["a, b", "c"], ["a|b", "a;b"]),
        *(["[1, 0, nan]", "[nan, 1, 0]"], ["c(1, 3)", "1:3"], ["a|b", "?"], ["a#b", "a", "b"], ["(a)|(b)", "a"]),
    ],
)
def test_an_unclear_cell_is_refused(cells):
    with pytest.raises(UsageError, match="Write a row's labels as"):
        label_sets(cells)


@pytest.mark.parametrize("write", [int, "${:,}".format, "patient {}".format])
def test_amounts_and_identifiers_are_no_classes(write):
    with pytest.raises(UsageError, match=r"(160 different values|more like it).*set task to regression"):
        load([write(1000 + 7 * (row % 160)) for row in range(180)])


@pytest.mark.parametrize("labels", [["TRUE", "FALSE", "NA"], ["cat", "dog", "#REF!"], ["0", "1", "\\N"]])
def test_a_missing_value_is_no_class(labels):
    with pytest.raises(UsageError, match=r"row 4.*remove the row"):
        load(labels)
    assert load(labels, task="classification").features["label"].num_classes == 3


def test_a_target_that_float32_cannot_resolve_is_refused():
    with pytest.raises(UsageError, match="Subtract a constant"):
        load([1.7e9 + row / 2 for row in range(30)])


def test_masks_are_no_class():
    with pytest.raises(UsageError, match="masks in labs cannot be used"):
        load_domain_dataset(stand_ins.write_images(Path("labs"), ("a", "b"), ("images", "masks"), 2))


@pytest.mark.parametrize("limit", ["1 30m", "1h-30m", "1_0m", "1. 5h"])
def test_digits_of_a_time_do_not_run_together(limit):
    with pytest.raises(UsageError, match="time_limit cannot be"):
        parse_time_limit(limit)


def test_predict_and_evaluate_need_no_more_than_they_use(cli, train, models, text_table):
    train("--model_name_or_path", models["text"], "--dataset_name", text_table, "--save_strategy", "no")

    def predictions(source):
        Path("p.jsonl").unlink(missing_ok=True)
        cli("predict", "--model_name_or_path", "run", "--dataset_name", source, "--output", "p.jsonl")
        return [(each["row"], each["score"]) for each in map(json.loads, Path("p.jsonl").read_text().splitlines())]

    texts = ["good", "bad book", "", "fine toy", "poor", "awful film"]
    features = datasets.Features(text=datasets.Value("string"), label=datasets.ClassLabel(names=["no", "yes"]))
    datasets.Dataset.from_dict({"text": texts, "label": [-1] * 6}, features).to_parquet("hidden.parquet")
    expected = predictions("hidden.parquet")
    assert [row for row, _ in expected] == list(range(6))
    with open("quoted.csv", "w", newline="") as file:
        csv.writer(file).writerows([each] for each in ("text", *texts))
    Path("blank.csv").write_text("\n".join(["text", *texts, ""]))
    pd.DataFrame({"text": [each or None for each in texts], "label": ["?", "", *"abcd"]}).to_parquet("null.parquet")
    assert all(predictions(source) == expected for source in ("quoted.csv", "blank.csv", "null.parquet"))

    table = pd.read_csv(text_table)
    table.drop(columns="domain").to_csv("one.csv", index=False)
    for source, output in ((text_table, "four.json"), ("one.csv", "one.json")):
        cli("evaluate", "--model_name_or_path", "run", "--dataset_name", source, "--output", output)
    assert read_json("one.json")["test_all_loss"] == pytest.approx(read_json("four.json")["trained_loss"], rel=1e-5)
