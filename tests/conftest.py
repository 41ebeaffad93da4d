import gc
import os

# Before torch loads: test workers and their subprocesses share the cores.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ["HF_DATASETS_DISABLE_PROGRESS_BARS"] = "1"

import json
import shutil
import subprocess
from pathlib import Path

import pandas as pd
import pytest
from hypothesis import settings

from tests import stand_ins

settings.register_profile("seeded", derandomize=True, max_examples=30, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if {"cli", "fit", "hub"} & set(item.fixturenames):
            item.add_marker("slow")


@pytest.fixture(scope="session", autouse=True)
def private_caches(tmp_path_factory):
    import datasets

    import hf_dgsam.trainer  # noqa: F401

    os.environ["HF_DGSAM_CACHE"] = str(tmp_path_factory.mktemp("cache"))
    datasets.config.HF_DATASETS_CACHE = tmp_path_factory.mktemp("datasets")


@pytest.fixture(autouse=True)
def few_objects_to_collect():
    """Each `train` collects garbage, which takes a second with all that earlier tests have imported in view."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    """Folders of tiny saved models, by kind."""
    return stand_ins.save_models(tmp_path_factory.mktemp("models"))


@pytest.fixture(scope="session")
def image_folder(tmp_path_factory):
    return stand_ins.write_images(tmp_path_factory.mktemp("data") / "pictures")


@pytest.fixture(scope="session")
def text_table(tmp_path_factory):
    return stand_ins.write_texts(tmp_path_factory.mktemp("data") / "reviews.csv")


@pytest.fixture(scope="session")
def image_splits(image_folder):
    from hf_dgsam import leave_one_domain_out, load_domain_dataset

    return leave_one_domain_out(load_domain_dataset(image_folder), "sketch")


@pytest.fixture(scope="session")
def real_data():
    folder = os.environ.get("HF_DGSAM_TEST_DATA")
    if not folder:
        pytest.skip("set HF_DGSAM_TEST_DATA to a folder with pacs-mini/ and reviews-mini.csv")
    return Path(folder)


@pytest.fixture(scope="session")
def downloaded():
    from huggingface_hub import snapshot_download

    def fetch(name):
        try:
            snapshot_download(name, allow_patterns=["*.json", "*.txt", "model.safetensors"])
        except Exception as error:
            if os.environ.get("HF_DGSAM_TEST_DATA"):
                raise
            pytest.skip(f"{name} cannot be downloaded: {type(error).__name__}")
        return name

    return fetch


@pytest.fixture
def cli(capsys):
    """Runs the command line in this process, and gives its status, output and errors."""
    from hf_dgsam.cli.main import main

    def run(*words, status=0):
        capsys.readouterr()
        result = main([str(word) for word in words])
        captured = capsys.readouterr()
        assert result == status, captured.err
        return captured

    return run


@pytest.fixture
def in_process(monkeypatch):
    """Spares each job the start of an interpreter."""
    from hf_dgsam.cli.main import main

    real = subprocess.run

    def run(command, **options):
        return (
            subprocess.CompletedProcess(command, main(command[3:]))
            if "hf_dgsam" in command
            else real(command, **options)
        )

    monkeypatch.setattr(subprocess, "run", run)


@pytest.fixture
def train(cli, models, image_folder):
    def run(*flags, status=0):
        base = ["--model_name_or_path", models["vit"], "--dataset_name", image_folder, "--output_dir", "run"]
        return cli("train", *base, "--max_steps", 3, "--per_domain_batch_size", 2, *flags, status=status)

    return run


@pytest.fixture
def write_sweep(models, image_folder):
    def write(**spec):
        recipe = {"model_name_or_path": models["vit"], "dataset_name": str(image_folder), "per_domain_batch_size": 2}
        recipe |= {"max_steps": 4, "eval_strategy": "steps", "eval_steps": 2, "learning_rate": 0.01, "use_cpu": True}
        spec = {
            "output_dir": "sweep",
            "methods": ["erm"],
            "test_domains": ["photo"],
            **spec,
            "recipe": recipe | spec.get("recipe", {}),
        }
        Path("sweep.yaml").write_text(json.dumps(spec))
        return Path("sweep.yaml")

    return write


@pytest.fixture
def hub(monkeypatch):
    import huggingface_hub

    from tests.reports.hub.stand_in_hub import StandInHub

    server = StandInHub()
    monkeypatch.setattr(huggingface_hub.constants, "ENDPOINT", server.url)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_DISABLE_XET", True)
    monkeypatch.setattr(huggingface_hub.constants, "HF_TOKEN_PATH", "no-token")
    monkeypatch.setenv("HF_ENDPOINT", server.url)
    monkeypatch.delenv("HF_TOKEN", raising=False)
    yield server
    server.shutdown()
    server.server_close()


@pytest.fixture
def forget():
    """Returns the registries to what a new process has, also when the test ends."""
    from hf_dgsam.metrics.table import METRICS
    from hf_dgsam.tasks import TASKS

    before = [(registry, dict(registry)) for registry in (TASKS, METRICS)]

    def restore():
        for registry, entries in before:
            registry.clear()
            registry.update(entries)

    yield restore
    restore()


@pytest.fixture
def predict(cli):
    """Gives the rows that `hf-dgsam predict` wrote, and its warnings."""

    def run(model, frame, *flags):
        frame.to_csv("rows.csv", index=False)
        Path("p.jsonl").unlink(missing_ok=True)
        err = cli(
            "predict", "--model_name_or_path", model, "--dataset_name", "rows.csv", "--output", "p.jsonl", *flags
        ).err
        return pd.read_json("p.jsonl", lines=True, precise_float=True, dtype=False), err

    return run


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    if not (program := shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")):
        (pytest.fail if os.environ.get("HF_DGSAM_TEST_DATA") else pytest.skip)("Chromium is not installed.")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program)
