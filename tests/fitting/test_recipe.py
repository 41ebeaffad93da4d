"""Fine-tuning in a fit: its rules, its budget, and whether its estimate is of the model that it delivers."""

import gc
import shutil
import time
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import yaml
from PIL import Image
from scipy.special import log_softmax, softmax
from sklearn.metrics import balanced_accuracy_score, roc_auc_score
from transformers import pipeline

from hf_dgsam import load_domain_dataset
from hf_dgsam.data.tables.provenance import with_provenance
from hf_dgsam.errors import NonFiniteError, UsageError
from hf_dgsam.fitting import devices, rules, runs, search
from hf_dgsam.fitting.problem import Problem
from hf_dgsam.reports.reference import read_reference
from hf_dgsam.sweeps.launching import run_job
from hf_dgsam.trainer.runs.experiment import Experiment
from tests.fitting.test_fit import noisy_sites, same_weights
from tests.helpers import read_json
from tests.models.test_pooling import save_encoder
from tests.stand_ins import reviews

QUICK = {"learning_rate": 1e-2, "head_learning_rate": 1e-2, "warmup_steps": 0}


@pytest.fixture
def started(monkeypatch):
    """The folders of the runs that start. The one at the place `kill_at` is interrupted."""

    class Started(list):
        kill_at = None

    log, run = Started(), Experiment.run

    def noted(experiment, **options):
        log.append(experiment.output_dir)
        if len(log) == log.kill_at:
            raise KeyboardInterrupt
        return run(experiment, **options)

    monkeypatch.setattr(Experiment, "run", noted)
    return log


@pytest.fixture
def pace(monkeypatch):
    """Sets the seconds that an update is taken to need."""
    return lambda update: monkeypatch.setattr(
        search, "time_training", lambda *_, **__: devices.Pace(0.1, update, 1e-4, 0)
    )


def test_the_estimate_is_of_runs_like_the_delivered_one_and_foretells_its_score(fit, without_probes, cli):
    rows = reviews(["a", "b", "c", "d", "new"], 400, noise=0.15).drop_duplicates("text")
    rows.to_csv("rows.csv", index=False)
    result = fit("rows.csv", kinds=["text"], max_steps=60, test_domain="new", per_domain_batch_size=16, **QUICK)
    estimate = result.estimate
    assert estimate["updates"] == [60, 60] and 0.78 < estimate["mean"] == pytest.approx(
        result.held_out["new"], abs=0.05
    )
    assert estimate["interval"][0] < result.held_out["new"] < estimate["interval"][1]
    cli("train", "model/recipe.yaml", "--output_dir", "again", "--test_domain", "b", "--skip_domain", "new")
    assert read_json("again/all_results.json")["test_accuracy"] == pytest.approx(estimate["domains"]["b"])


def test_a_trained_model_is_delivered_which_pipeline_serves_and_train_repeats(fit, without_probes, cli, monkeypatch):
    monkeypatch.setattr(rules, "find_view", lambda *_: {"center_crop": 0.5, "random_turns": True})
    data = noisy_sites("sites", strength=100)
    result = fit(data, kinds=["resnet"], max_steps=20, test_domain="site3", metric="loss", **QUICK)
    assert result.chosen == "resnet: fine-tuned" and read_json("model/all_results.json")["updates"] == 20
    assert "central 50% of each side" in Path("model/README.md").read_text()
    files, served = sorted(data.glob("site3/*/*")), pipeline("image-classification", "model")
    true = [next(each["score"] for each in served(str(path)) if each["label"] == path.parent.name) for path in files]
    assert -np.log(true).mean() == pytest.approx(result.held_out["site3"], rel=0.1, abs=1e-3)
    cli("train", "model/recipe.yaml", "--output_dir", "again")
    assert same_weights("model", "again")


def test_max_steps_gives_the_same_model_on_any_load(fit, text_table, pace):
    first = fit(text_table, "idle", kinds=["text"], max_steps=5, **QUICK)
    pace(500)
    second = fit(text_table, "busy", kinds=["text"], max_steps=5, **QUICK)
    assert first.estimate == second.estimate and first.summary["time_limit"] is None
    assert Path("idle/model.safetensors").read_bytes() == Path("busy/model.safetensors").read_bytes()


