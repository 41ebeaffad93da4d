"""A private word is planted wherever a user can put one. Every way to a push runs, and all that it sent is searched."""

import os
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from hf_dgsam import leave_one_domain_out, load_domain_dataset
from tests import stand_ins
from tests.helpers import REPOSITORY, read_json, trained
from tests.stand_ins import reviews

WORD = "zebulon"
PUSH = ["--push_to_hub", "--hub_model_id", "someone/model", "--hub_token", "hf_token"]
SITES = [f"{WORD} {number}" for number in range(3)]
COLUMNS = {f"{role}_column": f"{WORD}_{role}" for role in ("text", "label", "domain", "group")}
TABLE = f"{WORD}_folder/{WORD}_table.csv"
READING = [word for key, value in COLUMNS.items() for word in (f"--{key}", value)]
SHORT = ["--max_steps", 2, "--per_domain_batch_size", 2, "--test_domain", SITES[2]]


@pytest.fixture
def base(models):
    frame = reviews(SITES, 40).assign(group=[f"{WORD}{row // 2}" for row in range(120)])
    Path(TABLE).parent.mkdir()
    frame.assign(text=frame.text + f" {WORD}").add_prefix(f"{WORD}_").to_csv(TABLE, index=False)
    return str(shutil.copytree(models["text"], Path(f"{WORD}_folder/{WORD}_base")))


def assert_private(files):
    assert "README.md" in files
    assert not [name for name, content in files.items() if WORD.encode() in name.encode() + content.lower()]


def by_train(cli, base, *flags):
    data = ["--model_name_or_path", base, "--dataset_name", TABLE, *READING]
    cli("train", *data, *SHORT, "--output_dir", "run", *flags)


def by_fit(cli, base, *flags):
    cli("fit", TABLE, *READING, "--models", base, "--max_steps", 2, "--output_dir", "run", *flags)


def by_adapter(cli, base, *flags):
    by_train(cli, base, "--lora_r", 2, "--merge_adapter", "false", *flags)


def by_pictures(cli, base, *flags):
    folder = stand_ins.write_images(Path(f"{WORD}_pictures"), SITES, count=6)
    for path in list(folder.rglob("*.png")):
        path.rename(path.with_stem(WORD + path.stem))
    stand_ins.resnet().save_pretrained(base := f"{WORD}_resnet")
    cli("train", "--model_name_or_path", base, "--dataset_name", folder, *SHORT, "--output_dir", "run", *flags)


def by_further_training(cli, base, *flags):
    by_train(cli, base, "--hide_domain_names", "--output_dir", "first")
    by_train(cli, "first", *(each for each in flags if each != "--hide_domain_names"))


@pytest.mark.parametrize("way", [by_train, by_fit, by_adapter, by_pictures, by_further_training])
def test_no_name_is_sent_if_names_are_hidden(way, base, cli, hub):
    way(cli, base, "--hide_domain_names", *PUSH)
    assert_private(hub.files)
    assert hub.private and WORD not in str(hub.created)


def test_no_name_is_sent_by_a_script_and_the_model_still_finds_its_columns(base, hub, predict):
    reading = {key: value for key, value in COLUMNS.items() if key != "group_column"}
    splits = leave_one_domain_out(load_domain_dataset(TABLE, **reading), SITES[2], group_column=COLUMNS["group_column"])
    settings = {"hub_model_id": "someone/model", "hub_token": "hf_token", "hide_domain_names": True}
    trainer = trained(base, splits["train"], {"eval_dataset": splits["validation"]}, **settings)
    trainer.evaluate(splits["test"], metric_key_prefix="test")
    trainer.push_to_hub()
    assert_private(hub.files)
    Path("pushed").mkdir()
    for name, content in hub.files.items():
        Path("pushed", name).write_bytes(content)
    assert predict("pushed", pd.read_csv(TABLE).assign(text="a")).score.nunique() > 20


@pytest.mark.parametrize("command", ["soup", "adapt"])
def test_what_is_made_from_a_model_hides_its_names_too(command, base, cli):
    by_train(cli, base, "--hide_domain_names")
    data = ["--model_name_or_path", "run", "--dataset_name", TABLE, *READING, "--domains", SITES[2]]
    cli(command, *(["run", shutil.copytree("run", "twin")] if command == "soup" else data), "--output_dir", "made")
    assert WORD not in Path("made/README.md").read_text() and read_json("made/data_description.json")["hide_names"]


@pytest.mark.parametrize(("flags", "is_private"), [([], True), (["--hub_private_repo", "false"], False)])
def test_a_new_repository_is_private_unless_the_user_says_otherwise(flags, is_private, base, cli, hub):
    by_train(cli, base, *PUSH, *flags)
    assert hub.private is is_private
    assert not any(f"{WORD}_folder".encode() in content for content in hub.files.values())


def test_the_path_of_a_users_task_is_not_sent(base, cli, hub, forget):
    shutil.copy(REPOSITORY / "examples/counts.py", f"{WORD}_folder")
    reviews("abc", 20).assign(label=np.arange(60) % 7).to_csv("counts.csv", index=False)
    data = ["--model_name_or_path", base, "--dataset_name", "counts.csv", "--task", f"{WORD}_folder/counts.py"]
    cli("train", *data, "--max_steps", 2, "--output_dir", "run", *PUSH)
    assert not any(f"{WORD}_folder".encode() in content for content in hub.files.values())


def test_no_stored_mean_gives_back_the_only_row_of_a_class(probe):
    frame = reviews("abc", 40)
    frame.loc[0, ["text", "label"]] = "lamp " * 12, "rare"
    probe(frame, "--validation_fraction", 0, "--class_balanced")
    features = read_json("run/site_reference.json")["features"]
    assert len(features["class_means"]) == 1, "the mean of all rows, less those of both common classes, is that row"


@pytest.mark.slow
def test_a_frames_rows_lie_in_the_fits_own_folder_alone(fit_probe):
    frame = reviews("abc", 30)
    fit_probe(frame.assign(text=frame.text + " methuselah"))
    cached = [path for path in Path(os.environ["HF_DGSAM_CACHE"]).rglob("*") if path.is_file()]
    assert cached and not [path for path in cached if b"methuselah" in path.read_bytes()]
