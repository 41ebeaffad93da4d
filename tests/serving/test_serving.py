"""DataFrames, the notebook, ONNX, and the manual's page from end to end."""

import shlex
from pathlib import Path

import nbformat
import numpy as np
import onnxruntime
import pandas as pd
import pytest
from PIL import Image
from scipy.special import softmax
from tokenizers import Tokenizer
from transformers import pipeline

import hf_dgsam
from hf_dgsam import Predictor, load_domain_dataset
from hf_dgsam.errors import UsageError
from hf_dgsam.serving import to_onnx
from tests.helpers import REPOSITORY, read_json
from tests.stand_ins import reviews
from tests.test_docs import blocks


def test_a_dataframe_loads_as_its_file_does(sources):
    sources.to_csv("rows.csv", index=False)
    frame, file = (load_domain_dataset(each) for each in (sources.set_axis(sources.index[::-1]), "rows.csv"))
    assert (
        all(frame[name][:] == file[name][:] for name in sources) and frame.features["label"] == file.features["label"]
    )


def test_predictions_come_row_for_row_under_the_names_of_training(fit_probe, sources):
    result = fit_probe(
        sources.rename(columns={"text": "note", "domain": "ward"}), "model", text_column="note", domain_column="ward"
    )
    frame = reviews(["b", "a"], 10, seed=1).sample(frac=1, random_state=0).set_axis(list("xyzzy") * 4)
    found = result.predict(frame.rename(columns={"text": "note"}).assign(other="this is a book")[["other", "note"]])
    served = pipeline("text-classification", "model")(frame.text.tolist())
    assert found.index.equals(frame.index) and found.prediction.tolist() == [each["label"] for each in served]
    assert found.score.tolist() == pytest.approx([each["score"] for each in served], abs=1e-5)
    with pytest.raises(UsageError, match="text_column"):
        result.predict(frame, txt_column="text")


def test_the_notebook_runs_and_the_result_displays_itself(fit_probe, monkeypatch):
    reviews(["<b>a", "b", "c", "new"]).to_csv("reviews.csv", index=False)
    notebook, names = nbformat.read(REPOSITORY / "examples/new_site.ipynb", 4), {}
    nbformat.validate(notebook)
    monkeypatch.setattr(hf_dgsam, "fit", fit_probe)
    for cell in notebook.cells:
        if cell.cell_type == "code":
            exec(cell.source, names)
    assert names["accuracy"] > 0.8 and names["coverage"] > 0.8
    shown = names["result"]._repr_html_()
    assert f"{100 * names['result'].estimate['mean']:.1f}%" in shown and "<b>a" not in shown


@pytest.mark.parametrize("manual", ["docs", "tests/released/cc39313/manual"])
def test_the_manual_goes_from_a_fit_to_a_running_site(manual, cli, models):
    def write(name, frame):
        columns = {"domain": "hospital", "label": "diagnosis"}
        frame.rename(columns=columns).assign(patient=frame.index // 2).to_csv(name, index=False)

    write("scans.csv", reviews("abcd", noise=0.05))
    write("thirty_labels.csv", reviews(["new"], 30, seed=1))
    write("labelled.csv", reviews(["new", "next"], seed=2))
    (new := reviews(["new"], 12, seed=3)[["text"]]).to_csv("new_site.csv", index=False)
    page, tiny = (
        REPOSITORY / manual / "new-site.md",
        ["--models", models["text"], "--trainable", "none", "--probe_penalty", "0.001", "--use_cpu"],
    )
    for line in "".join(blocks(page, "bash")).replace("\\\n", "").splitlines():
        words = shlex.split(line)[1:]
        cli(*words, *tiny * (words[0] == "fit"))
    exec("".join(blocks(page, "python")), names := {})
    assert len(pd.read_csv("review.csv").prediction_set) == 12 and len(read_json("comparison.json")["domains"]) == 2

    # A server with neither torch nor transformers makes the same decisions.
    about, encoded = (
        read_json("model.onnx.json"),
        Tokenizer.from_file("model.onnx.tokenizer.json").encode_batch(new.text.tolist()),
    )
    inputs = {"input_ids": [each.ids for each in encoded], "attention_mask": [each.attention_mask for each in encoded]}
    inputs["token_type_ids"] = [each.type_ids for each in encoded]
    session = onnxruntime.InferenceSession("model.onnx")
    (logits,) = session.run(["logits"], {each.name: np.array(inputs[each.name]) for each in session.get_inputs()})
    place, expected = about["classes"].index("sick"), names["predictions"]
    is_sick = softmax(logits, axis=1)[:, place] > about["decision_thresholds"]["sick"]
    assert is_sick.tolist() == (logits.argmax(axis=1) == place).tolist() == (expected.prediction == "sick").tolist()
    sick = softmax(logits - about["logit_offsets"], axis=1)[:, place]
    assert sick == pytest.approx(expected.score_sick.to_numpy(), abs=1e-5)
    in_set = -np.log(sick) <= about["cuts_by_coverage"]["0.9"]
    assert in_set.tolist() == ["sick" in each for each in expected.prediction_set]


def test_an_image_model_is_served_from_its_description(train, cli, image_folder):
    train()
    cli("export", "--model_name_or_path", "run")
    about, paths = read_json("model.onnx.json"), sorted(map(str, image_folder.glob("photo/*/*")))[:7]
    steps = about["preprocessing"]
    size = steps["size"]["width"], steps["size"]["height"]
    pixels = np.array([Image.open(path).convert("RGB").resize(size, steps["resample"]) for path in paths])
    pixels = (pixels * steps["rescale_factor"] - steps["image_mean"]) / steps["image_std"]
    (logits,) = onnxruntime.InferenceSession("model.onnx").run(
        None, {"pixel_values": pixels.transpose(0, 3, 1, 2).astype("float32")}
    )
    # Pillow and torchvision resize to within one level of each other.
    expected = Predictor.from_pretrained("run").predict(pd.DataFrame({"image": paths}))
    assert softmax(logits, axis=1) == pytest.approx(
        expected[[f"score_{name}" for name in about["classes"]]].to_numpy(), abs=5e-3
    )
    assert "exists" in cli("export", "--model_name_or_path", "run", status=2).err


def test_a_graph_that_differs_from_the_model_is_not_written(fitted, cli, monkeypatch):
    real = to_onnx._trace

    def trace_and_change(graph, *more):
        real(graph, *more)
        graph.model.classifier.bias.data += 0.1

    monkeypatch.setattr(to_onnx, "_trace", trace_and_change)
    assert "nothing was written" in cli("export", "--model_name_or_path", fitted, status=2).err
    assert not list(Path().glob("model.onnx*"))
