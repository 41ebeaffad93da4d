"""A folder holds one run, its files agree, and nothing of the user's is replaced."""

import itertools
import os
from pathlib import Path

import pytest
import torch
from PIL import Image
from safetensors.torch import load_file
from torch.testing import assert_close
from transformers import TrainerCallback

from hf_dgsam import DGTrainer
from tests import stand_ins
from tests.helpers import Net, make_trainer, read_json, trained

RESUME = ("--resume_from_checkpoint", "true")


def snapshot(folder="run"):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def killed_in(monkeypatch, owner, name, after=0):
    """The command dies at a call of `owner.name`, after some have gone through."""
    real, calls = getattr(owner, name), itertools.count()

    def dying(*args, **kwargs):
        if next(calls) == after:
            raise KeyboardInterrupt
        return real(*args, **kwargs)

    monkeypatch.setattr(owner, name, dying)


def test_a_second_run_into_a_folder_in_use_is_refused(train, monkeypatch):
    real, refusals = DGTrainer.evaluate, []

    def evaluate(trainer, *args, **kwargs):
        if not refusals:
            refusals.append("")
            refusals.append(train("--test_domain", "photo", "--overwrite_output_dir", status=2).err)
        return real(trainer, *args, **kwargs)

    monkeypatch.setattr(DGTrainer, "evaluate", evaluate)
    train("--test_domain", "sketch", "--save_strategy", "no")
    assert "Another run is using run" in refusals[1] and list(read_json("run/results.json")["final"]["test"]) == [
        "sketch"
    ]
    assert not list(Path("run").glob("*.lock"))


def test_two_trainers_cannot_share_a_folder():
    class Intruder(TrainerCallback):
        def on_step_end(self, *args, **kwargs):
            trained(output_dir="run")

    with pytest.raises(ValueError, match="Another run is using"):
        trained(output_dir="run", max_steps=1, trainer={"callbacks": [Intruder()]})
    assert trained(output_dir="run").state.global_step == 3


@pytest.mark.parametrize("flags", [(), ("--overwrite_output_dir",), RESUME])
@pytest.mark.parametrize(
    "name",
    [
        "config.json",
        "preprocessor_config.json",
        "model.safetensors",
        "results.json",
        "all_results.json",
        "checkpoint-3/notes.txt",
    ],
)
def test_a_file_of_the_users_is_never_replaced(name, flags, train):
    Path("run", name).parent.mkdir(parents=True)
    Path("run", name).write_text('{"mine": 1}')
    train(*flags, status=0 if flags == RESUME and "/" in name else 2)
    assert [content for content in snapshot().values() if content == b'{"mine": 1}']


def test_a_file_that_the_user_has_changed_is_theirs(train):
    train()
    with open("run/README.md", "a") as card:
        card.write("My notes.")
    before = snapshot()
    assert "your run/README.md" in train("--overwrite_output_dir", status=2).err and snapshot() == before


def test_a_script_may_save_more_into_its_folder_and_run_again(models, image_splits):
    for _ in range(2):
        trainer = make_trainer(models["vit"], image_splits["train"], output_dir="run", overwrite_output_dir=True)
        trainer.save_metrics("train", trainer.train().metrics)
        trainer.save_model()
        trainer.processing_class.save_pretrained("run")
    assert "train_loss" in read_json("run/all_results.json")


def test_no_file_of_an_earlier_kind_of_model_stays(train, models, text_table):
    train("--lora_r", 2, "--merge_adapter", "false")
    train("--overwrite_output_dir", "--model_name_or_path", models["text"], "--dataset_name", text_table)
    assert not [path for path in Path("run").iterdir() if path.name.startswith(("adapter", "preprocessor"))]


def test_an_extended_run_that_is_killed_leaves_scores_and_weights_that_agree(train, monkeypatch):
    train("--test_domain", "photo", *RESUME)
    before = {path: content for path, content in snapshot().items() if len(path.parts) == 2}
    with monkeypatch.context() as patch:
        killed_in(patch, DGTrainer, "evaluate")
        train("--test_domain", "photo", *RESUME, "--max_steps", 5, status=130)
    assert before.items() <= snapshot().items()


@pytest.mark.parametrize("moved", range(6))
def test_a_kill_while_files_are_moved_in_leaves_no_old_score_beside_new_weights(moved, train, monkeypatch):
    train("--test_domain", "photo", *RESUME)
    old, real, moves = snapshot(), os.replace, itertools.count()

    def replace(source, target):
        if Path(source).parent != Path(target).parent and next(moves) == moved:
            raise KeyboardInterrupt
        real(source, target)

    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", replace)
        train("--test_domain", "photo", *RESUME, "--max_steps", 5, status=130)
    is_old = {path.name: content == old.get(path) for path, content in snapshot().items() if len(path.parts) == 2}
    assert all(
        is_old.get(name, is_old["model.safetensors"]) == is_old["model.safetensors"]
        for name in ("results.json", "all_results.json", "README.md")
    )
    train("--test_domain", "photo", *RESUME, "--max_steps", 5)
    assert read_json("run/results.json")["updates"] == 5


