import csv
import shutil
import subprocess
import threading
from functools import cache
from pathlib import Path
from statistics import fmean

import datasets
import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file
from transformers import AutoModel, pipeline

from hf_dgsam import load_domain_dataset
from hf_dgsam.data.splits import leave_one_domain_out
from hf_dgsam.errors import UsageError
from hf_dgsam.experiments.fit import runs
from hf_dgsam.experiments.fit.ladder import DEFAULT_LADDER, read_ladder
from hf_dgsam.experiments.fit.problem import look_at
from tests import stand_ins
from tests.helpers import read_json, trained


def same_weights(first, second):
    first, second = (load_file(Path(each, "model.safetensors")) for each in (first, second))
    return all(torch.allclose(first[name], second[name], atol=1e-4) for name in first)


def noisy_sites(root, sites=4, rows=24, channel=lambda site, label: label, strength=12):
    """The class brightens a channel a little, so that scores are neither perfect nor alike."""
    rng = np.random.default_rng(0)
    for site, row in np.ndindex(sites, rows):
        pixels = rng.integers(0, 140, (4, 4, 3))
        pixels[..., channel(site, row % 2)] += strength
        (folder := Path(root, f"site{site}", "ab"[row % 2])).mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels.astype(np.uint8)).resize((32, 32)).save(folder / f"{row}.png")
    return Path(root)


def test_the_command_delivers_a_model_that_pipeline_serves_and_train_repeats(cli, models, ladder):
    data, steps = noisy_sites("sites"), ladder("erm", "dgsam", "sdt", finishing={"mixed": {"interpolate": 0.5}})
    flags = ["--models", "no/such", models["vit"], "--ladder", steps, "--test_domain", "site3", "--use_cpu"]
    Path("no/such").mkdir(parents=True)
    printed = cli("fit", data, "--output_dir", "model", "--time_limit", "10m", *flags)
    stored = read_json("model/fit.json")
    assert "Skipping no/such" in printed.err and "left] A usable model is in model" in printed.out
    assert stored["format_version"] == 1 and len(stored["leaderboard"]) == 5
    assert stored["estimate"]["nested"] and list(stored["estimate"]["domains"]) == ["site0", "site1", "site2"]
    card = Path("model/README.md").read_text()
    assert f"{100 * stored['estimate']['mean']:.1f}% on average" in card and "DGSAM was" in card
    assert all(entry["name"] in Path("model/report.html").read_text() for entry in stored["leaderboard"])

    files, served = sorted(data.glob("site3/*/*")), pipeline("image-classification", "model")
    right = [served(str(path))[0]["label"] == path.parent.name for path in files]
    assert np.mean(right) == read_json("model/all_results.json")["test_accuracy"] == stored["held_out"]["site3"]
    cli("train", "model/recipe.yaml", "--output_dir", "again")
    assert same_weights("model", "again") and not list(Path("model/_fit").rglob("*.safetensors"))


def test_the_estimate_is_the_chosen_candidates_with_the_choice_made_again_without_each_site(fit, ladder, cli, models):
    data, penalties = noisy_sites("sites"), {"weak": 1e-4, "strong": 10}
    result = fit(data, ladder=ladder(probes={name: {"probe_penalty": each} for name, each in penalties.items()}))
    assert result.estimate["nested"] and result.estimate["interval"][0] < result.estimate["worst"]

    @cache
    def scores(penalty, *left_out):
        splits = leave_one_domain_out(load_domain_dataset(data), left_out, validation_fraction=0)
        trainer = trained(models["vit"], splits["train"], head_init="probe", trainable="none", probe_penalty=penalty)
        return {name: each["accuracy"] for name, each in trainer.score(splits["test"]).items()}

    names, choices = list(result.estimate["domains"]), {}
    for site in names:
        others = [other for other in names if other != site]
        choices[site] = max(penalties, key=lambda p: fmean(scores(penalties[p], *sorted((site, o)))[o] for o in others))
    own = penalties[result.chosen.removeprefix("vit: ")]
    assert result.estimate["domains"] == {site: scores(own, site)[site] for site in names}
    assert result.estimate["chosen_by_domain"] == {site: f"vit: {name}" for site, name in choices.items()}
    nested = fmean(scores(penalties[name], site)[site] for site, name in choices.items())
    assert result.estimate["nested_mean"] == pytest.approx(nested) != result.estimate["mean"]
    assert f"(nested), the mean is {100 * nested:.1f}%" in Path("model/README.md").read_text().replace("\\", "")


def test_the_held_out_domain_influences_nothing(fit, ladder):
    first, second = noisy_sites("first"), noisy_sites("second")
    shutil.rmtree(second / "site1")
    stand_ins.write_images(second, ["site1"], ["b"], 70)  # other images, of one class, and many
    results = [fit(data, f"{data}-model", test_domain="site1", ladder=ladder("erm")) for data in (first, second)]
    assert results[0].estimate == results[1].estimate and same_weights("first-model", "second-model")


