"""A score is of rows that the model has not seen, and the held-out site decides nothing."""

import json
from itertools import combinations
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from hf_dgsam import leave_one_domain_out, load_domain_dataset
from hf_dgsam.tasks import TASKS
from tests import stand_ins
from tests.helpers import read_json
from tests.stand_ins import reviews
from tests.tasks.test_contract import INPUTS, mask, write_table


def assert_apart(splits, key):
    sides = [set(map(key, split)) for split in splits.values()]
    assert all(sides) and not any(first & second for first, second in combinations(sides, 2))


@pytest.mark.parametrize("stratify", [False, True])
@pytest.mark.parametrize("modality", INPUTS)
def test_copies_stay_on_one_side(modality, stratify):
    write_table("classification", modality)
    rows = [json.loads(line) | {"id": row} for row, line in enumerate(Path("table.jsonl").read_text().splitlines())]
    rows += [rows[0] | {"domain": "site2"}, rows[1] | {"domain": "site0"}]
    Path("table.jsonl").write_text("\n".join(map(json.dumps, 4 * rows)))
    splits = leave_one_domain_out(load_domain_dataset("table.jsonl"), "site2", stratify=stratify)
    assert_apart(splits, lambda row: row["id"])


@pytest.mark.parametrize("column", ["patient_id", "Patient ID", "patient", "subject_id"])
def test_a_patients_column_gives_the_groups(column):
    frame = reviews("abc").assign(**{column: np.arange(180) // 6})
    assert_apart(leave_one_domain_out(load_domain_dataset(frame), "c"), lambda row: row[column])


def test_a_level_of_folders_below_the_class_gives_the_groups():
    for path in list(stand_ins.write_images(Path("scans"), count=20).rglob("*.png")):
        (folder := path.parent / f"{path.parts[1]}-{path.parts[2]}-{int(path.stem) // 4}").mkdir(exist_ok=True)
        path.rename(folder / path.name)
    assert_apart(leave_one_domain_out(load_domain_dataset("scans"), "sketch"), lambda row: Path(row["path"]).parent)


def test_a_sites_test_folder_never_trains():
    for path in list(stand_ins.write_images(Path("scans"), count=10).rglob("*.png")):
        folder = path.parent.parent / ("test" if int(path.stem) > 6 else "train") / path.parent.name
        folder.mkdir(parents=True, exist_ok=True)
        path.rename(folder / path.name)
    splits = leave_one_domain_out(load_domain_dataset("scans"), "sketch")
    sources = [*splits["train"]["path"], *splits["validation"]["path"]]
    assert len(sources) == 3 * 3 * 7 and not [path for path in sources if "/test/" in path]


@pytest.mark.parametrize(
    ("task", "modality", "label"),
    [
        ("classification", "text", "novel"),
        ("multi_label", "text", "a|novel"),
        ("token_classification", "text", ["B-novel", "O", "O", "O"]),
        ("detection", "image", {"bbox": [[1, 2, 8, 9]], "category": ["novel"]}),
        ("segmentation", "image", "novel.png"),
    ],
)
def test_a_class_of_the_held_out_site_alone_is_no_output(task, modality, label):
    write_table(task, modality)
    Image.fromarray(np.asarray(Image.open(mask(0))) + 1).save("novel.png")

    def outputs(table):
        return TASKS[task].output_names(leave_one_domain_out(load_domain_dataset(table, task=task), "site2")["train"])

    rows = list(map(json.loads, Path("table.jsonl").read_text().splitlines()))
    rows[2]["label"] = label
    Path("other.jsonl").write_text("\n".join(map(json.dumps, rows)))
    assert outputs("other.jsonl") == outputs("table.jsonl") != []


@pytest.mark.slow
def test_a_fits_folds_do_not_score_copies_of_their_training_rows(fit_probe):
    rng, frame = np.random.default_rng(0), reviews("abc", 24)
    frame["label"] = rng.permutation(frame.label)
    shared = frame.head(10)
    copies = [shared.assign(domain=site) for site in "abc" for _ in range(8)]
    assert fit_probe(pd.concat([frame, *copies]), metric="accuracy").estimate["mean"] < 0.7


def test_copies_among_the_labelled_rows_show_no_gain(probe, cli):
    probe(reviews("abc"))
    rows = reviews(["new"], 12, seed=3).assign(label=["sick", "healthy"] * 6)
    rows.loc[rows.index.repeat(8)].to_csv("rows.csv", index=False)
    cli("adapt", "--model_name_or_path", "run", "--dataset_name", "rows.csv", "--output_dir", "adapted")
    assert read_json("adapted/adapt.json")["after"] < 0.8


def test_adapt_scores_no_row_that_the_model_has_learnt_from_and_its_sets_stay_at_its_site(probe, cli):
    probe(reviews("abc"))
    reviews(["new"], seed=1).to_csv("new.csv", index=False)
    reviews(["next"], seed=2).to_csv("next.csv", index=False)

    def run(command, model, table, *flags, status=2):
        return cli(command, "--model_name_or_path", model, "--dataset_name", table, *flags, status=status).err

    assert "trained on a, b, c" in run("adapt", "run", "train.csv", "--output_dir", "once")
    run("adapt", "run", "new.csv", "--output_dir", "once", status=0)
    assert "already learnt" in run("adapt", "once", "new.csv", "--output_dir", "twice")
    assert "calibrated for new" in run("predict", "once", "next.csv", "--coverage", 0.9)
    run("predict", "once", "new.csv", "--coverage", 0.9, status=0)


@pytest.mark.parametrize(("rows", "flags"), [(64, []), (60, ["--seed", 1]), (60, ["--stratify"])])
def test_further_training_never_validates_on_the_bases_training_rows(rows, flags, probe):
    probe(reviews("abc", 60))
    further = ["--model_name_or_path", "run", *flags]
    assert "would now validate" in probe(reviews("abc", rows), *further, output_dir="further", status=2).err
    probe(reviews("abc", rows), *further, "--validation_fraction", 0, output_dir="further")


def test_a_base_from_the_hub_is_not_tested_at_its_own_sites(probe, monkeypatch):
    probe(reviews("abc"))
    monkeypatch.setattr("hf_dgsam.reports.description.hf_hub_download", lambda model, name: f"run/{name}")
    refusal = probe(
        reviews("abc"), "--model_name_or_path", "someone/run", "--test_domain", "a", output_dir="x", status=2
    )
    assert "trained on a" in refusal.err


def test_evaluate_and_compare_count_only_unseen_rows_in_their_headline(probe, cli):
    frame = reviews("abc", noise=0.3)
    frame = pd.concat([frame, frame.head(20).assign(domain="c")])
    probe(frame, "--test_domain", "c")
    probe(frame, "--test_domain", "c", "--probe_penalty", 100, output_dir="firm")
    data = ["--model_name_or_path", "run", "--dataset_name", "train.csv"]
    cli("evaluate", *data, "--output", "all.json")
    assert read_json("all.json")["test_loss"] == pytest.approx(read_json("run/all_results.json")["test_loss"], abs=1e-5)
    cli("evaluate", *data, "--domains", "a", "b", "--output", "sources.json")
    assert read_json("sources.json").keys() & {"test_accuracy", "trained_accuracy"} == {"trained_accuracy"}
    cli("compare", "run", "firm", *data[2:], "--output", "c.json")
    assert read_json("c.json")["mean"]["difference"] == read_json("c.json")["domains"]["c"]["difference"]
