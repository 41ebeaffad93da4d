"""Each score against scikit-learn or a direct computation, from logits that the test computes itself."""

import math
from pathlib import Path

import datasets
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from sklearn import metrics as sk
from torch import nn
from transformers import PretrainedConfig

from hf_dgsam.metrics.details import auroc_interval, wilson_interval
from hf_dgsam.tasks import CLASSIFICATION
from tests.helpers import Net, make_trainer, read_json, scored, trained, vector_data

SIZES = [47, 61, 30]
TASKS = ("three classes", "two classes", "several labels")


class SeveralLabels(Net):
    def __init__(self):
        super().__init__()
        self.config = PretrainedConfig(problem_type="multi_label_classification", num_labels=3)

    def forward(self, x, labels=None):
        logits = super().forward(x)["logits"]
        return {"loss": nn.functional.binary_cross_entropy_with_logits(logits, labels.double()), "logits": logits}


def case(task, seed=0):
    data = vector_data(SIZES, seed)
    if task == "three classes":
        return Net(), data
    if task == "two classes":
        model = Net(outputs=2)
        model.config = PretrainedConfig(num_labels=2)
        return model, data.map(lambda row: {"label": int(row["label"] == 2)})
    flags = np.array(data["x"])[:, :3] + np.random.default_rng(seed).normal(size=(len(data), 3)) > 1
    return SeveralLabels(), data.remove_columns("label").add_column("label", flags.astype(float).tolist())


def logits_of(model, data):
    return Net.forward(model, torch.tensor(list(data["x"])))["logits"].detach()


def calibration_error(confidence, right):
    bins = np.minimum((confidence * 15).astype(int), 14)
    return sum(abs((confidence - right)[bins == each].sum()) for each in range(15)) / len(confidence)


def expected_scores(task, logits, truth):
    if task == "several labels":
        scores, predicted = logits.sigmoid().numpy(), logits.numpy() > 0
        own = {
            "micro_f1": sk.f1_score(truth, predicted, average="micro"),
            "auroc": sk.roc_auc_score(truth, scores),
            "average_precision": sk.average_precision_score(truth, scores),
            "ece": calibration_error(scores.ravel(), truth.ravel()),
        }
    else:
        scores, predicted = logits.softmax(1).numpy(), logits.argmax(1).numpy()
        ranked = scores[:, 1] if task == "two classes" else scores
        own = {
            "balanced_accuracy": sk.balanced_accuracy_score(truth, predicted),
            "auroc": sk.roc_auc_score(truth, ranked, multi_class="ovr"),
            "average_precision": sk.average_precision_score(truth, ranked),
            "ece": calibration_error(scores.max(1), predicted == truth),
        }
    recalls = {f"recall_{n}": each for n, each in enumerate(sk.recall_score(truth, predicted, average=None))}
    macro_f1 = sk.f1_score(truth, predicted, average="macro")
    return {"accuracy": sk.accuracy_score(truth, predicted), "macro_f1": macro_f1, **own, **recalls}, predicted


@pytest.mark.parametrize("task", TASKS)
def test_every_metric_equals_scikit_learns(task):
    """The two-rank test calls this on each rank."""
    model, data = case(task)
    trainer = make_trainer(model, data, per_device_eval_batch_size=7)
    metrics, scores, by_domain = trainer.evaluate(data), trainer.score(data), []
    for domain in ("d0", "d1", "d2"):
        rows = data.select(np.flatnonzero(np.array(data["domain"]) == domain))
        truth = np.array(list(rows["label"]))
        expected, predicted = expected_scores(task, logits_of(model, rows), truth)
        by_domain.append(expected)
        measured = {key.replace("LABEL_", ""): value for key, value in metrics.items()}
        assert {name: measured[f"eval_{domain}_{name}"] for name in expected} == pytest.approx(expected, abs=1e-9)
        details = scores[domain].details
        assert details.rows == len(rows)
        if task == "several labels":
            matrices = sk.multilabel_confusion_matrix(truth, predicted).reshape(3, 4)
            assert np.array_equal(list(details.label_counts.values()), matrices)
        else:
            matrix = sk.confusion_matrix(truth, predicted)
            assert details.confusion == [(*cell, matrix[cell]) for cell in zip(*matrix.nonzero(), strict=True)]
    assert metrics["eval_auroc"] == pytest.approx(np.mean([each["auroc"] for each in by_domain]))
    assert metrics["eval_worst_auroc"] == pytest.approx(min(each["auroc"] for each in by_domain))
    assert metrics["eval_worst_ece"] == pytest.approx(max(each["ece"] for each in by_domain))


