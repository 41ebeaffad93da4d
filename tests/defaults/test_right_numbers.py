"""A number is right, or it is not given."""

import re
from pathlib import Path
from statistics import stdev

import pandas as pd
import pytest
import soundfile
import torch
from PIL import Image
from transformers import AutoImageProcessor, AutoModelForImageClassification, TrainerCallback

from tests import stand_ins
from tests.helpers import read_json, trained
from tests.stand_ins import reviews
from tests.tasks.test_contract import write_table


@pytest.mark.parametrize("command", ["fit", "train"])
def test_the_sensitivity_is_that_of_the_rare_class(command, screening, fit_probe, probe, predict):
    if command == "fit":
        fit_probe(screening, min_sensitivity=0.9)
    else:
        probe(screening, "--min_sensitivity", 0.9, output_dir="model")
    assert (predict("model", screening[screening.label == "cancer"]).prediction == "cancer").mean() > 0.8


def test_with_no_rare_class_the_sensitivity_asks_for_the_positive_one(probe):
    frame = reviews("abc")
    frame["label"] = frame.label.map({"sick": "cancer", "healthy": "healthy"})
    assert "positive_class" in probe(frame, "--min_sensitivity", 0.9, status=2).err


def test_sets_from_source_validation_are_refused_at_a_new_site(probe, cli, predict):
    probe(reviews("abc"))
    assert "prediction_set" in predict("run", reviews("a", seed=1), "--coverage", 0.9)
    for rows in (reviews(["new"]), reviews("a").drop(columns="domain")):
        rows.to_csv("new.csv", index=False)
        data = ["--model_name_or_path", "run", "--dataset_name", "new.csv", "--output", "p.csv"]
        assert re.search("fit.*adapt|adapt.*fit", cli("predict", *data, "--coverage", 0.9, status=2).err, re.S)


def test_a_long_text_says_that_it_was_cut_and_a_blank_one_gets_no_prediction(probe, predict):
    probe(reviews("abc"), "--max_length", 10)
    found = predict("run", pd.DataFrame({"text": ["good book", "good " * 8, "good " * 9, " "], "id": range(4)}))
    assert found.truncated.tolist()[:3] == [False, False, True] and found.prediction.isna().tolist() == [0, 0, 0, 1]


def test_a_long_recording_says_that_it_was_cut(train, predict):
    write_table("classification", "audio")
    train("--dataset_name", "table.jsonl", "--model_name_or_path", stand_ins.save_listener("base"))
    soundfile.write("long.wav", stand_ins.tone(300, 40), 16_000)
    assert predict("run", pd.DataFrame({"audio": ["0.wav", "long.wav"]})).truncated.tolist() == [False, True]


def test_a_report_gives_the_usual_standard_error(probe, cli):
    for seed in (0, 1):
        probe(reviews("abc", noise=0.3), "--test_domain", "c", "--seed", seed, output_dir=f"runs/{seed}")
    scores = [100 * read_json(f"runs/{seed}/all_results.json")["test_accuracy"] for seed in (0, 1)]
    assert stdev(scores) and f"± {stdev(scores) / 2**0.5:.1f}" in cli("report", "runs", "--format", "markdown").out


def test_a_soup_of_different_random_heads_is_refused(train, cli):
    for seed in (0, 1):
        train("--seed", seed, "--output_dir", f"run{seed}")
    assert "head_init" in cli("soup", "run0", "run1", "--output_dir", "soup", status=2).err


def test_a_soup_takes_batchnorms_statistics_again(train, cli, models, image_folder):
    for rate in (0.001, 0.3):
        flags = ["--freeze_batchnorm", "false", "--validation_fraction", 0, "--learning_rate", rate]
        train("--model_name_or_path", models["resnet"], *flags, "--output_dir", rate)
    cli("soup", 0.001, 0.3, "--output_dir", "soup")
    stem = AutoModelForImageClassification.from_pretrained("soup").resnet.embedder.embedder
    pixels = AutoImageProcessor.from_pretrained("soup")(list(map(Image.open, image_folder.rglob("*.png"))))
    outputs = stem.convolution(torch.stack(list(map(torch.as_tensor, pixels.pixel_values))))
    torch.testing.assert_close(stem.normalization.running_var, outputs.var(dim=(0, 2, 3)), rtol=0.05, atol=0)


def test_a_run_that_ends_before_averaging_starts_claims_none():
    class Stop(TrainerCallback):
        def on_step_end(self, args, state, control, **kwargs):
            control.should_training_stop = True

    trainer = trained(trainer={"callbacks": [Stop()]}, averaging="swa", max_steps=20, output_dir="run")
    trainer.create_model_card()
    assert "with SWA" not in (card := Path("run/README.md").read_text()) and "- swa" not in card


def test_the_predicted_mix_of_classes_is_of_the_rows_that_have_a_prediction(probe, cli):
    probe(reviews("abc"))
    pd.DataFrame({"text": ["bad bad awful", " "], "id": [0, 1]}).to_csv("rows.csv", index=False)
    assert "100.0" in cli("predict", "--model_name_or_path", "run", "--dataset_name", "rows.csv").out
