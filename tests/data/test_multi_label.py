import csv
import json
from pathlib import Path

import numpy as np
import pytest
import transformers
from sklearn.metrics import f1_score, roc_auc_score

from hf_dgsam import load_domain_dataset
from hf_dgsam.data.tables.columns import named_values
from tests.helpers import read_json

SETS = [["alive", "animal"], ["made"], [], ["alive"]]
NAMES = ["alive", "animal", "made"]


def write_table(cells, header=("label",)):
    with open("rows.csv", "w", newline="") as file:
        csv.writer(file).writerows([["text", "domain", *header], *([f"row {n}", "a", *c] for n, c in enumerate(cells))])
    return "rows.csv"


def write_lines(cells):
    rows = [{"text": f"row {number}", "domain": "a", "label": cell} for number, cell in enumerate(cells)]
    Path("rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return "rows.jsonl"


@pytest.mark.parametrize(
    ("write", "label_column"),
    [
        (lambda: write_table([["|".join(each)] for each in SETS]), "label"),
        (lambda: write_table([[" | ".join(each[::-1]) + "|"] for each in SETS]), "label"),
        (lambda: write_table([[str(each)] for each in SETS]), "label"),
        (lambda: write_lines(SETS), "label"),
        (lambda: write_table([[int(name in each) for name in NAMES] for each in SETS], NAMES), "alive, animal,made"),
        (lambda: write_table([[name in each for name in NAMES] for each in SETS], NAMES), NAMES),
    ],
)
def test_every_way_to_write_several_labels_reads_alike(write, label_column):
    dataset = load_domain_dataset(write(), task="multi_label", label_column=label_column)
    assert named_values(dataset, "label") == ["|".join(each) for each in SETS]


@pytest.mark.parametrize("cell", ["", "-1", "2"])
def test_an_unclear_flag_is_refused_with_its_row(cell):
    with pytest.raises(ValueError, match=r"row 3.*'b'"):
        load_domain_dataset(write_table([[1, 0], [0, cell]], "ab"), task="multi_label", label_column="a,b")


def test_joined_labels_are_one_class_only_if_the_task_says_so():
    with pytest.raises(ValueError, match="set task to multi_label"):
        load_domain_dataset(table := write_table([["animal|alive"], ["made"]]))
    assert load_domain_dataset(table, task="classification").features["label"].names == ["animal|alive", "made"]


@pytest.mark.parametrize("flags", [["--max_steps", 3], ["--head_init", "probe", "--trainable", "none"]])
def test_from_a_table_to_a_pipeline_and_a_page(cli, models, image_folder, flags):
    files = sorted(image_folder.rglob("*.png"))
    rows = [
        [path, path.parts[-3], "|".join(SETS[(n // 5 + (n % 7 == 0)) % 3]), f"note {n}"] for n, path in enumerate(files)
    ]
    with open("tags.csv", "w", newline="") as file:
        csv.writer(file).writerows([["image", "domain", "label", "remark"], *rows])
    data = ["--dataset_name", "tags.csv", "--task", "multi_label"]
    assert "animal" in cli("inspect", *data[1:]).out
    training = ["--model_name_or_path", models["vit"], "--output_dir", "run", "--test_domain", "photo", *flags]
    cli("train", *data, *training, "--per_domain_batch_size", 2, "--stratify", "--calibrate", "--choose_thresholds")

    served = transformers.pipeline("image-classification", "run", top_k=3)
    answers = [{each["label"]: each["score"] for each in answer} for answer in served(list(map(str, files)))]
    scores = np.array([[answer[name] for name in NAMES] for answer in answers])
    thresholds = read_json("run/config.json")["decision_thresholds"]
    predicted = scores > [thresholds[name] for name in NAMES]
    truth = np.array([[name in row[2].split("|") for name in NAMES] for row in rows])
    photo, results = np.array([row[1] == "photo" for row in rows]), read_json("run/all_results.json")
    # The processor's resize may differ by one level in a pixel, which can turn a near tie.
    assert results["test_auroc"] == pytest.approx(roc_auc_score(truth[photo], scores[photo]), abs=0.01)
    assert results["test_micro_f1"] == pytest.approx(f1_score(truth[photo], predicted[photo], average="micro"))
    card = Path("run/README.md").read_text(encoding="utf-8")
    assert "micro_f1" in card and "decision_thresholds" in card

    cli("evaluate", "--model_name_or_path", "run", *data, "--output", "scores.json", "--html", "page.html")
    assert read_json("scores.json")["test_photo_micro_f1"] == pytest.approx(results["test_micro_f1"])
    assert "False alarms" in Path("page.html").read_text(encoding="utf-8")
    cli("predict", "--model_name_or_path", "run", "--dataset_name", "tags.csv", "--output", "out.jsonl")
    lines = [json.loads(line) for line in Path("out.jsonl").read_text().splitlines()]
    assert [line["prediction"] for line in lines] == ["|".join(np.array(NAMES)[each]) for each in predicted]
    assert [(line["remark"], line["label"]) for line in lines] == [(row[3], row[2]) for row in rows]
    assert (
        "has no class named dog"
        in cli("evaluate", "--model_name_or_path", "run", "--dataset_name", image_folder, status=2).err
    )


def test_another_separator_whose_parts_do_not_recur_is_refused():
    with pytest.raises(ValueError, match="'animal; alive' may be one label or several"):
        load_domain_dataset(write_table([["animal; alive"], ["made"]]), task="multi_label")