def test_the_positive_class_can_be_the_first():
    model, data = case("two classes")
    data = data.cast_column("label", datasets.ClassLabel(names=["ill", "well"])).remove_columns("domain")
    trainer = make_trainer(model, data.add_column("domain", ["a"] * len(data)), positive_class="Ill")
    expected = sk.average_precision_score(np.array(data["label"]) == 0, logits_of(model, data).softmax(1)[:, 0])
    assert trainer.evaluate(data)["eval_all_average_precision"] == pytest.approx(expected), "and no domain column"
    with pytest.raises(ValueError, match="Did you mean 'ill'"):
        make_trainer(model, trainer.train_dataset, positive_class="il").train()


def test_a_site_with_one_class_is_left_out_of_the_mean(caplog):
    model, data = case("two classes")
    data = data.filter(lambda row: row["domain"] != "d0" or row["label"] == 0)
    metrics = make_trainer(model, data).evaluate(data)
    for name in ("balanced_accuracy", "auroc", "average_precision"):
        assert math.isnan(metrics[f"eval_d0_{name}"])
        assert metrics[f"eval_{name}"] == pytest.approx((metrics[f"eval_d1_{name}"] + metrics[f"eval_d2_{name}"]) / 2)
    assert "undefined in d0" in caplog.text


@pytest.mark.parametrize(("metric", "best"), [("auroc", max), ("worst_ece", min), ("ece", min), ("recall_1", max)])
def test_any_metric_chooses_the_checkpoint(metric, best):
    steps = {"eval_strategy": "steps", "eval_steps": 1, "save_strategy": "steps", "save_steps": 1, "learning_rate": 1}
    extra = {"eval_dataset": vector_data(SIZES, 1)}
    trainer = trained(trainer=extra, load_best_model_at_end=True, metric_for_best_model=metric, **steps)
    values = [entry[f"eval_{metric}"] for entry in trainer.state.log_history if "eval_loss" in entry]
    assert len(set(values)) > 1 and trainer.state.best_metric == best(values)


def test_a_sweep_chooses_and_reports_by_them_and_tells_its_progress(cli, write_sweep, in_process):
    recipe = {"metric_for_best_model": "ece", "stratify": True}
    told = cli("sweep", write_sweep(recipe=recipe, test_domains=["photo", "sketch"]))
    assert "left." in told.out + told.err and "held out" in told.out + told.err
    report = cli("report", "sweep", "--metric", "auroc").out
    path = next(path for path in Path("sweep").rglob("results.json") if "photo" in str(path))
    chosen = min(read_json(path)["history"], key=lambda each: each["validation"]["ece"])
    assert f"{chosen['test']['photo']['auroc']:.3f}"[:4] in report and f"step {chosen['step']}" in report


@pytest.mark.parametrize(("right", "rows"), [(0, 5), (17, 40), (40, 40)])
def test_the_interval_of_an_accuracy_is_wilsons(right, rows):
    expected = stats.binomtest(right, rows).proportion_ci(method="wilson")
    assert wilson_interval(right, rows) == pytest.approx(tuple(expected), abs=1e-6)