def test_where_labels_follow_only_each_sites_quirk_the_estimate_is_at_chance(fit, models):
    """In each site the class shows plainly, in two words that no other site has."""
    words = stand_ins.WORDS
    rng, rows = np.random.default_rng(0), []
    for site, row in np.ndindex(4, 100):
        text = " ".join([words[2 * site + row % 2], *rng.choice(words[8:], 4)])
        rows.append({"text": text, "label": "ab"[row % 2], "domain": f"site{site}"})
    estimate = fit(datasets.Dataset.from_list(rows), kinds=["text"]).estimate
    assert estimate["interval"][0] < 0.5 < estimate["interval"][1] and abs(estimate["mean"] - 0.5) < 0.2
    own_site = fit(datasets.Dataset.from_list(rows[:100]), "one", kinds=["text"]).estimate
    assert own_site["mean"] > 0.75 and not own_site["left_out"]
    assert "says nothing about a new one" in Path("one/README.md").read_text()


@pytest.mark.parametrize(
    ("task", "label", "metric"),
    [
        ("regression", lambda row: len(row["text"]) / 7, "mse"),
        ("multi_label", lambda row: row["label"] + "|long" * (len(row["text"]) > 25), "micro_f1"),
    ],
)
def test_other_tasks_from_an_object_that_train_can_repeat(task, label, metric, fit, ladder, text_table, cli):
    with text_table.open() as file:
        rows = [row | {"label": label(row)} for row in csv.DictReader(file)]
    data = load_domain_dataset(datasets.Dataset.from_list(rows), task=task).select(range(3, 75))
    assert fit(data, kinds=["text"], ladder=ladder("dgsam"), test_domain="toy").estimate["metric"] == metric
    cli("train", "model/recipe.yaml", "--output_dir", "again")
    assert same_weights("model", "again")


def test_two_domains_choose_on_validation_and_are_each_scored_from_the_other(fit):
    result = fit(skip_domain=["photo", "sketch"])
    assert "on source validation" in result.summary["findings"][0]
    assert result.estimate["left_out"] and not result.estimate["nested"] and result.estimate["interval"] is None
    assert result.estimate["rows"] == {"art_painting": 15, "cartoon": 15}


def test_many_domains_are_left_out_in_groups(fit, ladder):
    result = fit(noisy_sites("sites", sites=12, rows=6), ladder=ladder("dgsam"))
    assert len(result.leaderboard) == 2 and len(result.estimate["domains"]) == 12
    assert "each of 5 groups" in result.summary["findings"][0]


@pytest.mark.parametrize(
    ("shares", "metric"),
    [([5, 4], "accuracy"), ([9, 1], "auroc"), ([8, 4, 1], "balanced_accuracy"), ([3, 3, 2], "accuracy")],
)
def test_the_metric_suits_the_class_balance_of_the_source_domains(shares, metric):
    labels = [f"c{number}" for number, share in enumerate(shares) for _ in range(share)]
    rows = [{"text": "x", "label": label, "domain": domain} for domain in "abc" for label in labels]
    rows += [{"text": "y", "label": label, "domain": "test"} for label in ("c0", "new")] * 99
    data = load_domain_dataset(datasets.Dataset.from_list(rows))
    assert look_at(data, {"seed": 0, "test_domain": "test"}, None).metric == metric


def test_a_candidate_that_fails_does_not_end_the_fit(fit, ladder):
    result = fit(ladder=ladder(tuning={"wild": {"method": "erm", "max_steps": 3, "learning_rate": 1e30}}))
    assert (
        result.summary["not_tried"]["vit: probe, then wild"].startswith("It failed") and result.chosen == "vit: probe"
    )


def test_with_several_gpus_each_fold_of_tuning_gets_a_process(fit, ladder, monkeypatch, in_process):
    here = fit(output_dir="here", ladder=ladder("erm"), use_cpu=None, test_domain="photo").leaderboard
    run, places, one_at_a_time = subprocess.run, [], threading.Lock()

    def run_and_note(command, **options):
        with one_at_a_time:
            places.append(options["env"]["PLACE"])
            return run(command, **options)

    monkeypatch.setattr(subprocess, "run", run_and_note)
    monkeypatch.setattr(runs, "worker_slots", lambda _: [{"PLACE": "0"}, {"PLACE": "1"}])
    apart = fit(ladder=ladder("erm"), use_cpu=None, test_domain="photo").leaderboard
    assert [each["domains"] for each in apart] == [each["domains"] for each in here]
    assert len(places) == 6 and set(places) == {"0", "1"}


def test_names_stay_text_and_can_be_kept_from_the_hub(fit, hub, text_table, monkeypatch):
    Path("reviews.csv").write_text(text_table.read_text().replace(",toy\n", ",<img src=x>Leeds\n"))
    first = fit("reviews.csv", kinds=["text"])
    Path("model/README.md").write_text("An edited card does not stand in the way.")
    assert "&lt;img src=x&gt;Leeds" in (page := Path("model/report.html").read_text()) and "<img" not in page
    monkeypatch.setattr(runs.Runs, "run_here", None)  # a finished fit is pushed without another run
    pushed = fit("reviews.csv", kinds=["text"], hide_domain_names=True, push_to_hub=True, hub_token="good")
    files = hub.files
    assert pushed.hub_model_id == "someone/model"
    assert files["model.safetensors"] == Path("model/model.safetensors").read_bytes() and "tokenizer.json" in files
    assert f"{100 * first.estimate['mean']:.1f}% on average" in files["README.md"].decode()
    assert not any(word in content for content in files.values() for word in (b"Leeds", bytes(Path.cwd().parent)))