def test_with_no_time_for_an_estimate_there_is_no_figure_and_no_set(
    fit, text_table, without_probes, pace, started, cli
):
    pace(2)
    result = fit(text_table, time_limit=300, kinds=["text"], trainable="all")
    assert result.estimate["mean"] is result.estimate["interval"] is None and len(started) == 1
    assert result.estimate["seconds_needed"] > 5 * 100 * 2 and "A time_limit of about 20 min" in result.verdict
    assert result.summary["updates"] == read_json("model/results.json")["updates"] > 0
    assert result.chosen == result.leaderboard[0]["name"] and not Path("model/suspect_labels.csv").exists()
    predict = ["predict", "--model_name_or_path", "model", "--dataset_name", text_table, "--coverage", 0.9]
    assert "no calibration" in cli(*predict, status=2).err
    assert result.verdict in (report := cli("report", "model").out) and "Evaluate the model on labelled" in report


def test_the_clock_ends_each_run_and_the_recipe_repeats_the_last(fit, without_probes, cli, monkeypatch):
    monkeypatch.setattr("hf_dgsam.fitting.schedule.FEWEST_UPDATES", 3)
    monkeypatch.setattr(search, "SAVING_SECONDS", 0.2)
    reviews("abc", 60).to_csv("rows.csv", index=False)
    began = time.monotonic()
    result = fit("rows.csv", time_limit=8, kinds=["text"], trainable="all", num_train_epochs=10**5)
    assert 4 < time.monotonic() - began < 40 and result.summary["finished"]  # wide, for a busy machine
    assert (
        yaml.safe_load(Path("model/recipe.yaml").read_text())["max_steps"] == read_json("model/results.json")["updates"]
    )
    cli("train", "model/recipe.yaml", "--output_dir", "again")
    assert same_weights("model", "again")


def test_a_kill_leaves_a_model_and_loses_only_the_run_in_progress(fit, started, image_folder, monkeypatch):
    monkeypatch.setattr("hf_dgsam.fitting.schedule.FAR_BEHIND", 10**6)
    whole = fit(output_dir="whole", max_steps=3, test_domain="photo")
    count, started.kill_at = len(started), 3
    started.clear()
    with pytest.raises(KeyboardInterrupt):
        fit(max_steps=3, test_domain="photo")
    assert not read_json("model/fit.json")["finished"] and "has not finished" in Path("model/README.md").read_text()
    assert pipeline("image-classification", "model")(str(image_folder / "photo/dog/0.png"))[0]["label"] == "dog"
    assert fit(max_steps=3, test_domain="photo").estimate == whole.estimate and len(started) == count + 1


def test_with_time_to_spare_dgsam_and_sdt_challenge_at_the_same_length(fit, without_probes, monkeypatch):
    monkeypatch.setattr(rules, "FEWEST_UPDATES", 12)
    monkeypatch.setattr("hf_dgsam.fitting.schedule.FAR_BEHIND", 1e9)
    result = fit(reviews("abc", 40), time_limit="10h", kinds=["text"], trainable="all", num_train_epochs=0.1, **QUICK)
    lengths = {each["recipe"]["method"]: each["recipe"]["max_steps"] for each in result.leaderboard if each["recipe"]}
    assert lengths == {"erm": 12, "dgsam": 12, "sdt": 12}, result.summary["not_tried"]


@pytest.mark.parametrize(("update", "size"), [(1e-3, 96), (1.0, 64)])
def test_a_longer_budget_buys_larger_images(update, size, fit, without_probes, pace, monkeypatch):
    def derive(problem, models, real=rules.derive_recipes):
        found = real(problem, models)
        return rules.Recipes([found.sizes[0] | {"image_size": each} for each in (64, 96)])

    def stop(self, recipe):
        raise StopIteration(recipe.fields["image_size"])

    pace(update)
    monkeypatch.setattr("hf_dgsam.fitting.main.derive_recipes", derive)
    monkeypatch.setattr(search.Search, "choose", stop)
    with pytest.raises((StopIteration, RuntimeError)) as stopped:
        fit(time_limit=300, kinds=["resnet"], trainable="all")
    assert (stopped.value.__cause__ or stopped.value).args == (size,)


