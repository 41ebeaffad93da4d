"""The model that a fit trains all the way through, and what comes from its left-out predictions."""

import shutil
from pathlib import Path

import datasets
import numpy as np
import pytest
import torch
import yaml
from PIL import Image
from scipy.special import log_softmax, softmax
from sklearn.metrics import balanced_accuracy_score, roc_auc_score
from transformers import pipeline

from hf_dgsam import load_domain_dataset
from hf_dgsam.experiments.fit import timed
from hf_dgsam.experiments.fit.problem import look_at
from hf_dgsam.experiments.fit.views import choose_view
from hf_dgsam.tasks import CLASSIFICATION
from tests.experiments.fit.test_fit import noisy_sites, same_weights
from tests.helpers import read_json

RECIPE = {"method": "erm", "max_steps": 40, "per_device_train_batch_size": 12, "learning_rate": 1e-2}


def view_of(draw):
    """For 600 noisy images, on which `draw` marks the class. The features are coarse pixels."""
    torch.manual_seed(0)
    labels, images = torch.arange(600) // 3 % 2, torch.randn(600, 1, 16, 16)
    for image, label in zip(images, labels, strict=True):
        draw(image[0], label)
    return choose_view(lambda view: view(images).flatten(1), labels.float(), CLASSIFICATION, 2, 4, crops=True)


def test_a_small_central_object_with_no_up_gets_a_closer_crop_and_turns():
    def draw(image, label):
        image += (
            2
            * torch.randn(())
            * (torch.arange(16) - 7.5)
            .abs()
            .gt(4)
            .float()
            .outer(torch.ones(16))
            .maximum(torch.ones(16).outer((torch.arange(16) - 7.5).abs().gt(4).float()))
        )
        image[7:9, 7:9] += 2.0 * label

    assert view_of(draw) == {"random_turns": True, "random_flip": True, "center_crop": 0.5}


def test_images_with_an_up_are_not_turned_and_labels_at_the_edge_are_not_cut_off():
    def draw(image, label):
        image[:4] += 2
        image[:2] += label
        image[-2:] += label

    assert view_of(draw) == {"random_turns": False, "random_flip": True}


def test_a_label_that_is_a_direction_forbids_flips_and_turns():
    def draw(image, label):
        image[:, 8 * label : 8 * label + 8] += 1

    chosen = view_of(draw)
    assert not chosen["random_turns"] and not chosen["random_flip"]


def test_the_sample_for_these_choices_has_all_rows_of_a_rare_class():
    labels = (np.arange(200) % 20 == 0).astype(int)
    data = load_domain_dataset(
        datasets.Dataset.from_dict({"text": list(map(str, range(200))), "label": labels, "domain": ["a", "b"] * 100})
    )
    rows = look_at(data, {"seed": 0}, None).balanced(30)
    assert len(set(rows)) == 30 and labels[rows].sum() == 10


def test_a_trained_model_is_delivered_which_pipeline_serves_and_train_repeats(fit, ladder, cli, monkeypatch):
    monkeypatch.setattr(timed, "choose_view", lambda *_: {"center_crop": 0.5, "random_turns": True})
    monkeypatch.setattr(timed, "VIEW_ROWS", (20, 20))
    recipe = RECIPE | {"freeze_batchnorm": False, "random_color": False, "averaging": "swa"}
    steps = ladder(probes={"probe": {"probe_penalty": 1e6}}, training={"image": recipe})
    result = fit(noisy_sites("sites", strength=100), kinds=["resnet"], ladder=steps, test_domain="site3", metric="loss")
    assert result.chosen == "resnet: fine-tuned" and read_json("model/all_results.json")["updates"] == 40
    assert result.estimate["domains"] == result.leaderboard[0]["domains"]
    assert all(each["rows_per_second"] > 0 for each in result.leaderboard)
    assert "central 50% of each side" in Path("model/README.md").read_text()

    files, served = sorted(Path("sites").glob("site3/*/*")), pipeline("image-classification", "model")
    true = [next(each["score"] for each in served(str(path)) if each["label"] == path.parent.name) for path in files]
    assert -np.log(true).mean() == pytest.approx(result.summary["held_out"]["site3"], rel=0.1, abs=1e-3)
    cli("train", "model/recipe.yaml", "--output_dir", "again")
    assert same_weights("model", "again")


