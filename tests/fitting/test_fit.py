import csv
import shutil
from pathlib import Path

import datasets
import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file
from transformers import AutoModel, pipeline

import hf_dgsam
from hf_dgsam import load_domain_dataset
from hf_dgsam.data.splits import leave_one_domain_out
from hf_dgsam.errors import UsageError
from hf_dgsam.fitting import runs
from hf_dgsam.fitting.answers import next_steps
from hf_dgsam.fitting.problem import Problem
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


def test_the_command_delivers_a_model_that_pipeline_serves_and_train_repeats(cli, models):
    data = noisy_sites("sites")
    flags = ["--models", "no/such", models["vit"], "--max_steps", 3, "--test_domain", "site3", "--bf16", "false"]
    Path("no/such").mkdir(parents=True)
    printed = cli("fit", data, "--output_dir", "model", *flags)
    stored = read_json("model/fit.json")
    assert "Skipping such: fine-tuned" in printed.err and "A usable model is in model" in printed.out
    names = {"vit: probe", "vit: fine-tuned", "colour and size alone", "best constant answer"}
    assert stored["format_version"] == 1 and {each["name"] for each in stored["leaderboard"]} == names
    assert list(stored["estimate"]["domains"]) == ["site0", "site1", "site2"]
    shown = [printed.out, *(Path("model", name).read_text() for name in ("README.md", "report.html"))]
    assert all(stored["verdict"] in each for each in shown) and "At site3, which took no part" in stored["verdict"]

    files, served = sorted(data.glob("site3/*/*")), pipeline("image-classification", "model")
    right = [served(str(path))[0]["label"] == path.parent.name for path in files]
    assert np.mean(right) == read_json("model/all_results.json")["test_accuracy"] == stored["held_out"]["site3"]
    cli("train", "model/recipe.yaml", "--output_dir", "again")
    assert same_weights("model", "again") and not list(Path("model/_fit").rglob("*.safetensors"))


def test_the_held_out_domain_influences_nothing(fit):
    first, second = noisy_sites("first"), noisy_sites("second")
    shutil.rmtree(second / "site1")
    stand_ins.write_images(second, ["site1"], ["b"], 70)  # other images, of one class, and many
    results = [fit(data, f"{data}-model", test_domain="site1", max_steps=3) for data in (first, second)]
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
def test_other_tasks_from_an_object_that_train_can_repeat(task, label, metric, fit, text_table, cli):
    with text_table.open() as file:
        rows = [row | {"label": label(row)} for row in csv.DictReader(file)]
    data = load_domain_dataset(datasets.Dataset.from_list(rows), task=task).select(range(3, 75))
    assert fit(data, kinds=["text"], max_steps=3, test_domain="toy").estimate["metric"] == metric
    cli("train", "model/recipe.yaml", "--output_dir", "again")
    assert same_weights("model", "again")


def test_a_probes_estimate_is_that_of_probes_which_train_makes_without_each_site(fit, models):
    result = fit(data := noisy_sites("sites"), probe_penalty=0.05)
    for site, score in result.estimate["domains"].items():
        splits = leave_one_domain_out(load_domain_dataset(data), site, validation_fraction=0)
        trainer = trained(models["vit"], splits["train"], head_init="probe", trainable="none", probe_penalty=0.05)
        assert trainer.score(splits["test"])[site]["accuracy"] == score


def test_two_domains_are_each_scored_from_the_other(fit):
    result = fit(skip_domain=["photo", "sketch"])
    assert result.estimate["left_out"] and result.estimate["interval"] is None and "cannot bound" in result.verdict
    assert result.estimate["rows"] == {"art_painting": 15, "cartoon": 15}


def test_many_domains_are_left_out_in_groups(fit, without_probes):
    result = fit(noisy_sites("sites", sites=12, rows=6), max_steps=3)
    assert len(result.estimate["domains"]) == 12 and "The estimate is from 5 runs" in " ".join(
        result.summary["findings"]
    )


def test_a_class_that_only_a_left_out_site_has_keeps_the_others_in_their_places(fit, without_probes):
    rows = stand_ins.reviews("abc", 60).drop_duplicates("text", ignore_index=True)
    rows.loc[rows.index[rows.domain == "a"][:5], "label"] = "absent"
    fit(rows, kinds=["text"], max_steps=60, learning_rate=0.01, head_learning_rate=0.01, metric="accuracy")
    with np.load("model/left_out_outputs.npz") as file:
        guesses, labels = (
            each[file["domains"] == "a"] for each in (file["logits"].argmax(axis=1), file["labels"][:, 0])
        )
    assert 0 not in guesses and (guesses == labels)[labels > 0].mean() > 0.9