@pytest.mark.parametrize("name", ["README.md", "report.html", "model.safetensors", "_fit/notes.txt"])
def test_the_users_files_are_safe(name, fit):
    Path("model/_fit").mkdir(parents=True)
    Path("model", name).write_text("mine")
    with pytest.raises(UsageError, match="Choose another output_dir"):
        fit(overwrite_output_dir=True)
    assert Path("model", name).read_text() == "mine"


def test_another_run_or_other_data_is_replaced_only_on_request(fit, train):
    train()
    with pytest.raises(UsageError, match="holds an earlier run"):
        fit(output_dir="run")
    fit(output_dir="run", overwrite_output_dir=True)
    assert read_json("run/all_results.json")["updates"] == 0
    with pytest.raises(UsageError, match="a fit of other data"):
        fit(noisy_sites("sites"), "run")
    train("--overwrite_output_dir")
    assert not Path("run/fit.json").exists()
    with pytest.raises(UsageError, match="holds an earlier run"):
        fit(output_dir="run")


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"metric": "mse"}, "Valid: accuracy"),
        ({"method": "sam"}, "give a ladder"),
        ({"test_domain": "skech"}, "Did you mean 'sketch'"),
        ({"learning_rate": -1}, "learning_rate must be"),
        ({"seed": -1}, "seed must be"),
        ({"lerning_rate": 1}, "Did you mean"),
        ({"kinds": ["text"]}, "No model could be used"),
    ],
)
def test_bad_arguments_are_refused_before_any_run(given, message, fit):
    with pytest.raises(UsageError, match=message):
        fit(**given)
    assert not Path("model/_fit").exists()


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ({"probs": {}}, "Did you mean 'probes'"),
        ({"tuning": {"erm": {"method": "erm", "trainable": "last"}}}, "Unknown trainable"),
        ({"tuning": ["erm"]}, "must map"),
        ({"tuning": {"dgsam": {"method": "erm"}}}, "not what its name says"),
        ({"probes": {"a": {"validation_fraction": 0.5}}}, "same rows"),
        ({"probes": {"a": {"trainable": "all"}}}, "belongs under"),
    ],
)
def test_a_bad_ladder_is_refused(spec, message, fit, ladder):
    with pytest.raises(UsageError, match=message):
        fit(ladder=ladder(**spec))


def test_the_default_ladder_runs(fit):
    assert len(read_ladder(DEFAULT_LADDER, "image", True, None).models) == 3
    result = fit(ladder=DEFAULT_LADDER, max_steps=4, per_domain_batch_size=2, skip_domain=["photo", "sketch"])
    assert len(result.leaderboard) == 12 and not result.summary["not_tried"]


def test_other_data_weights_or_groups_are_never_taken_for_a_finished_fit(fit, models, text_table):
    def table(name="t.csv", patient=lambda row: f"{row % 4}-{row // 8}", label="positive"):
        header, *lines = text_table.read_text().replace("positive", label).splitlines()
        Path(name).write_text(
            "\n".join([f"{header},patient", *(f"{line},p{patient(n)}" for n, line in enumerate(lines))])
        )
        return name

    shutil.copytree(models["text"], "clients/acme/base")
    options = {"models": "clients/acme/base", "group_column": "patient", "calibrate": True, "skip_domain": "toy"}
    first = fit(table(), **options).summary
    card = Path("model/README.md").read_text()
    assert f"less {60 - first['rows']['refit']} kept for validation" in card and "acme" not in card
    regrouped = fit(table(patient=lambda row: f"{row % 4}-{9 if row == 4 else row // 8}"), **options).summary
    (base := AutoModel.from_pretrained("clients/acme/base")).embeddings.word_embeddings.weight.data.neg_()
    base.save_pretrained("clients/acme/base")
    assert len({first["refit"], regrouped["refit"], fit("t.csv", **options).summary["refit"]}) == 3
    fit(table("other.csv", label="glad"), overwrite_output_dir=True, **options)
    assert "glad" in read_json("model/config.json")["label2id"]


def test_two_domains_with_nothing_to_validate_on_are_refused(fit):
    with pytest.raises(UsageError, match="no validation rows to compare by"):
        fit(skip_domain=["photo", "sketch"], validation_fraction=0)


def test_a_kill_between_the_refit_and_its_delivery_does_not_keep_the_old_weights(fit, monkeypatch):
    def kill(*_):
        raise KeyboardInterrupt

    fit()
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("hf_dgsam.experiments.fit.delivery._summarize", kill)
        fit(noisy_sites("sites"), overwrite_output_dir=True)
    fit("sites")
    assert list(read_json("model/config.json")["label2id"]) == ["a", "b"]