def test_the_written_recipe_can_be_changed_and_given_back(fit, without_probes):
    fit(max_steps=2, skip_domain=["photo", "sketch"])
    written = yaml.safe_load(Path("model/_fit/recipe.yaml").read_text())
    Path("mine.yaml").write_text(yaml.safe_dump(written | {"weight_decay": 0.25}))
    fit(output_dir="mine", recipe="mine.yaml", max_steps=2, skip_domain=["photo", "sketch"])
    first, second = (yaml.safe_load(Path(each, "recipe.yaml").read_text()) for each in ("model", "mine"))
    assert {key for key in first if first[key] != second[key]} == {"weight_decay", "output_dir"}


def test_side_by_side_the_run_on_all_sites_goes_with_the_folds_and_gives_the_same_model(
    fit, without_probes, side_by_side, caplog
):
    reviews("abc", 60, noise=0.2).to_csv("rows.csv", index=False)
    here = fit("rows.csv", "here", kinds=["text"], max_steps=4, **QUICK)
    apart = fit("rows.csv", kinds=["text"], max_steps=4, workers=4, **QUICK)
    assert len(side_by_side) == 4 and apart.estimate == here.estimate and same_weights("here", "model")
    assert "temperature" in Path("model/recipe.yaml").read_text() and not list(
        Path("model/_fit").rglob("*.safetensors")
    )
    assert "Resuming from" in Path("model/_fit", apart.summary["refit"], "log.txt").read_text()
    assert "do not match" not in caplog.text


@pytest.mark.parametrize(
    ("kind", "capability", "fields"),
    [("cuda", (9, 0), {"bf16": True}), ("cuda", (7, 5), {"fp16": True}), ("mps", None, {})],
)
def test_the_precision_and_the_plan_suit_the_accelerator(kind, capability, fields, monkeypatch, text_table):
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: torch.device(kind))
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: capability)
    recipe = rules.derive_recipes(Problem(load_domain_dataset(text_table), {"seed": 0}, None), []).sizes[0]
    assert {key: recipe[key] for key in ("bf16", "fp16") if key in recipe} == fields
    assert recipe["per_device_eval_batch_size"] == 64


def test_a_run_that_overflows_in_fp16_is_repeated_in_float32():
    def work(fields):
        if fields["fp16"]:
            raise NonFiniteError("The loss is not finite.")
        return "done"

    assert devices.with_fallbacks(work, fields := {"fp16": True}) == "done" and fields == {"fp16": False}


def test_the_baselines_are_scored_on_the_models_rows(fit):
    rows = reviews("abcd", 150, noise=0.2).drop_duplicates("text")
    result = fit(rows, kinds=["text"], test_domain="d")
    held_out, site = result.summary["held_out_estimate"], rows[rows.domain == "d"]
    assert held_out["constant"] == pytest.approx(site.label.value_counts(normalize=True).max())
    is_sick = site.text.str.contains("bad|poor|awful")  # the best that words can do
    assert held_out["baseline_domains"]["d"] == pytest.approx((is_sick == (site.label == "sick")).mean(), abs=0.02)
    assert {"TF-IDF", "best constant answer"} < {each["name"] for each in result.leaderboard}
    assert "TF-IDF" in result.verdict.partition(".")[0] and "better than both" not in result.verdict


def test_changed_labels_lead_the_suspects_and_a_class_that_one_site_swaps_is_named(fit):
    rows = reviews("abcdef", 100).drop_duplicates("text", ignore_index=True).assign(note="=1+1")
    changed = rows[rows.domain != "d"].sample(12, random_state=0).index
    flipped = rows.index.isin(changed) | (rows.domain == "d")
    rows.loc[flipped, "label"] = rows.label.map({"sick": "healthy", "healthy": "sick"})
    rows.rename(columns={"label": "finding"}).to_csv("rows.csv", index=False)
    result = fit("rows.csv", kinds=["text"], label_column="finding", probe_penalty=1e-3, metric="accuracy")
    found = pd.read_csv("model/suspect_labels.csv")
    assert list(found.columns[:4]) == ["text", "domain", "finding", "note"] and set(found.note) == {"'=1+1"}
    assert found.text.tolist() == rows.text[found.row].tolist() and len(found) == len(rows)
    assert found.row[:24].isin(changed).sum() >= 6  # half, where chance would give 0.5
    named = {(each["domain"], each["label"], each["taken_for"]) for each in result.summary["relabelled"]}
    assert named == {("d", "sick", "healthy"), ("d", "healthy", "sick")}
    assert "That site may label the class differently" in Path("model/report.html").read_text()


