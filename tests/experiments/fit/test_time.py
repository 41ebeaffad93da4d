"""The limit, on a clock that only the model's passes advance, so that a busy machine changes nothing."""

from datetime import timedelta
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from transformers import pipeline

from hf_dgsam import DGTrainer
from hf_dgsam.errors import UsageError
from hf_dgsam.experiments.fit import clock, machine, main, planning, runs
from hf_dgsam.experiments.fit import timed as timed_runs
from hf_dgsam.experiments.fit.choice import Gain
from hf_dgsam.experiments.fit.problem import Problem
from hf_dgsam.experiments.run.experiment import Experiment
from hf_dgsam.models.forward import ModelRunner
from tests import stand_ins
from tests.experiments.fit.test_fit import same_weights
from tests.helpers import read_json


@pytest.fixture
def watch(monkeypatch, tmp_path):
    """A row takes `pace` seconds, and three times that with a backward pass."""
    now, forward = SimpleNamespace(seconds=1.0, pace=1.0, change=None), ModelRunner.forward

    def timed(task, model, inputs, *more):
        if now.change and now.seconds > now.change[0]:
            now.pace = now.change[1]
        now.seconds += now.pace * len(inputs["labels"]) * (3 if torch.is_grad_enabled() else 1)
        return forward(task, model, inputs, *more)

    def timed_prediction(trainer, model, inputs, *more, predict=DGTrainer.prediction_step):
        now.seconds += now.pace * len(inputs["labels"])
        return predict(trainer, model, inputs, *more)

    monkeypatch.setattr(ModelRunner, "forward", timed)
    monkeypatch.setattr(DGTrainer, "prediction_step", timed_prediction)
    for module in (planning, timed_runs):
        monkeypatch.setattr(module, "bf16_is_faster", lambda: False)
    monkeypatch.setenv("HF_DGSAM_CACHE", str(tmp_path / "cache"))
    for module in (clock, machine, runs):
        monkeypatch.setattr(module, "time", SimpleNamespace(monotonic=lambda: now.seconds))
    return now


@pytest.fixture(scope="module")
def many_images(tmp_path_factory):
    return stand_ins.write_images(tmp_path_factory.mktemp("data") / "many", stand_ins.DOMAINS[:3], count=80)


@pytest.fixture
def started(monkeypatch):
    """The folders of the runs that start. The one at the place `kill_at` is interrupted."""
    log, run = SimpleNamespace(folders=[], kill_at=None), Experiment.run

    def noted(experiment, **options):
        log.folders.append(experiment.output_dir)
        if len(log.folders) == log.kill_at:
            raise KeyboardInterrupt
        return run(experiment, **options)

    monkeypatch.setattr(Experiment, "run", noted)
    return log


@pytest.mark.parametrize("change", [None, (60, 2.0), (60, 0.6)], ids=["steady", "slows", "quickens"])
def test_a_short_limit_is_kept_with_a_stated_sample(change, fit, watch, many_images, cli):
    watch.change = change
    summary = fit(many_images, time_limit=400).summary
    assert 0.85 * 400 < watch.seconds < 1.1 * 400
    rows = summary["rows"]
    assert rows["compared"] <= rows["refit"] < rows["source"] == 720
    assert f"a sample of {rows['refit']} of the 720 rows" in Path("model/README.md").read_text()
    cli("train", "model/recipe.yaml", "--output_dir", "again")
    assert sum(read_json("again/all_results.json")["rows"]["train"].values()) == rows["refit"]


def test_a_slightly_longer_limit_never_refits_on_fewer_rows(fit, watch, many_images):
    first, second = (fit(many_images, time_limit=limit).summary["rows"] for limit in (400, 401))
    assert second["refit"] >= first["refit"] > first["compared"]


def test_a_longer_limit_climbs_on_and_the_same_one_does_nothing(fit, ladder, watch, started):
    steps = ladder("erm", "dgsam")
    short = fit(time_limit=300, ladder=steps)
    assert len(short.leaderboard) == 1 and "DGSAM was not reached in the time" in " ".join(short.summary["findings"])
    count = len(started.folders)
    assert fit(time_limit=300, ladder=steps) == short and len(started.folders) == count
    long = fit(time_limit=5000, ladder=steps)
    assert len(long.leaderboard) == 3 and len(set(started.folders)) == len(started.folders)


def test_a_run_that_is_slower_than_forecast_is_stopped(fit, ladder, watch):
    watch.change = (200, 4.0)
    result = fit(
        time_limit=6000, ladder=ladder(tuning={"erm": {"method": "erm", "max_steps": 40, "per_domain_batch_size": 2}})
    )
    assert len(result.leaderboard) == 1 and 200 < watch.seconds < 1500


def test_a_kill_loses_only_the_run_in_progress(fit, ladder, started, image_folder):
    whole = fit(output_dir="whole", ladder=ladder("erm"), test_domain="photo")
    count, started.folders, started.kill_at = len(started.folders), [], 9
    with pytest.raises(KeyboardInterrupt):
        fit(ladder=ladder("erm"), test_domain="photo")
    assert not read_json("model/fit.json")["finished"] and "has not finished" in Path("model/README.md").read_text()
    assert pipeline("image-classification", "model")(str(image_folder / "photo/dog/0.png"))[0]["label"] == "dog"
    assert fit(ladder=ladder("erm"), test_domain="photo").estimate == whole.estimate
    assert len(started.folders) == count + 1


