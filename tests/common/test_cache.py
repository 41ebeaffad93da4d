"""The cache is checked, capped and can be cleared. Our other files may be damaged too."""

import errno
import os
import shutil
import zipfile
from pathlib import Path

import pytest
import torch

import hf_dgsam
from hf_dgsam import load_domain_dataset
from hf_dgsam.trainer import features
from tests.helpers import flat, read_json, trained


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_DGSAM_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def fit(cli, models, text_table):
    words = [
        text_table,
        "--models",
        models["text"],
        "--trainable",
        "none",
        "--probe_penalty",
        0.1,
        "--skip_domain",
        "toy",
        "lamp",
    ]
    return lambda *more, status=0: cli("fit", *words, "--use_cpu", "--output_dir", "model", *more, status=status)


def archive_of(folder):
    with zipfile.ZipFile("data.zip", "w") as archive:
        for path in folder.rglob("*.png"):
            archive.write(path, path.relative_to(folder))
    return "data.zip"


def write_entry(cache, name, size, age):
    (path := cache / name).parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(bytes(size))
    os.utime(path, (1e9 - age, 1e9 - age))
    return path


def test_the_oldest_go_first_but_not_what_recipes_or_this_program_need(cache, image_folder, monkeypatch, cli):
    names = ("fit-data/a.arrow", "features-v1/b", "unpacked/c", "unpacked/d", "yours/e")
    needed, oldest, old, recent, foreign = (write_entry(cache, name, 10**6, 9 - n) for n, name in enumerate(names))
    monkeypatch.setenv("HF_DGSAM_CACHE_GB", "0.0025")
    data = load_domain_dataset(archive_of(image_folder))
    assert [path.exists() for path in (needed, oldest, old, recent)] == [True, False, False, True]
    assert "Saved recipes may need 1.0 MB" in cli("cache", "--clear").out
    assert needed.exists() and not recent.exists() and data[0]["image"].size == (56, 40)
    assert "now lack their inputs" in cli("cache", "--clear", "--all").out
    assert not needed.exists() and foreign.exists()


def test_an_archive_is_unpacked_again_if_files_have_gone(cache, image_folder):
    assert len(load_domain_dataset(archive_of(image_folder))) == 60
    next(cache.rglob("0.png")).unlink()
    assert len(load_domain_dataset("data.zip")) == 60


@pytest.mark.parametrize(
    "damage", [lambda old: old[: len(old) // 2], lambda old: old[:-300] + bytes(300)], ids=["cut", "zeroed"]
)
def test_damaged_features_are_made_again(damage, fit, cache):
    fit()
    expected, files = (
        Path("model/model.safetensors").read_bytes(),
        [p for p in cache.glob("features*/**/*") if p.is_file()],
    )
    for path in files:
        path.write_bytes(damage(path.read_bytes()))
    fit("--overwrite_output_dir")
    assert files and Path("model/model.safetensors").read_bytes() == expected


def test_features_that_other_code_made_are_made_again(models, image_splits, cache, monkeypatch):
    def probe():
        monkeypatch.setattr(features, "_confirmed", set())  # as in a new process
        return flat(trained(models["vit"], image_splits["train"], head_init="probe", trainable="none").model)

    with monkeypatch.context() as earlier:
        earlier.setattr(torch.nn.LayerNorm, "forward", lambda _, values: values)
        stale = probe()
    found = probe()
    shutil.rmtree(cache)
    assert torch.equal(found, probe()) and not torch.equal(found, stale)


def test_damaged_files_of_a_fit(fit):
    fit()
    expected = Path("model/model.safetensors").read_bytes()
    Path("model/model.safetensors").write_bytes(b"")
    assert "already finished" not in fit().out and Path("model/model.safetensors").read_bytes() == expected
    Path("model/fit.json").write_text("")
    assert "already finished" not in fit().out
    Path("model/fit.json").write_text('{"format_version": 1, "cho')
    assert "Delete it" in fit(status=2).err
    Path("model/fit.json").unlink()
    Path("model/_fit/state.json").write_text("")
    assert "--overwrite_output_dir" in fit(status=2).err
    Path("model/fit.json").write_text("")
    fit("--overwrite_output_dir")
    assert read_json("model/fit.json")["finished"]


def test_the_advice_on_a_full_disk_suits_the_command(fit, monkeypatch):
    def full(*args, **kwargs):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr("shutil.copyfile", full)
        advice = fit(status=2).err
    assert "run the same command again" in advice and "resume_from_checkpoint" not in advice
    assert "The fit took" in fit().out


@pytest.mark.skipif(not Path("/proc/self/fd").is_dir(), reason="needs /proc")
def test_no_open_file_is_replaced(models, text_table, monkeypatch):
    """Windows would refuse."""

    def replace(source, target, real=os.replace):
        opened = {os.path.realpath(each) for each in Path("/proc/self/fd").iterdir()}
        assert not opened & {os.path.realpath(source), os.path.realpath(target)}
        real(source, target)

    monkeypatch.setattr(os, "replace", replace)
    options = {"models": [models["text"]], "trainable": "none", "skip_domain": ["toy", "lamp"], "use_cpu": True}
    assert hf_dgsam.fit(load_domain_dataset(text_table), "model", **options).summary["finished"]