@pytest.mark.parametrize(("side", "crop"), [(128, 0.5), (227, None)])
def test_probes_see_the_whole_of_a_large_image(side, crop, fit, ladder, monkeypatch):
    monkeypatch.setattr(timed, "choose_view", lambda *_: {"center_crop": 0.5})
    monkeypatch.setattr(timed, "VIEW_ROWS", (20, 20))
    monkeypatch.setattr("hf_dgsam.experiments.fit.problem._typical_side", lambda *_: side)
    result = fit(kinds=["resnet"], ladder=ladder(training={"image": RECIPE | {"max_steps": 2}}), time_limit=60)
    crops = {each["name"]: each["recipe"].get("center_crop") for each in result.leaderboard}
    assert crops == {"resnet: probe": crop, "resnet: fine-tuned": 0.5}


def test_a_variation_that_is_far_behind_is_dropped_after_one_fold(fit, ladder):
    recipe = RECIPE | {"max_steps": 2, "head_init": "probe", "learning_rate": 1e-6}
    steps = ladder(training={"image": recipe}, variations={"blind": {"head_init": "random"}})
    result = fit(noisy_sites("sites", sites=3, rows=60, strength=100), ladder=steps)
    assert "dropped early" in result.summary["not_tried"]["vit: fine-tuned, blind"]
    assert len(list(Path("model/_fit").glob("*blind/*"))) == 1


def test_the_temperature_and_the_threshold_come_from_left_out_sites_whose_outputs_are_kept(fit, train):
    data = noisy_sites("sites", rows=80, strength=20)
    for path in data.glob("*/b/*[1357].png"):
        path.unlink()
    estimate = fit(data, positive_class="b").estimate
    with np.load("model/left_out_outputs.npz") as file:
        logits, labels, sites = file["logits"], file["labels"][:, 0].astype(int), file["domains"]
    margins = logits[:, 1] - logits[:, 0]
    own = {site: roc_auc_score(labels[sites == site], margins[sites == site]) for site in set(sites)}
    assert own == pytest.approx(estimate["domains"])

    recipe, grid = yaml.safe_load(Path("model/recipe.yaml").read_text()), np.geomspace(0.05, 20, 2000)
    losses = [-log_softmax(logits / each, axis=1)[np.arange(len(labels)), labels].mean() for each in grid]
    assert recipe["temperature"] == pytest.approx(grid[np.argmin(losses)], rel=0.01) != 1
    scores = softmax(logits / recipe["temperature"], axis=1)[:, 1]
    threshold = read_json("model/config.json")["thresholds_in_bias"]["b"]
    best = max(balanced_accuracy_score(labels, scores >= each) for each in scores)
    assert balanced_accuracy_score(labels, scores > threshold) == pytest.approx(best)
    assert read_json("model/fit.json")["rows"]["refit"] == len(labels)

    train("--output_dir", "model", "--overwrite_output_dir")
    assert not Path("model/left_out_outputs.npz").exists()


def test_files_are_decoded_once_within_a_fit_and_afresh_in_the_next(fit, ladder, monkeypatch):
    from hf_dgsam.modalities.pixels import decoded

    read, paths = decoded.read_image, []
    monkeypatch.setattr(decoded, "read_image", lambda cell, cut: paths.append(cell["path"]) or read(cell, cut))
    data = noisy_sites("sites", rows=6)
    fit(data)
    assert len(paths) < 2 * 24 and len(set(paths)) == 24
    Image.new("RGB", (32, 32)).save(paths[0])
    shutil.rmtree("model")
    count = paths.count(paths[0])
    fit(data)
    assert paths.count(paths[0]) > count
