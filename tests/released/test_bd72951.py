"""What the release at commit bd72951 stored. These tests, and their files, stay for good."""

import json
import shutil
from pathlib import Path

import pytest

from tests.helpers import read_json
from tests.released.test_format_1 import assert_holds
from tests.released.write_bd72951 import FIT as RELEASED_FIT
from tests.released.write_bd72951 import MODELS, RUNS, set_times

FIT = RELEASED_FIT.replace(" --ladder ladder.yaml", "")


@pytest.fixture(autouse=True)
def stored_files(own_folder):
    shutil.copytree(Path(__file__).with_name("bd72951"), ".", dirs_exist_ok=True)
    set_times()


def lines(path):
    return list(map(json.loads, Path(path).read_text().splitlines()))


@pytest.mark.parametrize("name", MODELS)
def test_a_model_scores_and_predicts_as_in_its_release(name, cli):
    flags = ["--model_name_or_path", name, *MODELS[name].split()]
    cli("evaluate", *flags, "--output", "scores.json")
    sites = {each["domain"] for each in lines(f"expected/{name}.jsonl")}
    stored = read_json(f"expected/{name}.json")  # whose means were over trained and new sites alike
    by_site = {key: value for key, value in stored.items() if any(f"_{site}_" in key for site in sites)}
    assert len(by_site) > len(sites)
    assert_holds(read_json("scores.json"), by_site)
    cli("predict", *flags, "--output", "predictions.jsonl")
    assert_holds(lines("predictions.jsonl"), lines(f"expected/{name}.jsonl"))


@pytest.mark.parametrize("name", RUNS)
def test_a_run_is_known_as_finished_and_its_recipe_repeats_it(name, cli):
    stored = read_json(f"{name}/results.json")
    assert "already finished" in cli("train", f"{name}/recipe.yaml", "--resume_from_checkpoint", "true").out
    cli("train", f"{name}/recipe.yaml", "--overwrite_output_dir")  # which `.hf_dgsam.json` must allow
    assert_holds(read_json(f"{name}/results.json")["final"], stored["final"])


def test_a_finished_fit_is_known_as_finished(cli):
    before = Path("fit/fit.json").read_bytes()
    assert "already finished" in cli(*FIT.split(), "fit").out and Path("fit/fit.json").read_bytes() == before


def test_a_stopped_fit_keeps_its_model_until_it_has_started_again_and_finished(cli, monkeypatch):
    def kill(*_, **__):
        raise KeyboardInterrupt

    weights, words = Path("stopped_fit/model.safetensors").read_bytes(), [*FIT.split(), "stopped_fit", "--max_steps", 2]
    assert "Leaderboard" in cli("report", "stopped_fit").out and not read_json("stopped_fit/fit.json")["finished"]
    with monkeypatch.context() as patch:
        patch.setattr("hf_dgsam.trainer.runs.experiment.Experiment.run", kill)
        assert "An earlier release began this fit" in cli(*words, status=130).err
    assert Path("stopped_fit/model.safetensors").read_bytes() == weights
    cli(*words)
    now, whole = read_json("stopped_fit/fit.json"), read_json("fit/fit.json")
    assert now["finished"] and now.keys() >= whole.keys() and now["estimate"].keys() >= whole["estimate"].keys()


def test_a_sweeps_superseded_trial_stays_out_of_its_report(cli):
    assert cli("sweep", "sweep.yaml").out.startswith("1 of 1 jobs are finished")
    assert len(list(Path("sweep").glob("*/*/results.json"))) == 2
    report = cli("report", "sweep").out
    assert "rho=0.2" in report and "missing" not in report
