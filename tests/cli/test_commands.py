import csv
import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from tests import stand_ins


def results(folder="run"):
    return json.loads(Path(folder, "all_results.json").read_text())


def test_help_does_not_import_torch():
    script = """
import contextlib, runpy, sys
for command in ([], ["demo"], ["train"], ["evaluate"], ["predict"], ["inspect"], ["sweep"], ["report"], ["sharpness"]):
    sys.argv = ["hf-dgsam", *command, "--help"]
    with contextlib.suppress(SystemExit):
        runpy.run_module("hf_dgsam", run_name="__main__")
assert "torch" not in sys.modules
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert done.stdout.count("usage: hf-dgsam") == 9 and "--per_domain_batch_size" in done.stdout


def test_train_prints_its_plan_and_leaves_a_run_that_evaluates_alike(train, cli, image_folder):
    out = train("--test_domain", "Art Painting", "--averaging", "swa").out
    assert "36 rows (cartoon 12, photo 12, sketch 12)" in out and "15 rows (art_painting 15)" in out
    assert out.index("Updates") < out.index("held out")
    stored = results()
    assert stored["rows"]["validation"] == {"cartoon": 3, "photo": 3, "sketch": 3}
    assert {"eval_photo_accuracy", "eval_worst_accuracy", "live_eval_accuracy", "test_art_painting_loss"} <= set(stored)
    assert "eval_art_painting_loss" not in stored

    # Without its first class, this copy numbers the others differently.
    shutil.copytree(image_folder, "fewer", ignore=shutil.ignore_patterns("dog"))
    shutil.copytree(image_folder, "dogs", ignore=shutil.ignore_patterns("h*"))
    losses = {}
    for source in ("fewer", "dogs"):
        cli(
            "evaluate",
            "--model_name_or_path",
            "run",
            "--dataset_name",
            source,
            "--domains",
            "art_painting",
            "--output",
            "scores.json",
        )
        losses[source] = json.loads(Path("scores.json").read_text())["test_art_painting_loss"]
    assert (2 * losses["fewer"] + losses["dogs"]) / 3 == pytest.approx(stored["test_art_painting_loss"], rel=1e-3)
    Path("dogs/photo/dog").rename("dogs/photo/wolf")
    assert (
        "no class named wolf" in cli("evaluate", "--model_name_or_path", "run", "--dataset_name", "dogs", status=2).err
    )


def test_flags_override_the_recipe_and_the_resolved_recipe_repeats_the_run(train, cli):
    train("--test_domain", "photo", "sketch", "--objective", "mixup", "--objective_kwargs", '{"alpha": 1}')
    cli("train", "run/recipe.yaml", "--output_dir", "again")
    cli("train", "run/recipe.yaml", "--output_dir=other", "--rho", "0.5")
    weights = [Path(folder, "model.safetensors").read_bytes() for folder in ("run", "again", "other")]
    assert weights[0] == weights[1] != weights[2]
    assert {"test_photo_loss", "test_sketch_loss"} <= set(results())


def test_resume_starts_continues_and_never_overwrites(train):
    flags = ("--resume_from_checkpoint", "true", "--save_steps", 2, "--validation_fraction", 0)
    train(*flags)
    weights = Path("run/model.safetensors").read_bytes()
    assert "holds an earlier run" in train(status=2).err
    assert "already finished" in train(*flags).out
    Path("run/checkpoint-3/trainer_state.json").unlink()
    Path("run/results.json").unlink()
    assert "Resuming from run/checkpoint-2" in train(*flags).err
    assert Path("run/model.safetensors").read_bytes() == weights
    assert len(results()["rows"]["train"]) == 4 and not results()["rows"]["validation"]
    assert "method was 'dgsam'" in train(*flags, "--method", "erm", status=2).err


@pytest.mark.parametrize("merge", ["true", "false"])
def test_lora_from_flags(merge, train, cli, image_folder):
    train("--test_domain", "photo", "--lora_r", 2, "--merge_adapter", merge, "--learning_rate", 0.05)
    assert Path("run/adapter_config.json").exists() == (merge == "false")
    cli("evaluate", "--model_name_or_path", "run", "--dataset_name", image_folder, "--output", "scores.json")
    assert json.loads(Path("scores.json").read_text())["test_photo_loss"] == pytest.approx(
        results()["test_photo_loss"], rel=1e-3
    )


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--test_domain", "foto"], "Did you mean 'photo'? Valid: art_painting, cartoon, photo, sketch"),
        (["--lerning_rate", 1], "Did you mean 'learning_rate'"),
        (["--rho", -1], "rho must be 0 or more"),
        (["--domains_per_step", 9], "there are 4 source domains"),
        (["--lr_scheduler_type", "wavy"], "wavy"),
        (["--eval_strategy", "steps", "--validation_fraction", 0], "no validation rows"),
        (["--model_name_or_path", "./nowhere"], "Could not load the model"),
        (["--learning_rate", 1e30, "--max_grad_norm", 0], "not finite at step"),
        (["--lora_r", 2, "--lora_target_modules", "nothing"], "linear layers"),
        (["--resume_from_checkpoint", "nowhere"], "Cannot resume"),
    ],
)
def test_a_mistake_gives_a_message_and_status_2(flags, message, train):
    assert message in train(*flags, status=2).err


def test_predict_writes_safe_rows_with_or_without_labels(cli, models):
    stand_ins.write_images(Path("data"), ["@a", "b"], ["=cat", "dog"], 5)
    cli(
        "train",
        "--model_name_or_path",
        models["vit"],
        "--dataset_name",
        "data",
        "--output_dir",
        "run",
        "--max_steps",
        2,
        "--test_domain",
        "b",
    )
    cli("predict", "--model_name_or_path", "run", "--dataset_name", "data")
    rows = list(csv.DictReader(Path("predictions.csv").read_text().splitlines()))
    assert [rows[0][key] for key in ("path", "domain", "label")] == ["'@a/=cat/0.png", "'@a", "'=cat"]
    assert np.mean([row["prediction"] == row["label"] for row in rows[10:]]) == results()["test_b_accuracy"]
    assert "exists" in cli("predict", "--model_name_or_path", "run", "--dataset_name", "data", status=2).err

    cli("predict", "--model_name_or_path", "run", "--dataset_name", "data/b/dog", "--output", "loose.jsonl")
    loose = [json.loads(line) for line in Path("loose.jsonl").read_text().splitlines()]
    assert [row["score_dog"] for row in loose] == pytest.approx(
        [float(row["score_dog"]) for row in rows[15:]], abs=1e-5
    )


def test_text_regression_over_dozens_of_domains(cli, models):
    lines = [
        f"this is {word} {stand_ins.WORDS[9 + site % 4]};{value};site {site}"
        for site in range(30)
        for word, value in [("good", "1,5"), ("fine", "0,5"), ("bad", "-1,5")] * 2
    ]
    Path("table.csv").write_text("\n".join(["review;stars;shop", *lines]))
    columns = [
        "--dataset_name",
        "table.csv",
        "--text_column",
        "review",
        "--label_column",
        "stars",
        "--domain_column",
        "shop",
    ]
    settings = ["--domains_per_step", 5, "--per_domain_batch_size", 3, "--max_steps", 90, "--learning_rate", 0.005]
    settings += ["--independent_rows"]  # every shop has the same reviews
    assert (
        "regression"
        in cli(
            "train",
            "--model_name_or_path",
            models["text"],
            *columns,
            *settings,
            "--test_domain",
            "site 7",
            "--output_dir",
            "run",
        ).err
    )
    assert results()["test_site 7_pearson"] > 0.9
    cli("evaluate", "--model_name_or_path", "run", *columns, "--domains", "site 7", "--output", "scores.json")
    assert json.loads(Path("scores.json").read_text())["test_site 7_mse"] == pytest.approx(
        results()["test_mse"], rel=1e-3
    )
    assert "Held-out pearson" in cli("report", "run").out


def test_inspect(cli):
    stand_ins.write_images(Path("data"), ["a"], ["cat"], 6)
    stand_ins.write_images(Path("data"), ["b"], ["dog", "cat"], 1)
    for index in range(1, 6):
        Image.new("RGB", (9, 9), (index, 0, 0)).save(f"data/b/dog/{index}.png")
    Path("data/b/cat/broken.png").write_bytes(b"")
    out = cli("inspect", "data").out
    assert [line.split() for line in out.splitlines() if line.startswith((" cat", " dog"))] == [
        ["cat", "6", "1"],
        ["dog", "0", "6"],
    ]
    assert "b/cat/broken.png: unreadable" in out and "a/cat/0.png (a, cat) = b/dog/0.png (b, dog)" in out
    assert "  a: dog" in out and "removes 83% of the errors" in out
    assert Image.open("contact_sheet.png").width > 500


def test_inspect_finds_no_shortcut_in_balanced_data(cli, text_table):
    out = cli("inspect", text_table).out
    assert "80 rows in 4 domains" in out and "Warning" not in out


def test_demo_reports_what_it_measured(cli):
    printed = cli("demo", "--max_steps", 15).out
    assert f"took no part, its accuracy is {100 * results('runs/demo')['test_accuracy']:.1f}%" in " ".join(
        printed.split()
    )
    assert "95% interval" in printed and Path("runs/demo/model.safetensors").is_file()


@pytest.mark.parametrize("name", ["README.md", "recipe.yaml"])
def test_the_users_own_files_are_not_overwritten(name, train):
    Path("run").mkdir()
    Path("run", name).write_text("mine")
    assert f"would overwrite your run/{name}" in train("--overwrite_output_dir", status=2).err
    assert Path("run", name).read_text() == "mine"


def test_checkpoints_that_cannot_resume_are_not_set_aside(train):
    train("--save_only_model", "--max_steps", 2)
    assert "save_only_model" in train("--resume_from_checkpoint", "true", status=2).err
    assert Path("run/checkpoint-2").is_dir()


def test_a_failed_checkpoint_gives_a_short_message(train, monkeypatch):
    def save(*_):
        raise RuntimeError("[enforce fail at inline_container.cc:672] . unexpected pos 64 vs 0")

    monkeypatch.setattr(torch, "save", save)
    assert re.search(r"error: Could not write to run/checkpoint-3, whose disk has .* MiB free", train(status=2).err)
