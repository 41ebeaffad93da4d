import shutil
from pathlib import Path

import pytest
from safetensors.torch import load_file
from torch.testing import assert_close

from tests import stand_ins
from tests.helpers import read_json


def weights(folder):
    return load_file(f"{folder}/model.safetensors")


def test_a_uniform_soup_is_the_mean_and_scores_only_what_all_held_out(train, cli, image_folder):
    train("--test_domain", "photo", "sketch", "--output_dir", "a", "--learning_rate", 0.01)
    train("--test_domain", "photo", "--output_dir", "b", "--method", "sdt", "--lora_r", 2, "--learning_rate", 0.01)
    assert "Held out in every run: photo." in cli("soup", "a", "b", "--output_dir", "souped").out
    assert_close(weights("souped"), {name: (tensor + weights("b")[name]) / 2 for name, tensor in weights("a").items()})
    stored = read_json("souped/all_results.json")
    assert (
        "eval_sketch_loss" in stored
        and "test_sketch_loss" not in stored
        and "photo held out" in Path("souped/README.md").read_text()
    )
    cli("evaluate", "--model_name_or_path", "souped", "--dataset_name", image_folder, "--output", "again.json")
    assert read_json("again.json")["test_photo_loss"] == pytest.approx(stored["test_loss"], rel=1e-2)
    assert "holds an earlier run" in cli("soup", "a", "b", "--output_dir", "a", status=2).err


def test_a_greedy_soup_leaves_out_what_hurts_validation(train, cli):
    for name, rate in {"good": 1e-4, "also": 2e-4, "ruined": 3.0}.items():
        train("--test_domain", "photo", "--head_init", "probe", "--output_dir", name, "--learning_rate", rate)
    cli("soup", "ruined", "good", "also", "--greedy", "--output_dir", "souped")
    assert sorted(read_json("souped/all_results.json")["runs"]) == ["also", "good"]
    assert_close(
        weights("souped"), {name: (tensor + weights("also")[name]) / 2 for name, tensor in weights("good").items()}
    )


def test_a_row_that_trained_in_one_run_does_not_validate(train, cli):
    train("--output_dir", "a")
    train("--output_dir", "b", "--validation_fraction", 0)
    assert "No row validates" in cli("soup", "a", "b", "--greedy", "--output_dir", "souped", status=2).err


@pytest.mark.parametrize("difference", ["start", "classes", "input size"])
def test_unlike_runs_are_refused(difference, train, cli, models):
    shutil.copytree(models["vit"], "other")
    stand_ins.vit().save_pretrained("other")
    flags = {
        "start": ["--model_name_or_path", "other"],
        "classes": ["--dataset_name", stand_ins.write_images(Path("pets"), classes="xyz")],
        "input size": ["--image_size", 48],
    }
    train("--output_dir", "a")
    train("--output_dir", "b", *flags[difference])
    assert f"differ in their {difference}" in cli("soup", "a", "b", "--output_dir", "souped", status=2).err
