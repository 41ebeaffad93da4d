"""A score measures the model, whatever its scale, script or direction."""

import itertools
import json
import time
import timeit
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from sklearn import metrics as reference
from transformers import EvalPrediction

from hf_dgsam.metrics.details import Details
from hf_dgsam.tasks import TASKS
from hf_dgsam.tasks.generation import Generation
from hf_dgsam.tasks.outputs import DomainOutputs, Outputs
from tests.helpers import Net, config, flat, make_trainer, trained, vector_data


def years():
    data = vector_data()
    return data.remove_columns("label").add_column("label", [2004.0 + each for each in data["label"]])


def year_model():
    model = Net(dtype=torch.float32, outputs=1)
    model.head.bias.data.fill_(2005)
    return model


def test_a_regression_is_trained_and_scored_in_full_precision():
    half, full = (trained(year_model(), years(), bf16=bf16, max_steps=10) for bf16 in (True, False))
    assert torch.allclose(flat(half.model), flat(full.model), atol=0.02, rtol=0)


def test_its_score_is_that_of_the_saved_model():
    trainer, saved = trained(year_model(), years(), bf16=True), year_model()
    saved.load_state_dict(trainer.model.state_dict())
    rows = years().with_format("torch")[:]
    expected = saved(rows["x"], rows["label"])
    assert trainer.evaluate({"all": years()})["eval_mse"] == pytest.approx(expected["loss"].item(), rel=1e-4)
    assert np.allclose(trainer.predict(years()).predictions, expected["logits"].detach(), atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    ("generated", "target", "expected"),
    [
        ("ฉันกินข้าว", "ฉันกินปลา", 2 * 5 / (7 + 7)),
        ("我喜欢猫。", "我喜欢狗。", 3 / 4),
        ("GPU很快", "gpu很慢", 2 / 3),
        ("किताब अच्छी", "कातिब अच्छी", 1 / 2),
        ("cafe\u0301", "café", 1),
    ],
)
def test_rouge_l_in_other_scripts(generated, target, expected):
    tokenizer = SimpleNamespace(batch_decode=lambda rows, **_: ["".join(map(chr, row)) for row in rows])
    prediction = EvalPrediction(*(np.array([list(map(ord, text))]) for text in (generated, target)))
    assert Generation(tokenizer).compute_metrics(prediction)["rouge_l"] == pytest.approx(expected)


@pytest.mark.parametrize(
    ("name", "is_error"),
    [
        *((name, True) for name in ("mae", "wer", "RMSE", "mae_years", "error_rate", "hd95", "logloss")),
        *((name, False) for name in ("f1", "rougeL", "neg_mean_squared_error", "error_detection_f1")),
    ],
)
def test_a_metric_has_one_direction(name, is_error, caplog):
    own = {"compute_metrics": lambda prediction: {name: len(prediction.label_ids)}, "eval_dataset": vector_data()}
    trainer = make_trainer(trainer=own, metric_for_best_model=f"eval_worst_{name}")
    assert trainer.evaluate()[f"eval_worst_{name}"] == (17 if is_error else 9)
    assert trainer.args.greater_is_better is not is_error and "a higher or a lower" not in caplog.text


def test_an_unknown_direction_is_asked_for(caplog):
    own = {"compute_metrics": lambda prediction: {"oddness": len(prediction.label_ids)}, "eval_dataset": vector_data()}
    stated = make_trainer(trainer=own, metric_for_best_model="worst_oddness", greater_is_better=False)
    assert stated.evaluate()["eval_worst_oddness"] == 17 and "a higher or a lower" not in caplog.text
    make_trainer(trainer=own, metric_for_best_model="worst_oddness").evaluate()
    assert "Is a higher or a lower oddness better?" in caplog.text
    assert config(metric_for_best_model="eval_york_recall_loss").greater_is_better  # a class named "loss"


def scores_of(task, logits, labels):
    rows, details = np.arange(len(labels)), Details(len(labels))
    found = DomainOutputs("", rows, 0.0 * rows, np.array(logits, float), np.reshape(labels, (len(rows), -1)), [])
    return TASKS[task].score(found, Outputs(None), details), details


