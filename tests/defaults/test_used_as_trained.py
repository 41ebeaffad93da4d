"""Every command reads data as the model's own was read, however the model was made."""

import shutil
import uuid
from pathlib import Path

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import transformers
from PIL import Image

from hf_dgsam import Predictor, leave_one_domain_out, load_domain_dataset
from tests import stand_ins
from tests.helpers import read_json, trained
from tests.stand_ins import reviews

SITES = ["Bath", "Hull", "Leeds"]


def notes(sites=SITES):
    frame = reviews(sites, 40).rename(columns={"text": "note", "label": "finding", "domain": "ward"})
    return frame.assign(bed=[f"{site}{row // 8}" for row, site in enumerate(frame.ward)])


@pytest.fixture(params=["train", "fit", "script", "soup", "adapt", "earlier release"])
def model(request, probe, fit_probe, cli, models):
    """A folder `model`, from the columns of `notes`, without the site York."""
    columns = {"text_column": "note", "label_column": "finding", "domain_column": "ward"}
    flags = [word for key, value in columns.items() for word in (f"--{key}", value)] + ["--group_column", "bed"]
    if request.param == "fit":
        fit_probe(notes(), group_column="bed", **columns)
    elif request.param == "script":
        splits = leave_one_domain_out(load_domain_dataset(notes(), **columns), None, group_column="bed")
        trained(models["text"], splits["train"], head_init="probe", probe_penalty=1e-3, learning_rate=1e-6).save_model(
            "model"
        )
    else:
        probe(notes(), *flags, output_dir="run" if request.param in ("soup", "adapt") else "model")
    if request.param in ("soup", "adapt"):
        notes(["Ely"]).to_csv("local.csv", index=False)
        data = ["--model_name_or_path", "run", "--dataset_name", "local.csv", *flags]
        cli(
            request.param,
            *(["run", shutil.copytree("run", "twin")] if request.param == "soup" else data),
            "--output_dir",
            "model",
        )
    if request.param == "earlier release":
        Path("model/data_description.json").unlink(missing_ok=True)


def test_columns_groups_and_training_sites_are_remembered(model, cli, predict):
    rows = notes(["Bath", "York"]).assign(text="a book", image="missing.png")
    assert (predict("model", rows).prediction == rows.finding).mean() > 0.8
    assert (Predictor.from_pretrained("model").predict(rows).prediction == rows.finding).mean() > 0.8

    rows.assign(finding=rows.finding.mask(rows.bed.isin(["York5", "York6"]), "sick")).to_csv("rows.csv", index=False)
    for name, flags in {"default": [], "given": ["--group_column", "bed"]}.items():
        data = ["--model_name_or_path", "model", "--dataset_name", "rows.csv", "--domains", "York", *flags]
        Path(name).write_text(cli("evaluate", *data).out)
    assert Path("default").read_text() == Path("given").read_text()

    cli("evaluate", "--model_name_or_path", "model", "--dataset_name", "rows.csv", "--output", "scores.json")
    scores = read_json("scores.json")
    assert scores["test_accuracy"] == scores["test_York_accuracy"] < scores["trained_accuracy"]