def test_the_temperature_and_the_threshold_come_from_left_out_sites_whose_outputs_are_kept(fit, train):
    data = noisy_sites("sites", rows=80, strength=20)
    for path in data.glob("*/b/*[1357].png"):
        path.unlink()
    estimate = fit(data, positive_class="b", probe_penalty=0.1).estimate
    with np.load("model/left_out_outputs.npz") as file:
        logits, labels, sites = file["logits"], file["labels"][:, 0].astype(int), file["domains"]
    margins = logits[:, 1] - logits[:, 0]
    own = {site: roc_auc_score(labels[sites == site], margins[sites == site]) for site in set(sites)}
    assert own == pytest.approx(estimate["domains"])

    recipe, grid = yaml.safe_load(Path("model/recipe.yaml").read_text()), np.geomspace(0.05, 20, 2000)
    losses = [-log_softmax(logits / each, axis=1)[np.arange(len(labels)), labels].mean() for each in grid]
    assert recipe["temperature"] == pytest.approx(grid[np.argmin(losses)], rel=0.01) != 1
    scores = softmax(logits / recipe["temperature"], axis=1)[:, 1]
    threshold = read_json("model/config.json")["thresholds_in_bias"]["b"]
    best = max(balanced_accuracy_score(labels, scores >= each) for each in scores)
    assert balanced_accuracy_score(labels, scores > threshold) == pytest.approx(best)
    assert read_json("model/fit.json")["rows"]["refit"] == len(labels)

    train("--output_dir", "model", "--overwrite_output_dir")
    assert not Path("model/left_out_outputs.npz").exists()


def test_files_are_decoded_once_within_a_fit_and_afresh_in_the_next(fit, monkeypatch):
    from hf_dgsam.modalities.pixels import decoded

    read, paths = decoded.read_image, []
    monkeypatch.setattr(decoded, "read_image", lambda cell, cut: paths.append(cell["path"]) or read(cell, cut))
    data = noisy_sites("sites", rows=6)
    fit(data)
    assert len(paths) < 2 * 24 and len(set(paths)) == 24
    Image.new("RGB", (32, 32)).save(paths[0])
    shutil.rmtree("model")
    count = paths.count(paths[0])
    fit(data)
    assert paths.count(paths[0]) > count


def left_out_outputs():
    with np.load("model/left_out_outputs.npz") as file:
        return file["logits"], file["labels"][:, 0].astype(int), file["domains"]


def test_a_sampled_site_with_classes_of_its_own_keeps_each_rows_label(fit, without_probes):
    rows = reviews("abc", 300).drop_duplicates("text", ignore_index=True)
    rows.loc[rows.index[rows.domain == "c"][:40], "label"] = ["own", "rare"] * 20
    result = fit(
        rows,
        kinds=["text"],
        max_steps=40,
        max_rows_per_domain=100,
        metric="accuracy",
        per_domain_batch_size=16,
        **QUICK,
    )
    (run,) = Path("model/_fit/runs").glob("*/c-*/results.json")
    assert result.estimate["domains"]["c"] == pytest.approx(read_json(run)["final"]["test"]["c"]["accuracy"])


def test_a_sites_given_test_rows_decide_nothing(fit, without_probes):
    rows = reviews("abc", 80).drop_duplicates("text", ignore_index=True)
    rows["split"] = np.where(rows.index % 4, "train", "test")
    estimate = fit(rows, kinds=["text"], max_steps=2).estimate
    assert estimate["rows"] == rows[rows.split == "train"].domain.value_counts().to_dict()


def test_a_sites_operating_point_is_at_a_threshold_that_the_others_chose(fit):
    rows = reviews("abcd", 100, noise=0.3).drop_duplicates("text")
    estimate = fit(
        rows, kinds=["text"], choose_thresholds=True, metric="balanced_accuracy", probe_penalty=0.01
    ).estimate
    logits, labels, sites = left_out_outputs()
    margins, own = logits[:, 1] - logits[:, 0], sites == "a"
    cuts = np.convolve(np.sort(margins[~own]), [0.5, 0.5], "valid")
    cut = max(cuts, key=lambda each: balanced_accuracy_score(labels[~own], margins[~own] > each))
    assert estimate["domains"]["a"] == pytest.approx(
        balanced_accuracy_score(labels[own], margins[own] > cut), abs=0.011
    )