def test_the_interval_of_an_auroc_covers_the_truth():
    rng, truth, covered = np.random.default_rng(0), stats.norm.cdf(1.5 / math.sqrt(2)), []
    for _ in range(400):
        area = (rng.normal(1.5, size=(15, 1)) > rng.normal(size=90)).mean()
        low, high = auroc_interval(area, 15, 90)
        covered.append(low <= truth <= high)
    assert 0.93 <= np.mean(covered) <= 0.99


@pytest.mark.parametrize("task", TASKS)
def test_the_temperature_minimises_the_validation_loss_and_is_in_the_weights(task):
    validation, settings = case(task, seed=1)[1], {"max_steps": 30, "learning_rate": 1.0, "method": "erm"}
    plain = trained(*case(task), {"eval_dataset": validation}, **settings)
    calibrated = make_trainer(*case(task), {"eval_dataset": validation}, calibrate=True, **settings)
    temperature = calibrated.train().metrics["temperature"]
    assert abs(temperature - 1) > 0.02
    assert torch.allclose(logits_of(calibrated.model, validation), logits_of(plain.model, validation) / temperature)
    lowest = calibrated.evaluate()["eval_loss"]
    for factor in (1.02, 0.98 / 1.02):
        for parameter in calibrated.model.head.parameters():
            parameter.data *= factor
        assert calibrated.evaluate()["eval_loss"] > lowest


@pytest.mark.parametrize("task", TASKS[1:])
def test_no_other_threshold_does_better_on_validation(task):
    validation = case(task, seed=1)[1].filter(lambda row: row["domain"] == "d1")
    trainer = trained(*case(task), {"eval_dataset": validation}, choose_thresholds=True, max_steps=20)
    logits, truth = logits_of(trainer.model, validation), np.array(list(validation["label"]))
    if task == "two classes":
        name, merit, columns = "balanced_accuracy", sk.balanced_accuracy_score, [(truth, logits.softmax(1)[:, 1])]
    else:
        name, merit, columns = "macro_f1", sk.f1_score, zip(truth.T, logits.T, strict=True)
    best = [max(merit(true, (scores >= cut).numpy()) for cut in scores) for true, scores in columns]
    assert trainer.evaluate()[f"eval_{name}"] == pytest.approx(np.mean(best))


def test_calibration_without_validation_is_refused_before_training():
    with pytest.raises(ValueError, match="calibrate needs validation rows"):
        trained(calibrate=True)


@given(st.lists(st.tuples(st.booleans(), st.integers(-3, 3)), max_size=30))
def test_tied_scores_rank_as_in_scikit_learn(rows):
    truth, scores = np.array([*rows, (0, 1), (1, 0)]).T
    logits = np.stack([0.0 * scores, scores], axis=1)
    measured = scored(CLASSIFICATION, logits, truth)
    assert measured["auroc"] == pytest.approx(sk.roc_auc_score(truth, scores))
    assert measured["average_precision"] == pytest.approx(sk.average_precision_score(truth, scores))


def test_any_column_gives_groups_that_pool_the_domains():
    data = vector_data().add_column("age", np.resize(["young", "old", "old"], 38))
    settings = {"eval_strategy": "steps", "eval_steps": 3, "metric_for_best_model": "worst_group_accuracy"}
    trainer = trained(data=data, trainer={"eval_dataset": data}, worst_group_column="age", **settings)
    right = trainer.predict(data).predictions.argmax(1) == np.array(data["label"])
    expected = {age: right[np.array(data["age"]) == age].mean() for age in ("young", "old")}
    metrics = trainer.evaluate()
    assert {age: metrics[f"eval_group_{age}_accuracy"] for age in expected} == pytest.approx(expected)
    assert metrics["eval_worst_group_accuracy"] == pytest.approx(min(expected.values())) != max(expected.values())
    assert metrics["eval_worst_group_ece"] == max(metrics[f"eval_group_{age}_ece"] for age in expected)
    with pytest.raises(ValueError, match="worst_group_column 'agee'"):
        make_trainer(data=data, trainer={"eval_dataset": data}, worst_group_column="agee")
