"""The manual's task of your own, which is one file outside the package."""

import csv
import json
import runpy
from pathlib import Path

import numpy as np
import pytest
from transformers import pipeline

from hf_dgsam import load_domain_dataset
from hf_dgsam.reports.selection import Criterion
from hf_dgsam.tasks import Classification
from tests.helpers import REPOSITORY, read_json, trained

FILE = REPOSITORY / "examples/counts.py"


pytestmark = pytest.mark.usefixtures("forget")


@pytest.fixture
def counts(text_table):
    with text_table.open() as source, open("counts.csv", "w", newline="") as file:
        rows = [row | {"label": 6 if row["label"] == "positive" else 1} for row in csv.DictReader(source)]
        csv.writer(file).writerows([rows[0], *map(dict.values, rows)])
    return rows


def test_it_trains_scores_and_predicts_from_the_command_line(counts, train, cli, models, forget):
    data = ["--dataset_name", "counts.csv", "--task", FILE]
    flags = ["--test_domain", "toy", "--max_steps", 40, "--learning_rate", 0.02, "--metric_for_best_model", "deviance"]
    flags += ["--method", "erm", "--per_domain_batch_size", 8]
    train(*data, "--model_name_or_path", models["text"], *flags, "--eval_strategy", "steps", "--eval_steps", 20)
    stored = read_json("run/all_results.json")
    assert stored["test_count_error"] < 0.5, "the mean count would be off by 2.5"
    assert stored["eval_worst_deviance"] > stored["eval_deviance"]

    forget()
    assert "'counts' is not built in" in cli("predict", "--model_name_or_path", "run", *data[:2], status=2).err
    cli("evaluate", "--model_name_or_path", "run", *data, "--output", "scores.json", "--html", "page.html")
    cli("predict", "--model_name_or_path", "run", *data, "--output", "p.jsonl")
    predicted = np.array([json.loads(line)["prediction"] for line in Path("p.jsonl").read_text().splitlines()])
    served = pipeline("text-classification", "run", function_to_apply="none")([row["text"] for row in counts])
    np.testing.assert_allclose(predicted, np.exp([each["score"] for each in served]), rtol=1e-4)

    rate, count = predicted[2::4], np.array([row["label"] for row in counts if row["domain"] == "toy"])
    expected = {"deviance": 2 * (count * np.log(count / rate) - count + rate), "loss": rate - count * np.log(rate)}
    for name, values in expected.items():
        found = [read_json("scores.json")[f"test_toy_{name}"], stored[f"test_{name}"]]
        assert found == pytest.approx([values.mean()] * 2, rel=1e-2, abs=1e-5)


def test_a_report_chooses_by_its_metric_without_its_file(counts, train, models, forget):
    train("--dataset_name", "counts.csv", "--task", FILE, "--model_name_or_path", models["text"])
    forget()
    criterion = Criterion.of(read_json("run/results.json")["recipe"])
    assert criterion.score({"deviance": 1, "loss": 2}) > criterion.score({"deviance": 2, "loss": 1})


def test_it_is_an_object_in_python_and_does_not_outlast_other_training(counts, models, text_table):
    data = load_domain_dataset("counts.csv", task=runpy.run_path(str(FILE))["Counts"]())
    (trainer := trained(models["text"], data, method="sdt", max_steps=4)).save_model("counter")
    assert list(trainer.score(data)["toy"]) == ["deviance", "count_error", "loss"]
    reviews = load_domain_dataset(text_table)
    assert "accuracy" in trained("counter", reviews).score(reviews)["toy"]


def test_refusals(counts):
    class Nameless(Classification):
        pass

    Path("negative.csv").write_text("text,label,domain\na,1,x\nb,-2,x")
    Path("empty.py").touch()
    for table, task, message in [
        ("negative.csv", str(FILE), "row 3: a count cannot be negative"),
        ("counts.csv", "empty.py", "must define one subclass of Task"),
        ("counts.csv", "absent.py", "There is no file"),
        ("counts.csv", Nameless(), "a `name` of its own"),
    ]:
        with pytest.raises(ValueError, match=message):
            load_domain_dataset(table, task=task)
