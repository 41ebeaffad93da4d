"""A small ResNet learns three textures at alike sites, and meets a site whose pictures are dim."""

import json
import sys
from pathlib import Path

import datasets
import numpy as np
import onnxruntime
import pandas as pd
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from transformers import pipeline

from hf_dgsam import Predictor, adapt, fit
from hf_dgsam.metrics.site_classes import site_discriminant
from tests.helpers import read_json
from tests.stand_ins import reviews
from tests.tasks.test_contract import write_table

pytestmark = pytest.mark.slow

TEXTURES = {"dots": lambda y, x: (y + x) % 2, "rows": lambda y, x: y % 2, "stripes": lambda y, x: x % 2}
RECIPE = {"method": "erm", "max_steps": 60, "per_domain_batch_size": 12, "learning_rate": 1e-2, "image_size": 32}
RECIPE |= dict.fromkeys(("freeze_batchnorm", "random_color", "random_crop", "random_turns"), False)


def site(folder, name, counts=(40, 40, 40), contrast=1.0, level=128):
    rng, rows = np.random.default_rng(list(name.encode())), []
    for (label, texture), count in zip(TEXTURES.items(), counts, strict=True):
        for row in range(count):
            pixels = 50 * (texture(*np.indices((32, 32)) // 3)[..., None] - 0.5) + rng.normal(0, 30, (32, 32, 3))
            path = Path(folder, f"{name}-{label}-{row}.png").absolute()
            Image.fromarray((level + contrast * pixels).clip(0, 255).astype(np.uint8)).save(path)
            rows.append((str(path), label, name))
    return pd.DataFrame(rows, columns=["image", "label", "domain"]).sample(frac=1, random_state=0, ignore_index=True)


def dim(counts=(40, 40, 40), folder="."):
    return site(folder, "dim", counts, contrast=0.15, level=115)


def accuracy(model, rows):
    return (Predictor.from_pretrained(model).predict(rows[["image"]]).prediction == rows.label).mean()


@pytest.fixture(scope="module")
def model(models, tmp_path_factory):
    folder = tmp_path_factory.mktemp("textures")
    (folder / "recipe.yaml").write_text(json.dumps(RECIPE | {"head_learning_rate": RECIPE["learning_rate"]}))
    rows = pd.concat([*(site(folder, name, (20, 20, 20)) for name in "abc"), dim(folder=folder)])
    fit(
        rows,
        folder / "model",
        "20m",
        models=models["resnet"],
        recipe=folder / "recipe.yaml",
        test_domain="dim",
        use_cpu=True,
    )
    return folder / "model"


def test_a_far_site_gets_a_better_ordinary_model_as_the_fit_foretold(model, cli):
    rows = dim()
    found = adapt(model, rows[["image"]], "adapted")
    assert found["statistics"]["outcome"] == "adapted" and found == read_json("adapted/adapt.json")
    before, after, summary = accuracy(model, rows), accuracy("adapted", rows), read_json(model / "fit.json")
    assert after > max(0.9, before + 0.2)
    assert [summary["held_out"]["dim"], summary["adapted"]["held_out"]["dim"]] == pytest.approx(
        [before, after], abs=0.02
    )

    ours, served = (
        Predictor.from_pretrained("adapted").predict(rows.head(8)),
        pipeline(model="adapted", task="image-classification"),
    )
    assert [each[0]["score"] for each in served(rows.image.head(8).tolist())] == pytest.approx(
        list(ours.score), abs=1e-4
    )
    cli("export", "--model_name_or_path", "adapted")
    pixels = served.image_processor(list(map(Image.open, rows.image.head(8))), return_tensors="np")
    logits = onnxruntime.InferenceSession("model.onnx").run(None, dict(pixels))[0]
    assert torch.tensor(logits).softmax(1).amax(1).tolist() == pytest.approx(list(ours.score), abs=1e-4)


@pytest.mark.parametrize(
    ("rows", "outcome", "reason"),
    [
        (lambda: site(".", "near"), "near", "The site is near"),
        (lambda: site(".", "near", (100, 3, 3)), "near", "mix of classes"),
        (lambda: dim((8, 8, 8)), "few_rows", "24 rows are too few"),
        (lambda: dim((90, 0, 0)), "skewed", "mostly of one class"),
        (lambda: dim((90, 4, 4)), "skewed", "mostly of one class"),
    ],
)
def test_the_guard_leaves_the_model_as_it_is_and_says_why(rows, outcome, reason, model, cli):
    rows()[["image"]].to_csv("rows.csv", index=False)
    printed = cli("adapt", "--model_name_or_path", model, "--dataset_name", "rows.csv", "--output_dir", "adapted").out
    assert reason in " ".join(printed.split()) and read_json("adapted/adapt.json")["statistics"]["outcome"] == outcome
    torch.testing.assert_close(
        *(load_file(Path(each, "model.safetensors")) for each in (model, "adapted")), rtol=0, atol=0
    )


def test_predict_shows_the_class_mix_and_names_adapt_only_at_a_far_site(model, cli):
    for name, rows in {"near": site(".", "near", (60, 20, 0)), "far": dim()}.items():
        rows[["image"]].to_csv("rows.csv", index=False)
        said = cli("predict", "--model_name_or_path", model, "--dataset_name", "rows.csv", "--output", f"{name}.csv")
        assert ("needs no labels" in said.err) == (name == "far")
        share = (pd.read_csv(f"{name}.csv").prediction == "dots").mean()
        assert [
            line for line in said.out.splitlines() if "dots" in line and f"{100 * share:.1f}" in line and "33.3" in line
        ]


def test_chosen_rows_are_labelled_in_place_and_give_both_steps(model, cli, monkeypatch):
    rows = dim((50, 40, 30))
    rows[["image"]].to_csv("rows.csv", index=False)
    cli("predict", "--model_name_or_path", model, "--dataset_name", "rows.csv", "--output", "p.csv", "--to_label", 30)
    table = pd.read_csv("p.csv")
    table["label"] = table.row.map(rows.label).where(table.sampling_weight.notna())
    assert table.label.count() == 30 and table.sampling_weight.sum() == pytest.approx(120, abs=0.1)
    table.to_csv("p.csv", index=False)
    flags = ["--dataset_name", "p.csv", "--output_dir", "adapted", "--metric", "accuracy"]
    monkeypatch.setattr(sys.modules["datasets.utils.tqdm"], "HF_DATASETS_DISABLE_PROGRESS_BARS", None)
    datasets.enable_progress_bars()
    printed = cli("adapt", "--model_name_or_path", model, *flags)
    assert "Recall" in printed.out and "Flattening" not in printed.err
    found, chosen = read_json("adapted/adapt.json"), table.head(30)
    assert (found["statistics"]["outcome"], found["rows"]) == ("adapted", 30)
    assert found["before"] == pytest.approx(
        np.average(chosen.label == chosen.prediction, weights=chosen.sampling_weight), abs=0.02
    )


def test_a_model_without_batchnorm_needs_labels(fitted):
    with pytest.raises(ValueError, match=r"no BatchNorm.*needs labels.*--to_label"):
        adapt(fitted, reviews(["new"])[["text"]], "adapted")
    assert not Path("adapted/model.safetensors").exists()


@pytest.mark.parametrize("task", ["segmentation", "regression", "multi_label"])
def test_other_tasks_take_a_far_sites_statistics(task, train, models):
    write_table(task, "image")
    rows = pd.concat([site(".", name, (16, 16, 16)) for name in "abc"])
    values = {"regression": [0.5, 1.5, 2.5], "multi_label": ["a", "a|b", "b"]}.get(task, ["m0.png", "m5.png", "m9.png"])
    rows.assign(label=rows.label.map(dict(zip(TEXTURES, values, strict=True)))).to_csv("table.csv", index=False)
    recipe = [word for key, value in RECIPE.items() for word in (f"--{key}", value)]
    train("--dataset_name", "table.csv", "--task", task, "--model_name_or_path", models["resnet"], *recipe)
    assert adapt("run", (far := dim())[["image"]], "adapted")["statistics"]["outcome"] == "adapted"
    old, new = (load_file(Path(each, "model.safetensors")) for each in ("run", "adapted"))
    changed = {name.rpartition(".")[2] for name in old if not torch.equal(old[name], new[name])}
    assert (
        changed == {"running_mean", "running_var"}
        and len(Predictor.from_pretrained("adapted").predict(far.head(2))) == 2
    )


def test_with_sure_predictions_the_sites_discriminant_is_scikit_learns():
    rng, labels = np.random.default_rng(0), np.arange(120) % 3
    features = rng.normal(size=(120, 5)) * [1, 2, 1, 3, 1] + 2 * np.eye(5)[labels]
    weights, biases = site_discriminant(features, 1e3 * np.eye(3)[labels])
    expected = (
        LinearDiscriminantAnalysis("lsqr", shrinkage=0.05 / 1.05).fit(features, labels).decision_function(features)
    )
    assert np.diff(features @ weights.T + biases) == pytest.approx(np.diff(expected) / 1.05, abs=1e-6)
    assert site_discriminant(features, 1e3 * np.eye(3)[labels.clip(max=1)]) is None


def test_a_user_who_knows_the_class_mix_overrules_that_guard_alone(model):
    for rows, outcome in ((dim((90, 0, 0)), "adapted"), (site(".", "near"), "near")):
        assert adapt(model, rows[["image"]], outcome, has_all_classes=True)["statistics"]["outcome"] == outcome
