"""No score without meaning."""

import math
import shutil
from pathlib import Path
from statistics import fmean

import datasets
import pytest
import torch
from PIL import Image
from sklearn.metrics import roc_auc_score
from transformers import EarlyStoppingCallback

from hf_dgsam import leave_one_domain_out, load_domain_dataset
from tests.helpers import make_trainer, read_json, trained, vector_data


@pytest.mark.parametrize("flags", [["--test_domain", "photo"], ["--validation_fraction", 0]])
def test_a_last_update_that_ruins_the_model_gives_no_result(flags, train):
    assert (
        "no finite output" in train("--max_steps", 1, "--learning_rate", 1e30, "--method", "erm", *flags, status=2).err
    )
    assert not Path("run/results.json").exists() and not Path("run/model.safetensors").exists()


@pytest.mark.parametrize("command", ["evaluate", "predict"])
def test_a_saved_model_with_nan_outputs_is_not_used(command, cli, models, image_folder, image_splits):
    trainer = make_trainer(models["vit"], image_splits["train"])
    trainer.model.classifier.bias.data[1] = torch.nan
    trainer.save_model("broken")
    assert (
        "no finite output"
        in cli(command, "--model_name_or_path", "broken", "--dataset_name", image_folder, status=2).err
    )
    assert not Path("predictions.csv").exists()


def test_one_bad_row_leaves_its_domain_without_an_accuracy(caplog):
    rows = list(vector_data())
    rows[0]["x"] = [math.nan] * 4
    metrics = make_trainer().evaluate(rows)
    assert math.isnan(metrics[f"eval_{rows[0]['domain']}_accuracy"]) and math.isnan(metrics["eval_accuracy"])
    assert "not finite for some rows" in caplog.text


@pytest.mark.parametrize("warns", [True, False])
def test_a_model_that_only_guesses_is_called_so(warns, train):
    erasing = ["--optim", "sgd", "--learning_rate", 1, "--weight_decay", 1, "--lr_scheduler_type", "constant"]
    flags = [*erasing, "--max_grad_norm", 1e-30] if warns else ["--learning_rate", 0.01]
    err = train(*flags, "--max_steps", 30, "--method", "erm").err
    told = [err, str(read_json("run/results.json").get("warnings")), Path("run/README.md").read_text()]
    assert ["no better than guessing" in text for text in told] == [warns] * 3


@pytest.mark.parametrize("checked", ["true", "false"])
def test_leaks_and_unseen_classes_are_warned_of_and_recorded(checked, train, image_folder):
    shutil.copytree(image_folder, "data")
    shutil.copy("data/cartoon/dog/0.png", "data/photo/dog/copy.png")
    Path("data/photo/wolf").mkdir()
    Image.new("RGB", (9, 9)).save("data/photo/wolf/0.png")
    err = train("--dataset_name", "data", "--test_domain", "photo", "--check_images", checked).err
    for text in (err, str(read_json("run/results.json")["warnings"])):
        assert "1 held-out rows are of a class with no training row" in text
    assert "No source domain has wolf" in err and "1 held-out rows are not scored" in err


def test_clean_data_gets_no_warning_and_copied_text_does(image_folder, caplog):
    leave_one_domain_out(load_domain_dataset(image_folder), "photo", stratify=True)
    assert not [record for record in caplog.records if record.levelname == "WARNING"]
    leave_one_domain_out(
        datasets.Dataset.from_dict({"text": ["same"] * 10, "domain": ["a"] * 10}), None, independent_rows=True
    )
    assert "2 of the 2 validation rows have a copy" in caplog.text


def test_spellings_of_one_group_stay_on_one_side():
    patients = [spelling.format(number) for number in range(25) for spelling in ("P{}", "p{}", "P{} ")]
    splits = leave_one_domain_out(
        datasets.Dataset.from_dict({"patient": patients, "domain": ["a"] * 75}), None, group_column="patient"
    )
    train, validation = ({name.strip().lower() for name in splits[side]["patient"]} for side in ("train", "validation"))
    assert len(validation) == 5 and not train & validation


def test_held_out_rows_cannot_validate_in_any_disguise():
    data = vector_data()
    splits = leave_one_domain_out(data, "d2")
    trainer, mixed = (
        make_trainer(data=splits["train"]),
        datasets.concatenate_datasets([splits["validation"], splits["test"]]),
    )
    for disguise in (mixed, data, {"all": data}, list(data), splits["test"].remove_columns("domain")):
        with pytest.raises(ValueError, match="held-out"):
            trainer.evaluate(disguise)


def test_a_domain_that_trained_after_all_is_not_on_the_card_as_held_out():
    splits = leave_one_domain_out(vector_data(), "d2")
    trained(data=datasets.concatenate_datasets([splits["train"], splits["test"]]), output_dir="run").create_model_card()
    assert "d2 held out" not in Path("run/README.md").read_text()


@pytest.mark.parametrize(
    "settings",
    [
        {"max_length": 9},
        {"random_flip": False},
        {"image_size": 64},
        {"merge_adapter": False},
        {"warmup_steps": 2},
        {"eval_steps": 2},
        {"num_train_epochs": 9},
        {"per_device_train_batch_size": 30},
        {"adam_beta1": 0.5},
        {"freeze_batchnorm": True},
        {"dataloader_drop_last": True},
    ],
    ids=str,
)
def test_a_setting_without_effect_gets_a_notice(settings, caplog):
    make_trainer()
    assert "no effect" not in caplog.text
    make_trainer(**settings)
    assert f"{next(iter(settings))} has no effect" in caplog.text


def test_a_recipe_field_without_effect_gets_a_notice_and_a_saved_recipe_none(train, cli):
    assert "hub_model_id has no effect" in train("--hub_model_id", "a/b", "--output_dir", "other").err
    train("--test_domain", "photo")
    assert "no effect" not in cli("train", "run/recipe.yaml", "--output_dir", "again").err


def auroc(prediction):
    positive = prediction.label_ids == 0
    return {"auroc": roc_auc_score(positive, prediction.predictions[:, 0]) if positive.any() else math.nan}


def test_a_domain_that_cannot_define_a_metric_is_left_out(caplog):
    validation = vector_data(seed=1).filter(lambda row: row["domain"] != "d1" or row["label"] != 0)
    extra = {"eval_dataset": validation, "compute_metrics": auroc, "callbacks": [EarlyStoppingCallback(2)]}
    best = {
        "eval_strategy": "steps",
        "eval_steps": 1,
        "save_strategy": "steps",
        "save_steps": 1,
        "load_best_model_at_end": True,
    }
    trainer = trained(trainer=extra, metric_for_best_model="eval_worst_auroc", **best)
    metrics = trainer.evaluate()
    defined = [metrics["eval_d0_auroc"], metrics["eval_d2_auroc"]]
    assert (metrics["eval_auroc"], metrics["eval_worst_auroc"]) == (fmean(defined), min(defined))
    assert trainer.state.best_model_checkpoint and caplog.text.count("auroc is undefined in d1") == 1


@pytest.mark.parametrize(
    ("name", "settings", "worst"),
    [
        ("rows", {}, 9),
        ("mae", {}, 17),
        ("rows", {"metric_for_best_model": "worst_rows", "greater_is_better": False}, 17),
    ],
)
def test_the_worst_value_of_a_users_metric_follows_its_direction(name, settings, worst):
    trainer = make_trainer(
        trainer={"compute_metrics": lambda prediction: {name: len(prediction.label_ids)}}, **settings
    )
    assert trainer.evaluate(vector_data())[f"eval_worst_{name}"] == worst