@pytest.mark.parametrize("when", ["scoring", "moving"])
def test_a_run_without_checkpoints_that_is_killed_at_its_end_starts_again(when, train, monkeypatch):
    train("--save_strategy", "no", "--output_dir", "unbroken")
    if when == "scoring":
        with monkeypatch.context() as patch:
            killed_in(patch, DGTrainer, "evaluate")
            train("--save_strategy", "no", status=130)
    else:
        train("--save_strategy", "no")
        Path("run/results.json").unlink()
    train("--save_strategy", "no", *RESUME)
    assert_close(load_file("run/model.safetensors"), load_file("unbroken/model.safetensors"), rtol=0, atol=0)


def test_saving_other_weights_takes_the_old_scores_away(train, models, image_splits):
    train()
    trained(models["vit"], image_splits["train"]).save_model("run")
    assert not Path("run/results.json").exists() and not Path("run/README.md").exists()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"bf16": True}, "precision was 'no' and is now 'bf16'"),
        ({"optim_args": "a=1"}, "optim_args was None"),
        ({"metric_for_best_model": "loss"}, "metric_for_best_model was None"),
    ],
)
def test_resuming_with_other_arithmetic_is_refused(change, message):
    saving = {"output_dir": "run", "save_strategy": "steps", "save_steps": 2}
    trained(Net(dtype=torch.float32), **saving)
    with pytest.raises(ValueError, match=message):
        make_trainer(Net(dtype=torch.float32), **saving, **change).train(True)


def test_the_launchers_precision_is_recorded(train, monkeypatch):
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "bf16")
    train()
    assert (
        read_json("run/results.json")["recipe"]["bf16"] is True and "bf16: true" in Path("run/recipe.yaml").read_text()
    )
    assert "scored in mixed precision" in Path("run/README.md").read_text()


@pytest.mark.parametrize("command", ["evaluate", "report", "plot", "inspect", "sharpness"])
def test_other_commands_replace_only_what_they_wrote(command, train, cli, image_folder):
    train("--test_domain", "photo")
    model = ["--model_name_or_path", "run", "--dataset_name", image_folder]
    quick = ["--max_rows", 1, "--probes", 1, "--lanczos_steps", 1, "--ascent_steps", 1]
    name, words = {
        "evaluate": ("out.json", ["evaluate", *model, "--output", "out.json"]),
        "report": ("out.md", ["report", "run", "--output", "out.md"]),
        "plot": ("out.png", ["report", "run", "--plot", "out.png"]),
        "inspect": ("contact_sheet.png", ["inspect", image_folder]),
        "sharpness": ("sharpness.json", ["sharpness", *model, *quick, "--output_dir", "."]),
    }[command]
    cli(*words)
    cli(*words)
    Path(name).write_text("mine")
    assert "Delete it" in cli(*words, status=2).err and Path(name).read_text() == "mine"


def test_a_scripts_old_scores_and_card_go_with_its_old_weights():
    first = trained(output_dir="run")
    first.save_metrics("test", {"accuracy": 1.0})
    first.create_model_card()
    first.save_model()
    assert Path("run/test_results.json").exists() and Path("run/README.md").exists()
    trained(max_steps=5).save_model("run")
    assert [path.name for path in Path("run").glob("[!.]*")] == ["model.safetensors"]


def test_a_script_may_overwrite_what_it_saved_by_itself(models, image_splits):
    for steps in (1, 2):
        trainer = trained(
            models["vit"], image_splits["train"], output_dir="run", overwrite_output_dir=True, max_steps=steps
        )
        assert not Path("run/model.safetensors").exists()
        trainer.model.save_pretrained("run")


def test_a_copied_recipe_is_the_users(train, cli):
    train()
    Path("new").mkdir()
    Path("new/recipe.yaml").write_text(Path("run/recipe.yaml").read_text() + "# my idea\n")
    assert "your new/recipe.yaml" in cli("train", "new/recipe.yaml", "--output_dir", "new", status=2).err


def test_any_changed_image_is_noticed_on_resume(train):
    stand_ins.write_images(Path("data"), count=20)
    train("--dataset_name", "data", "--validation_fraction", 0)
    Image.new("RGB", (9, 9)).save("data/art_painting/dog/1.png")  # which the fingerprint does not sample
    assert "images or texts was" in train("--dataset_name", "data", "--validation_fraction", 0, *RESUME, status=2).err
