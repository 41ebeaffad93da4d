from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from sklearn.linear_model import LogisticRegression, Ridge
from torch import nn
from transformers import pipeline

import hf_dgsam
from hf_dgsam import Predictor
from hf_dgsam.metrics.table import ACCURACY
from hf_dgsam.serving.correction import LocalRows
from hf_dgsam.serving.label_step import find_correction
from hf_dgsam.tasks import TASKS
from hf_dgsam.tasks.outputs import Outputs
from tests.helpers import read_json
from tests.stand_ins import reviews


def local(task, logits, features, labels, groups=None):
    groups = np.arange(len(labels)) if groups is None else groups
    return LocalRows(
        TASKS[task],
        logits,
        features,
        labels[:, None].astype(float),
        groups,
        np.ones(len(labels)),
        np.zeros(logits.shape[1]),
        True,
    )


def design(features):
    variances = features.var(axis=0)
    scaled = (features - features.mean(axis=0)) / np.sqrt((variances + 0.1 * variances.mean()) * features.shape[1])
    return np.column_stack([scaled, np.ones(len(features))])


def shifted(count, seed):
    """A site at which the words mean something else."""
    frame = reviews(["new"], count, seed=seed)
    return frame.assign(
        label=frame.label.mask(frame.text.str.contains("good|great"), "sick").mask(frame.label == "sick", "healthy")
    )


@pytest.fixture
def adapt(cli):
    def run(model, frame, *flags, status=0):
        frame.to_csv("local.csv", index=False)
        data = ["--model_name_or_path", model, "--dataset_name", "local.csv", "--output_dir", "adapted"]
        return cli("adapt", *data, *flags, status=status)

    return run


def test_the_correction_of_classes_is_scikit_learns_logistic_regression():
    rng = np.random.default_rng(0)
    features, labels, rows = rng.normal(2, 3, size=(30, 50)), np.arange(30) % 3, np.arange(30)
    own = local("classification", np.zeros((30, 3)), features, labels)
    expected = LogisticRegression(C=1 / 0.1, fit_intercept=False, tol=1e-9).fit(design(features), labels)
    assert own.corrected(rows, own.fit(rows, 0.1)) == pytest.approx(
        expected.decision_function(design(features)), abs=1e-3
    )


@pytest.mark.parametrize("unit", [1e-6, 1e4])
def test_the_correction_of_numbers_is_a_ridge_of_the_residuals_and_the_head_takes_it_up(unit):
    rng, head = np.random.default_rng(0), nn.Linear(8, 1, dtype=torch.float64)
    features, labels, rows = rng.normal(2, 3, size=(30, 8)), unit * rng.normal(size=30), np.arange(30)
    head.load_state_dict({name: unit * each for name, each in head.state_dict().items()})
    before = head(torch.from_numpy(features)).detach().numpy()
    own = local("regression", before, features, labels)
    own.add_to_head(head, own.fit(rows, 3.0))
    ridge = Ridge(3.0 / 2, fit_intercept=False).fit(design(features), labels - before[:, 0])
    after = head(torch.from_numpy(features)).detach().numpy()
    assert (after - before)[:, 0] == pytest.approx(ridge.predict(design(features)), abs=1e-3 * unit)


def test_copies_within_a_group_show_no_gain():
    rng, outputs = np.random.default_rng(0), Outputs(["a", "b"])
    groups = np.repeat(np.arange(20), 5)
    tables = np.zeros((100, 2)), rng.normal(size=(20, 200))[groups], groups % 2
    assert find_correction(local("classification", *tables), outputs, ACCURACY, tables[0])[0]["after"] == 1
    assert find_correction(local("classification", *tables, groups), outputs, ACCURACY, tables[0])[0]["after"] < 0.75


def test_a_shifted_site_gets_a_better_ordinary_model(fitted, adapt, cli):
    rows, others = shifted(100, 1), shifted(200, 2)
    printed = adapt(fitted, rows)
    assert "The model was corrected" in printed.out and "mean size is" in printed.out
    found, old, new = read_json("adapted/adapt.json"), *map(Predictor.from_pretrained, (fitted, "adapted"))
    assert found["before"] == pytest.approx((old.predict(rows).prediction == rows.label).mean())
    before, after = (each.predict(others, coverage=0.9) for each in (old, new))
    scores = [(each.prediction == others.label).mean() for each in (before, after)]
    assert scores[1] > scores[0] + 0.3 and scores[1] == pytest.approx(found["after"], abs=0.1)
    assert np.mean(list(map(list.__contains__, after.prediction_set, others.label))) == pytest.approx(0.9, abs=0.07)
    assert found["set_size"] == pytest.approx(after.prediction_set.map(len).mean(), abs=0.1)
    served = pipeline("text-classification", "adapted")(others.text.head(5).tolist())
    assert [each["score"] for each in served] == pytest.approx(after.score.head(5).tolist(), abs=1e-5)

    others.to_csv("others.csv", index=False)
    printed = cli(
        "compare", fitted, "adapted", "--dataset_name", "others.csv", "--metric", "accuracy", "--output", "c.json"
    ).out
    mean = read_json("c.json")["mean"]
    assert [mean["a"], mean["b"]] == pytest.approx(scores) and "adapted is better on these rows" in printed