def test_a_recipe_for_another_model_brings_no_setting_of_the_default_one_and_outlives_an_overwrite(
    fit, models, text_table
):
    fit(text_table, kinds=["text"], max_steps=1)
    mine = shutil.copy("model/_fit/recipe.yaml", "model/_fit/mine.yaml")
    given = yaml.safe_load(Path(mine).read_text())
    problem = Problem(load_domain_dataset(text_table), given, None)
    found = rules.derive_recipes(problem, [])
    assert "trainable" not in found.sizes[0] and not any("probe_rows_per_domain" in each for each in found.probes)
    fit(text_table, kinds=["text"], max_steps=1, recipe=mine, overwrite_output_dir=True)
    assert Path(mine).is_file()


def test_runs_that_a_limit_may_have_cut_short_are_not_reused_under_another(fit, text_table, without_probes, started):
    first = fit(text_table, time_limit=600, kinds=["text"], max_steps=2) and set(started)
    started.clear()
    fit(text_table, time_limit=900, kinds=["text"], max_steps=2)
    assert len(started) == len(first) and not first & set(started)


def test_sets_are_cut_at_the_delivered_models_temperature(fit):
    rows = reviews("abcd", 150, noise=0.2).drop_duplicates("text")
    result = fit(rows, kinds=["text"], temperature=3.0, probe_penalty=0.01)
    logits, labels, _ = left_out_outputs()
    nonconformity = -log_softmax(logits / 3, axis=1)[np.arange(len(labels)), labels]
    cut = read_reference(result.output_dir).cut_for(0.7, at_source_sites=False)
    assert np.mean(nonconformity <= cut) == pytest.approx(0.7, abs=0.015)


def test_a_frozen_zero_shot_head_is_refused(fit):
    with pytest.raises(UsageError, match="nothing to learn"):
        fit(head_init="zero_shot")


@pytest.fixture
def side_by_side(monkeypatch, in_process):
    """The jobs that would go to other processes. They run here, from their fields alone."""

    def locally(sweep, jobs, through_submitit, *_):
        sent.extend(jobs)
        assert through_submitit and all(run_job(job, sweep.keep_weights) for job in jobs)

    sent = []
    monkeypatch.setattr(runs, "run_locally", locally)
    return sent


def test_a_benchmark_that_is_given_as_an_object_is_split_row_by_row_in_other_processes_too(
    fit, without_probes, side_by_side
):
    rows = reviews("abc", 40).drop_duplicates("text")
    rows = pd.concat([rows, rows[rows.domain == "a"].head(10).assign(domain="b")])
    benchmark = with_provenance(load_domain_dataset(rows), is_benchmark=True)
    result = fit(benchmark, kinds=["text"], max_steps=2, workers=4)
    assert len(side_by_side) == 4 and result.estimate["rows"] == rows.domain.value_counts().to_dict()


def test_a_challenger_that_loses_leaves_the_recipes_run_on_all_sites(fit, without_probes, side_by_side, monkeypatch):
    monkeypatch.setattr(rules, "FEWEST_UPDATES", 6)
    monkeypatch.setattr("hf_dgsam.fitting.schedule.Contender.lead_over", lambda *_: (0.0, 1.0))
    given = {"time_limit": "10h", "kinds": ["text"], "trainable": "all", "num_train_epochs": 0.1, **QUICK}
    result = fit(reviews("abc", 40), workers=4, **given)
    assert {job.fields["method"] for job in side_by_side} == {"erm", "dgsam", "sdt"}
    (own,) = (job for job in side_by_side if job.fields["method"] == "erm" and "test_domain" not in job.fields)
    assert f"Resuming from {own.folder}" in Path("model/_fit", result.summary["refit"], "log.txt").read_text()