@pytest.mark.parametrize(
    ("task", "labels", "answers"),
    [
        ("classification", [0] * 19 + [1], np.eye(2)),
        ("classification", [0, 1, 1, 1, 2, 2], np.eye(3)),
        ("multi_label", [[1, 0, 0], [1, 1, 0], [1, 1, 0], [0, 0, 1], [0, 0, 0]], itertools.product([-1, 1], repeat=3)),
        ("regression", [1.0, 2.0, 6.0], np.arange(7)[:, None]),
    ],
)
def test_the_constant_answer_is_the_best_of_all_constants(task, labels, answers):
    tried = [scores_of(task, [answer] * len(labels), labels) for answer in answers]
    without_baseline = {"ece", "pearson", "sensitivity", "specificity", "precision"}
    constant, pick = tried[0][1].constant, min if task == "regression" else max
    assert constant == pytest.approx({name: pick(scores[name] for scores, _ in tried) for name in constant})
    assert constant.keys() == {each.name for each in TASKS[task].metrics} - without_baseline


def test_the_constant_answer_stands_beside_the_scores(train, cli, image_folder):
    assert "(best constant answer)" in train("--test_domain", "photo").out
    assert "(best constant answer)" in Path("run/README.md").read_text()
    saved = ["--model_name_or_path", "run", "--dataset_name", image_folder, "--domains", "photo", "--html", "p.html"]
    row = next(line for line in cli("evaluate", *saved).out.splitlines() if "constant" in line)
    assert "33.3" in row and "Best constant answer" in Path("p.html").read_text()
    assert json.loads(Path("run/results.json").read_text())["details"]["test"]["photo"]["constant"]["auroc"] == 0.5


@pytest.mark.parametrize("seed", range(3))
def test_the_areas_are_scikit_learns_with_ties_too(seed):
    rng = np.random.default_rng(seed)
    truth, margins = rng.integers(2, size=60), rng.integers(-3, 4, size=60)
    scores, _ = scores_of("classification", np.stack([0 * margins, margins], axis=1), truth)
    assert scores["auroc"] == pytest.approx(reference.roc_auc_score(truth, margins))
    assert scores["average_precision"] == pytest.approx(reference.average_precision_score(truth, margins))


@pytest.mark.parametrize("scale", [1e-9, 1e16])
def test_a_probe_does_not_depend_on_the_targets_unit(scale):
    def error(unit):
        data = vector_data().map(lambda row: {"target": unit * row["x"][0]}, remove_columns="label")
        data = data.rename_column("target", "label")
        trainer = trained(Net(outputs=1), data, head_init="probe", trainable="none", probe_penalty=0.01)
        return trainer.score(data)["d1"]["mse"] / unit**2

    assert error(scale) == pytest.approx(error(1.0), rel=1e-3)


def test_many_classes_are_scored_quickly():
    """A fit scores many folds, and with a call of scikit-learn for each class that took most of a short limit."""
    rng = np.random.default_rng(0)
    logits, truth = rng.normal(size=(600, 150)), np.arange(600) % 150

    def by_class():
        return [reference.roc_auc_score(truth == each, logits[:, each]) for each in range(150)]

    ours, theirs = (
        min(timeit.repeat(work, number=1, repeat=3, timer=time.process_time))
        for work in (lambda: scores_of("classification", logits.copy(), truth), by_class)
    )
    assert ours < theirs


def test_a_model_that_is_right_at_its_threshold_is_not_guessing(caplog):
    data = vector_data().map(lambda row: {"label": int(row["x"][0] > 1)})
    model = Net(outputs=2)
    model.body.weight.data, model.body.bias.data = torch.eye(6, 4).double(), -torch.ones(6).double()
    model.head.weight.data, model.head.bias.data = torch.eye(2, 6).flip(0).double(), torch.tensor([3.0, 0]).double()
    model.head.weight.data[0] = 0
    model.config = SimpleNamespace(decision_thresholds={"1": torch.tensor(-3.0).sigmoid().item()})
    trainer = make_trainer(model, data)
    trainer.state.global_step = 1
    assert trainer.evaluate(data)["eval_balanced_accuracy"] == 1 and "guessing" not in caplog.text