def test_intervals_without_bounds_are_given_no_size(probe, sources, adapt):
    model = probe(sources.assign(label=sources.text.str.len() / 7))
    rows = reviews(["new"], 10, seed=1).assign(label=np.arange(10) / 7, sampling_weight=[1, 9] * 5)
    printed = adapt(model, rows)
    assert read_json("adapted/adapt.json")["set_size"] is None and "nothing is ruled out" in printed.err
    assert "mean size" not in printed.out + Path("adapted/README.md").read_text()
    assert hf_dgsam.adapt(model, rows, output_dir="in_python")["set_size"] is None


def test_without_a_gain_the_weights_stay(fitted, adapt):
    assert "left unchanged" in adapt(fitted, reviews(["new"], 30, noise=0.1, seed=1)).out
    old, new = (load_file(Path(each, "model.safetensors")) for each in (fitted, "adapted"))
    assert old.keys() == new.keys() and all(torch.equal(old[name], new[name]) for name in old)


def test_a_class_that_the_labels_lack_keeps_its_logit(probe, sources, adapt):
    model = probe(sources.assign(label=sources.label.mask(sources.text.str.contains("lamp"), "broken")))
    rows = shifted(150, 1)
    assert "No row has broken" in adapt(model, rows[~rows.text.str.contains("lamp")]).out
    old, new = (load_file(Path(each, "model.safetensors"))["classifier.weight"] for each in (model, "adapted"))
    assert (old == new).all(dim=1).tolist() == [True, False, False]


@pytest.mark.parametrize(
    ("rows", "flags", "message"),
    [
        (reviews(["new"], 9), [], "10 labelled rows or more"),
        (reviews(["new"], 1001), [], "at most 1,000"),
        (reviews(["new"], 20).assign(patient=[1, 2] * 10), ["--group_column", "patient"], "3 groups or more"),
        (reviews(["new"], 20), ["--metric", "acuracy"], "accuracy"),
    ],
)
def test_refusals_write_no_model(rows, flags, message, fitted, adapt):
    assert message in adapt(fitted, rows, *flags, status=2).err and not list(Path().glob("adapted/*.safetensors"))


def test_no_model_is_overwritten(fitted, adapt):
    assert "own folder" in adapt(fitted, reviews(["new"]), "--output_dir", fitted, status=2).err
    adapt(fitted, reviews(["new"]))
    assert "overwrite" in adapt(fitted, reviews(["new"]), status=2).err


def rare_class_site(rng, rows):
    """The model knows the rare third class well, and is biased between the others."""
    labels = rng.choice(3, rows, p=[0.55, 0.38, 0.07])
    features = rng.normal(size=(rows, 40)) + 2.5 * np.eye(40)[labels]
    return 2.5 * features[:, :3] + [-3, 3, 3], features, labels


def test_a_rare_class_keeps_its_recall_and_the_reported_score_is_true_on_average():
    rng, outputs, found = np.random.default_rng(0), Outputs(["a", "b", "c"]), []
    logits, features, labels = rare_class_site(rng, 3000)
    for _ in range(20):
        own, head = local("classification", *rare_class_site(rng, 30)), nn.Linear(40, 3, dtype=torch.float64)
        head.load_state_dict({"weight": torch.zeros(3, 40), "bias": torch.zeros(3)})
        report, _, correction = find_correction(own, outputs, ACCURACY, own.logits)
        if correction is not None:
            own.add_to_head(head, correction)
        is_right = (logits + head(torch.from_numpy(features)).detach().numpy()).argmax(axis=1) == labels
        found.append([report["after"], is_right.mean(), is_right[labels == 2].mean()])
    (reported, true, recall), was_right = np.mean(found, axis=0), logits.argmax(axis=1) == labels
    assert true > was_right.mean() + 0.05 and reported == pytest.approx(true, abs=0.04)
    assert recall > was_right[labels == 2].mean() - 0.1