@pytest.mark.parametrize("tunes", [False, True])
def test_without_a_site_it_trains_as_one_and_says_what_that_cannot_tell(tunes, fit, image_folder, caplog, request):
    more = request.getfixturevalue("without_probes") or {"max_steps": 3} if tunes else {}
    assert "says nothing about a new one" in fit(image_folder / "photo", "folder", **more).verdict
    rows = stand_ins.reviews("ab", 300).rename(columns={"domain": "hospital"})
    result = fit(rows, kinds=["text"], **more)
    assert not result.estimate["left_out"] and "If 'hospital' does, set domain_column" in caplog.text


def test_several_columns_make_one_site_and_the_model_remembers_them(cli, models):
    rows = stand_ins.reviews(["Leeds", "York"], 80).rename(columns={"domain": "hospital"}).drop_duplicates("text")
    rows.assign(scanner=["01", "02"] * (len(rows) // 2) + ["01"] * (len(rows) % 2)).to_csv("rows.csv", index=False)
    flags = ["--models", models["text"], "--trainable", "none", "--domain_column", "hospital", "scanner"]
    cli("fit", "rows.csv", "--output_dir", "model", *flags, "--test_domain", "York / 02")
    assert list(read_json("model/fit.json")["estimate"]["domains"]) == ["Leeds / 01", "Leeds / 02", "York / 01"]
    assert "York / 02" in cli("evaluate", "--model_name_or_path", "model", "--dataset_name", "rows.csv").out
    cli("train", "model/recipe.yaml", "--output_dir", "again")
    assert same_weights("model", "again")


def test_the_next_steps_for_an_object_are_all_python_and_run(fit, models):
    rows, new = stand_ins.reviews("abc", 60, noise=0.1), stand_ins.reviews(["new"], 40, seed=1)
    shutil.copytree(models["text"], "base")
    steps = list(next_steps(fit(rows, models=["base"]).summary))
    names = {"hf_dgsam": hf_dgsam, "YOUR_DATA": rows, "NEW_ROWS": new[["text"]], "LABELLED_ROWS": new}
    results = [eval(step.command, names) for step in steps]
    assert (
        len(results[-1].prediction_set) == 40 and Path("model_2/fit.json").exists() and Path("model_adapted").exists()
    )


@pytest.mark.parametrize(
    ("shares", "metric"),
    [([5, 4], "accuracy"), ([9, 1], "auroc"), ([8, 4, 1], "balanced_accuracy"), ([3, 3, 2], "accuracy")],
)
def test_the_metric_suits_the_class_balance_of_the_source_domains(shares, metric):
    labels = [f"c{number}" for number, share in enumerate(shares) for _ in range(share)]
    rows = [{"text": "x", "label": label, "domain": domain} for domain in "abc" for label in labels]
    rows += [{"text": "y", "label": label, "domain": "test"} for label in ("c0", "new")] * 99
    data = load_domain_dataset(datasets.Dataset.from_list(rows))
    assert Problem(data, {"seed": 0, "test_domain": "test"}, None).metric == metric


def test_a_contender_that_fails_does_not_end_the_fit(fit):
    result = fit(max_steps=30, learning_rate=1e30, head_learning_rate=1e30)
    assert result.summary["not_tried"]["vit: fine-tuned"].startswith("It failed") and result.chosen == "vit: probe"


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
        ({"ladder": "ladder.yaml"}, "trainable=none"),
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
    assert not list(Path("model").glob("_fit/*/"))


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
    assert f"{first['rows']['refit']} of the 60 rows" in card and "acme" not in card
    regrouped = fit(table(patient=lambda row: f"{row % 4}-{9 if row == 4 else row // 8}"), **options).summary
    (base := AutoModel.from_pretrained("clients/acme/base")).embeddings.word_embeddings.weight.data.neg_()
    base.save_pretrained("clients/acme/base")
    assert len({first["refit"], regrouped["refit"], fit("t.csv", **options).summary["refit"]}) == 3
    fit(table("other.csv", label="glad"), overwrite_output_dir=True, **options)
    assert "glad" in read_json("model/config.json")["label2id"]


def test_a_kill_between_the_refit_and_its_delivery_does_not_keep_the_old_weights(fit, monkeypatch):
    def kill(*_):
        raise KeyboardInterrupt

    fit()
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("hf_dgsam.fitting.summary.Findings.summary", kill)
        fit(noisy_sites("sites"), overwrite_output_dir=True)
    fit("sites")
    assert list(read_json("model/config.json")["label2id"]) == ["a", "b"]