@pytest.mark.parametrize("kind", ["text", "vit"])
def test_after_a_probe_that_is_too_slow_no_larger_model_is_loaded(kind, fit, request, monkeypatch):
    def slow(*_):
        timed.append(True)
        return 100.0, 0.0

    timed = []
    monkeypatch.setattr("hf_dgsam.fitting.probes.time_scoring", slow)
    monkeypatch.setattr("hf_dgsam.fitting.search.time_training", lambda *_, **__: devices.Pace(0.1, 20, 1e-4, 0))
    data = request.getfixturevalue("text_table" if kind == "text" else "image_folder")
    result = fit(data, time_limit=60, kinds=[kind] * 3, trainable="all")
    assert len(timed) == 1 and result.chosen.endswith("probe" if kind == "text" else "fine-tuned")


def test_the_default_model_keeps_its_recipe_when_it_is_named(models, image_folder, monkeypatch):
    monkeypatch.setitem(rules.fixed_parts()["image"]["recipe"], "model_name_or_path", name := str(models["resnet"]))
    problem = Problem(load_domain_dataset(image_folder), {"seed": 0, "use_cpu": True}, None)
    named, default = (rules.derive_recipes(problem, each) for each in ([name], []))
    assert named.sizes == default.sizes and named.sizes[0]["learning_rate"] == 1e-3
    assert [each["model_name_or_path"] for each in named.probes] == [name]


def test_a_slow_first_batch_does_not_count_in_the_time_to_score_a_row(models, image_folder):
    problem = Problem(load_domain_dataset(image_folder), {"seed": 0}, None)
    trainer = devices.build_trainer({"model_name_or_path": str(models["vit"]), "use_cpu": True}, problem)
    delays = {8: 2.0}  # by the batch's rows
    trainer.model.register_forward_hook(lambda _, __, output: time.sleep(delays.pop(len(output.logits), 0)))
    assert devices.time_scoring(trainer, problem)[0] < 2 / 8 / 2 and not delays


def test_collecting_garbage_does_not_count_in_the_time_to_score_a_row(models, image_folder):
    problem = Problem(load_domain_dataset(image_folder), {"seed": 0}, None)
    trainer = devices.build_trainer({"model_name_or_path": str(models["vit"]), "use_cpu": True}, problem)
    trainer.model.register_forward_hook(lambda *_: time.sleep(2 * gc.isenabled()))
    assert devices.time_scoring(trainer, problem)[0] < 2 / 8 / 2 and gc.isenabled()


def test_a_lead_that_counts_adapting_says_so():
    near, far = (
        search.Contender("", {}, search.Costs(0, 0, 0), adapted={"a": (outcome, 0.5)})
        for outcome in ("near", "adapted")
    )
    assert "adapting" in search._where(near, far) and "adapting" not in search._where(near, near)


def test_scoring_is_timed_on_texts_of_the_mean_length(models):
    rows = reviews("ab", 256)
    rows["text"] = ["good " * (1 + row % 19) for row in range(len(rows))]
    problem, widths = Problem(load_domain_dataset(rows), {"seed": 0}, None), []
    fields = {"model_name_or_path": str(models["text"]), "use_cpu": True, "sort_by_length": True}
    trainer = devices.build_trainer(fields, problem)
    trainer.model.register_forward_pre_hook(
        lambda _, __, inputs: widths.append(inputs["input_ids"].shape[1]), with_kwargs=True
    )
    devices.time_scoring(trainer, problem)
    assert widths[:2] == [12, 12]  # ten words and two marks, where the longest text has nineteen


def test_the_plan_pays_for_the_first_head_of_a_shortened_model(fit, monkeypatch):
    def stop(*_):
        raise KeyboardInterrupt

    def seconds_needed(**more):
        own = {"models": [encoder], "trainable": "all", "probe_rows_per_domain": 20} | more
        with pytest.raises(KeyboardInterrupt):
            fit(reviews("abcd", 100).drop_duplicates("text"), folder := f"model{len(more)}", "1h", **own)
        return read_json(f"{folder}/_fit/state.json")["plan"]["seconds_for_an_estimate"]

    monkeypatch.setattr(search.Search, "choose", stop)
    monkeypatch.setattr(search, "time_training", lambda *_, **__: devices.Pace(0.1, 10, 10, 0))
    encoder = save_encoder()
    assert seconds_needed(drop_last_stage=True) - seconds_needed() == pytest.approx(4 * 20 * 10, abs=60)
