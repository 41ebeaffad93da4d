"""A command that fails, or is refused, has changed nothing."""

import json
import os
import shutil
from pathlib import Path

import pytest

from hf_dgsam.serving.model import SavedModel
from tests.helpers import read_json
from tests.stand_ins import reviews
from tests.tasks.test_contract import write_table

SITES = ["Bath", "Hull", "Leeds"]
SAVED = "--model_name_or_path run --dataset_name train.csv"
SMALL = "--max_rows 2 --probes 2 --lanczos_steps 1 --ascent_steps 1"
TRAIN = "train run/recipe.yaml --output_dir out --overwrite_output_dir"
ADAPT = f"adapt {SAVED} --domains Leeds --output_dir out --overwrite_output_dir"
WRITERS = {
    "predict": (f"predict {SAVED} --output out/p.csv", "p.csv"),
    "evaluate": (f"evaluate {SAVED} --output out/scores.json", "scores.json"),
    "evaluate's page": (f"evaluate {SAVED} --html out/page.html", "page.html"),
    "compare": ("compare run run --dataset_name train.csv --output out/c.json", "c.json"),
    "export": ("export --model_name_or_path run --output out/m.onnx", "m.onnx.json"),
    "inspect": ("inspect pictures --contact_sheet out/sheet.png", "sheet.png"),
    "report": ("report run --output out/report.md", "report.md"),
    "sharpness": (f"sharpness {SAVED} {SMALL} --output_dir out", "sharpness.json"),
    "train": (TRAIN, "README.md"),
    "adapt": (ADAPT, "README.md"),
    "soup": ("soup run twin --output_dir out", "README.md"),
}
"""Each command, and one of the files that it writes."""


def contents(folder="."):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


@pytest.fixture
def model(probe):
    probe(reviews(SITES, 30), "--test_domain", "Leeds")


@pytest.mark.parametrize("name", WRITERS)
def test_a_file_of_the_users_is_never_replaced(name, model, cli, image_folder):
    shutil.copytree("run", "twin")
    Path("pictures").symlink_to(image_folder)
    command, file = WRITERS[name]
    Path("out").mkdir()
    Path("out", file).write_text("my own notes")
    before = contents()
    assert file in cli(*command.split(), status=2).err and contents() == before


@pytest.mark.parametrize("command", [TRAIN, ADAPT], ids=["train", "adapt"])
@pytest.mark.parametrize("fault", ["edited card", "own folder", "bad data"])
def test_a_refused_overwrite_keeps_the_earlier_model(command, fault, model, cli):
    shutil.copytree("run", "out")
    if fault == "bad data":
        Path("train.csv").write_text("text,label,domain\n")
    else:
        Path("out/README.md").write_text(Path("out/README.md").read_text() + "My remarks.")
    if fault == "own folder":
        for name in (".hf_dgsam.json", "recipe.yaml", "results.json"):
            Path("out", name).unlink()
    before = contents("out")
    cli(*command.split(), status=2)
    assert contents("out") == before


@pytest.mark.parametrize("command", [TRAIN, ADAPT], ids=["train", "adapt"])
def test_a_full_disk_keeps_the_earlier_model(command, model, cli, monkeypatch):
    def fail(*args, **kwargs):
        raise OSError(28, "No space left on device")

    shutil.copytree("run", "out")
    before = contents("out")
    monkeypatch.setattr("transformers.PreTrainedModel.save_pretrained", fail)
    cli(*command.split(), status=2)
    assert contents("out") == before


@pytest.mark.parametrize("command", ["predict --dataset_name table.jsonl --output p.csv", "export --output m.onnx"])
def test_a_command_runs_again_after_a_kill(command, train, models, cli, monkeypatch):
    write_table("segmentation", "image")
    train("--dataset_name", "table.jsonl", "--task", "segmentation", "--model_name_or_path", models["resnet"])
    words, replace = [*command.split(), "--model_name_or_path", "run"], os.replace

    def killed_before_the_last_file(source, target):
        if Path(target).absolute() == Path(command.split()[-1]).absolute():
            shutil.copytree(".", "../killed")
            raise KeyboardInterrupt
        replace(source, target)

    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", killed_before_the_last_file)
        cli(*words, status=130)
    shutil.copytree("../killed", ".", dirs_exist_ok=True)  # a kill cleans nothing up
    shutil.rmtree("../killed")
    cli(*words)
    assert Path(command.split()[-1]).stat().st_size


def test_of_two_commands_with_one_output_one_is_refused(model, cli, monkeypatch):
    words, predict = WRITERS["predict"][0].split(), SavedModel.predict

    def beside_another(*args, **kwargs):
        monkeypatch.setattr(SavedModel, "predict", predict)
        assert "Another command" in cli(*words, status=2).err
        return predict(*args, **kwargs)

    monkeypatch.setattr(SavedModel, "predict", beside_another)
    cli(*words)
    assert len(Path("out/p.csv").read_text().splitlines()) == 91


@pytest.mark.slow
def test_a_fit_inside_its_data_folder_continues(fit_probe):
    Path("sites").mkdir()
    for site, rows in reviews(SITES, 30).groupby("domain"):
        rows.drop(columns="domain").to_csv(f"sites/{site}.csv", index=False)
    assert fit_probe("sites", "sites/model").estimate == fit_probe("sites", "sites/model").estimate


@pytest.mark.slow
def test_a_fit_notices_that_its_base_models_preprocessing_has_changed(fit_probe, models, image_folder):
    shutil.copytree(models["vit"], "base")
    fit_probe(image_folder, base="base")
    settings = read_json(path := Path("base/preprocessor_config.json"))
    path.write_text(json.dumps(settings | {"image_mean": [0.1, 0.2, 0.3]}))
    fit_probe(image_folder, base="base")
    assert read_json("model/preprocessor_config.json")["image_mean"] == [0.1, 0.2, 0.3]


def test_another_tables_masks_are_never_replaced(train, models, cli):
    write_table("segmentation", "image")
    train("--dataset_name", "table.jsonl", "--task", "segmentation", "--model_name_or_path", models["resnet"])
    words = ["predict", "--model_name_or_path", "run", "--dataset_name", "table.jsonl", "--output"]
    cli(*words, "p.csv")
    assert "belongs to p.csv" in cli(*words, "p.jsonl", status=2).err