def test_compare_and_adapt_keep_the_groups(probe, cli):
    probe(frame := reviews(SITES, 40).assign(bed=np.arange(120) // 8), "--group_column", "bed")
    probe(frame, "--group_column", "bed", "--probe_penalty", 100, output_dir="firm")
    for name, flags in {"default": [], "given": ["--group_column", "bed"]}.items():
        cli("compare", "run", "firm", "--dataset_name", "train.csv", "--metric", "ece", "--output", name, *flags)
    assert read_json("default") == read_json("given")
    frame.head(16).assign(domain="Ely").to_csv("two_beds.csv", index=False)
    data = ["--model_name_or_path", "run", "--dataset_name", "two_beds.csv", "--output_dir", "adapted"]
    assert "3 groups or more" in cli("adapt", *data, status=2).err


def test_a_colour_keeps_its_class_when_masks_are_saved_with_a_palette(train, models, cli):
    rng, colours = np.random.default_rng(0), np.array([[0, 0, 0], [255, 0, 0], [0, 0, 255]], np.uint8)
    for row in range(12):
        places = rng.integers(0, 3, (2, 2)).repeat(16, 0).repeat(16, 1).astype(np.uint8)
        Image.fromarray(colours[places]).save(f"{row}.png")
        (indexed := Image.fromarray(places, "P")).putpalette(colours.ravel().tolist())
        indexed.save(f"p{row}.png")
    for name, prefix in {"rgb": "", "palette": "p"}.items():
        rows = [(f"{row}.png", f"{prefix}{row}.png", "ab"[row % 2]) for row in range(12)]
        pd.DataFrame(rows, columns=["image", "mask", "domain"]).to_csv(f"{name}.csv", index=False)
    train("--dataset_name", "rgb.csv", "--task", "segmentation", "--model_name_or_path", models["resnet"])
    for name in ("rgb", "palette"):
        cli("evaluate", "--model_name_or_path", "run", "--dataset_name", f"{name}.csv", "--output", f"{name}.json")
    assert read_json("rgb.json") == read_json("palette.json")


@pytest.mark.parametrize("values", [(0, 1), (False, True), (-3, 10), ("0", "1")])
def test_predictions_have_the_labels_type(values, fit_probe):
    frame = reviews(SITES, 30)
    frame["label"] = frame.label.map(dict(zip(("healthy", "sick"), values, strict=True)))
    found = fit_probe(frame).predict(frame, coverage=0.9)
    assert (found.prediction == frame.label).mean() > 0.8 and type(found.prediction.tolist()[0]) is type(values[0])


def test_pipeline_and_onnx_decide_as_predict_does(screening, fit_probe, predict, cli):
    fit_probe(screening)
    ours, texts = predict("model", screening), screening.text.tolist()
    assert (ours.prediction[screening.label == "cancer"] == "cancer").mean() > 0.5
    assert ours.score_cancer.mean() == pytest.approx(0.1, abs=0.03)
    served = transformers.pipeline("text-classification", "model")
    assert [each["label"] for each in served(texts, batch_size=100)] == ours.prediction.tolist()
    cli("export", "--model_name_or_path", "model")
    session, tokens = onnxruntime.InferenceSession("model.onnx"), served.tokenizer(texts, return_tensors="np")
    logits = session.run(None, {each.name: tokens[each.name] for each in session.get_inputs()})[0]
    assert b"site-packages" not in Path("model.onnx").read_bytes()
    assert np.array(read_json("model.onnx.json")["classes"])[logits.argmax(1)].tolist() == ours.prediction.tolist()


def test_an_adapter_whose_base_has_changed_is_refused(train, models, cli, image_folder):
    shutil.copytree(models["vit"], "base")
    train("--model_name_or_path", "base", "--lora_r", 2, "--merge_adapter", "false")
    words = ["evaluate", "--model_name_or_path", "run", "--dataset_name", image_folder]
    cli(*words)
    stand_ins.vit(num_labels=5).save_pretrained("base")
    assert "other weights" in cli(*words, status=2).err


def test_a_missing_flag_column_is_not_taken_for_absent(probe, cli):
    frame = reviews(SITES, 30)
    frame = frame.assign(sick=1 * (frame.label == "sick"), toy=1 * frame.text.str.contains("toy"))
    frame = frame.assign(lamp=1 * frame.text.str.contains("lamp")).drop(columns="label")
    probe(frame, "--task", "multi_label", "--label_column", "sick,toy,lamp")
    frame.drop(columns="lamp").to_csv("rows.csv", index=False)
    for flags in ([], ["--label_column", "sick,toy"]):
        assert (
            "lamp" in cli("evaluate", "--model_name_or_path", "run", "--dataset_name", "rows.csv", *flags, status=2).err
        )


def test_one_default_metric_sees_the_imbalance_within_each_site(fit_probe, cli):
    frame = reviews([*SITES, "York"], 120)
    is_common = (frame.label == "sick") == frame.domain.isin(SITES[:2])
    (frame := frame[is_common | (frame.index % 8 == 0)]).to_csv("rows.csv", index=False)
    metric = fit_probe(frame, test_domain="York").estimate["metric"]
    cli("compare", "model", "model", "--dataset_name", "rows.csv", "--output", "c.json")
    data = ["--model_name_or_path", "model", "--dataset_name", "rows.csv", "--domains", "York"]
    cli("adapt", *data, "--output_dir", "adapted")
    assert metric == read_json("c.json")["metric"] == read_json("adapted/adapt.json")["metric"] != "accuracy"


def test_predict_keeps_the_users_cells_and_its_own_output_is_read_back(probe, cli):
    frame = reviews(SITES, 30)
    probe(frame := frame.assign(label=frame.label.map({"sick": "+ve", "healthy": "-ve"})))
    codes = {"code": "250.10", "batch": "1E3", "phone": "+442071", "zip": "007"}
    frame.assign(domain="Ely", **codes).to_csv("rows.csv", index=False)
    cli("predict", "--model_name_or_path", "run", "--dataset_name", "rows.csv", "--output", "p.csv")
    assert pd.read_csv("p.csv", dtype=str)[list(codes)].iloc[0].to_dict() == codes
    cli("adapt", "--model_name_or_path", "run", "--dataset_name", "p.csv", "--output_dir", "adapted")
    assert read_json("adapted/adapt.json")["before"] > 0.8


@pytest.mark.parametrize("form", [np.asarray, lambda image: {"bytes": Path(image.filename).read_bytes(), "path": None}])
def test_a_frames_unused_columns_and_forms_of_images_change_no_prediction(form, train, image_folder):
    train()
    paths, predictor = sorted(map(str, image_folder.rglob("0.png"))), Predictor.from_pretrained("run")
    unused = {
        "month": pd.period_range("2020-01", periods=12, freq="M"),
        "key": [uuid.UUID(int=row) for row in range(12)],
        "count": pd.arrays.SparseArray([0] * 11 + [1]),
    }
    frame = pd.DataFrame({"image": [form(Image.open(path)) for path in paths], **unused})
    pd.testing.assert_frame_equal(predictor.predict(frame), predictor.predict(pd.DataFrame({"image": paths})))


def test_further_training_and_sharpness_read_each_models_own_input(probe, cli):
    frame = notes().rename(columns={"finding": "label", "ward": "domain"}).assign(text=lambda rows: rows.bed + " toy")
    probe(frame, "--text_column", "note", "--group_column", "bed")
    probe(frame, "--model_name_or_path", "run", output_dir="further")
    assert read_json("further/data_description.json") == read_json("run/data_description.json")
    probe(frame, output_dir="other")
    small = ["--dataset_name", "train.csv", "--max_rows", 4, "--probes", 2, "--lanczos_steps", 1, "--ascent_steps", 1]
    for folder, names in {"both": ["run", "other"], "one": ["other"]}.items():
        cli("sharpness", "--model_name_or_path", *names, *small, "--output_dir", folder)
    assert read_json("both/sharpness.json")["models"]["other"] == read_json("one/sharpness.json")["models"]["other"]


@pytest.mark.parametrize("has_flags", [False, True])
def test_the_printed_command_reads_back_the_rows_that_were_chosen_for_labelling(has_flags, probe, cli):
    frame = notes().assign(
        sick=lambda rows: 1 * (rows.finding == "sick"), toy=lambda rows: 1 * rows.note.str.contains("toy")
    )
    labels = ["sick,toy", "--task", "multi_label"] if has_flags else ["finding"]
    probe(frame, "--text_column", "note", "--domain_column", "ward", "--label_column", *labels)
    frame.assign(other=frame.note, note="a book", ward="Ely", finding="", sick="", toy="").to_csv(
        "rows.csv", index=False
    )
    flags = ["--dataset_name", "rows.csv", "--text_column", "other", "--to_label", 40, "--output", "p.csv"]
    command = cli("predict", "--model_name_or_path", "run", *flags).out.splitlines()[-1]
    table = pd.read_csv("p.csv")
    table["label" if has_flags else "finding"] = table.prediction.head(40)
    table.to_csv("p.csv", index=False)
    cli(*command.split()[1:])
    assert [read_json("adapted/adapt.json")[key] for key in ("rows", "before")] == [40, 1]


def test_adapt_does_not_take_blank_flags_for_unlabelled_rows(probe, cli):
    frame = reviews(SITES, 30)
    frame = frame.assign(sick=1 * (frame.pop("label") == "sick"), toy=1 * frame.text.str.contains("toy"))
    probe(frame, "--task", "multi_label", "--label_column", "sick,toy")
    frame.assign(domain="Ely", toy=frame.toy.map({1: "1", 0: ""})).to_csv("rows.csv", index=False)
    words = ["adapt", "--model_name_or_path", "run", "--dataset_name", "rows.csv", "--output_dir", "adapted"]
    assert "toy" in cli(*words, status=2).err