LONG_RECIPE = {"method": "erm", "num_train_epochs": 1000, "per_device_train_batch_size": 4, "learning_rate": 1e-3}


@pytest.fixture
def fit_small_model(fit, ladder, many_images, monkeypatch):
    monkeypatch.setattr(Problem, "has_probes", False)
    monkeypatch.setattr(timed_runs, "FAIR_UPDATES", 30)

    def run(recipe=LONG_RECIPE, **more):
        return fit(many_images, ladder=ladder(training={"image": recipe}), **{"time_limit": 2000} | more).summary

    return run


@pytest.mark.parametrize("change", [None, (900, 1.5)], ids=["steady", "slows"])
def test_the_small_model_gets_most_of_the_time_and_all_rows_and_the_held_out_rows_count(change, fit_small_model, watch):
    watch.change = change
    summary, updates = fit_small_model(test_domain="photo"), read_json("model/all_results.json")["updates"]
    assert 0.9 * 2000 < watch.seconds < 1.1 * 2000 and summary["seconds"] == pytest.approx(watch.seconds, abs=2)
    assert summary["rows"]["refit"] == 480 and summary["estimate"]["updates"][1] == updates
    assert ("To keep the time limit, it was stopped" in " ".join(summary["findings"])) == bool(change)
    assert (
        "not calibrated" in " ".join(summary["findings"]) and "temperature" not in Path("model/recipe.yaml").read_text()
    )
    assert change or 3 * 4 * updates > 0.5 * (2000 - 240)


@pytest.mark.parametrize("pace", [0.5, 1.3])
def test_the_clock_ends_a_run_at_a_constant_rate_and_its_recipe_repeats_it(
    pace, fit_small_model, watch, monkeypatch, cli
):
    def change_the_pace(search, plan=main.final_for_the_time_left):
        watch.pace = pace
        return plan(search)

    monkeypatch.setattr(main, "final_for_the_time_left", change_the_pace)
    recipe = {"lr_scheduler_type": "constant_with_warmup", "warmup_steps": 0.1, "averaging": "swa"}
    summary = fit_small_model(LONG_RECIPE | recipe | {"averaging_kwargs": {"start": 0.6}}, test_domain="photo")
    assert 0.9 * 2000 < watch.seconds < 1.05 * 2000 and "stopped" not in " ".join(summary["findings"])
    cli("train", "model/recipe.yaml", "--output_dir", "again")
    assert same_weights("model", "again") and "SWA average" in read_json("again/all_results.json")["weights"]


def test_a_longer_limit_trains_for_longer_and_a_slightly_longer_one_keeps_the_model(fit_small_model, watch):
    lengths = [fit_small_model(time_limit=limit)["estimate"]["updates"][1] for limit in (1200, 1220, 3500)]
    assert lengths[0] == lengths[1] < lengths[2]


def test_a_fit_that_ends_early_says_why(fit_small_model, watch):
    summary = fit_small_model(LONG_RECIPE | {"max_steps": 5}, time_limit=5000)
    assert "has had all the rows and all of its recipe's updates" in summary["findings"][-1]


def test_a_kill_in_the_final_training_repeats_no_compared_run(fit_small_model, watch, started):
    started.kill_at = 4
    with pytest.raises(KeyboardInterrupt):
        fit_small_model()
    assert fit_small_model()["finished"] and len(started.folders) == 5 and watch.seconds < 1.1 * 2000


def test_a_hopeless_limit_is_refused_with_the_time_needed(fit, watch):
    watch.pace = 10
    with pytest.raises(UsageError, match=r"takes about \d+ min"):
        fit(time_limit=5)


@pytest.mark.parametrize(
    ("given", "seconds"),
    [
        ("30m", 1800),
        ("1h30m", 5400),
        ("1.5 Hours", 5400),
        ("90", 90),
        (45, 45),
        ("10 min", 600),
        (timedelta(hours=2), 7200),
    ],
)
def test_limits_as_people_type_them(given, seconds):
    assert clock.parse_time_limit(given) == seconds


@pytest.mark.parametrize("given", ["", "soon", "0", "-5m", "nan", "inf", "1,5h", "1:30", None, True, "9999999h"])
def test_other_limits_are_refused(given):
    with pytest.raises(UsageError, match="time_limit cannot be"):
        clock.parse_time_limit(given)


@pytest.mark.parametrize(("limit", "is_trained"), [(1000, False), (1600, True)])
def test_the_small_model_wins_a_tie_only_with_time_to_learn(
    limit, is_trained, fit, ladder, many_images, watch, monkeypatch
):
    monkeypatch.setattr(Gain, "is_clear", False)
    summary = fit(many_images, ladder=ladder(training={"image": LONG_RECIPE}), time_limit=limit).summary
    assert len(summary["leaderboard"]) > 1 and ("probe" not in summary["chosen"]) == is_trained
