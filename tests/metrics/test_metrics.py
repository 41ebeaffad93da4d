import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import TrainerCallback

from hf_dgsam.metrics.summaries import flatten, summarize
from hf_dgsam.tasks import CLASSIFICATION, REGRESSION
from tests import reference
from tests.helpers import Net, flat, make_trainer, scored, vector_data

COUNTED = ("accuracy", "balanced_accuracy", "macro_f1")


def test_classification_by_hand():
    first = scored(CLASSIFICATION, np.eye(3)[[0, 0, 0, 0]], [0, 0, 0, 1])
    assert [first[name] for name in COUNTED] == pytest.approx([3 / 4, 1 / 2, 3 / 7])
    second = scored(CLASSIFICATION, np.eye(3)[[1, 2]], [1, 1])
    assert [second[name] for name in COUNTED] == pytest.approx([1 / 2, math.nan, 1 / 3], nan_ok=True)


def test_regression_by_hand():
    scores = {"a": scored(REGRESSION, [[0.5], [1.5], [2.5]], [1.0, 3.0, 2.0]), "b": scored(REGRESSION, [[9.1]], [9.0])}
    assert scores["a"] == pytest.approx({"mse": 2.75 / 3, "pearson": 0.5})
    assert math.isnan(scores["b"]["pearson"])
    assert summarize(scores)["pearson"] == pytest.approx(0.5) and summarize(scores)["worst_mse"] == scores["a"]["mse"]


@pytest.mark.parametrize("batch_size", [3, 64])
def test_evaluation_equals_a_direct_computation(batch_size):
    class Listener(TrainerCallback):
        def on_evaluate(self, args, state, control, metrics=None, **kwargs):
            heard.append(metrics)

    data, heard, theta = vector_data([7, 11, 1], seed=3), [], flat(Net())
    trainer = make_trainer(
        trainer={"eval_dataset": data, "callbacks": [Listener()]}, per_device_eval_batch_size=batch_size
    )
    metrics, accuracies, losses = trainer.evaluate(), [], []
    for domain in ("d0", "d1", "d2"):
        rows = [row for row in data if row["domain"] == domain]
        x, y = torch.tensor([row["x"] for row in rows]).double(), torch.tensor([row["label"] for row in rows])
        accuracies.append((reference.head(theta, reference.features(theta, x)).argmax(1) == y).double().mean().item())
        losses.append(reference.loss(theta, (x, y)).item())
        assert (metrics[f"eval_{domain}_accuracy"], metrics[f"eval_{domain}_loss"]) == pytest.approx(
            (accuracies[-1], losses[-1])
        )
    summary = [metrics[f"eval_{key}"] for key in ("accuracy", "loss", "worst_accuracy", "accuracy_std")]
    assert summary == pytest.approx([np.mean(accuracies), np.mean(losses), min(accuracies), np.std(accuracies)])
    assert heard == [metrics]


@pytest.mark.parametrize("in_batches", [False, True])
def test_own_metrics_are_computed_per_domain(in_batches):
    seen = []

    def compute_metrics(prediction, compute_result=True):
        seen.extend(prediction.label_ids)
        if compute_result:
            rows = len(seen)
            seen.clear()
            return {"rows": rows}

    metrics = make_trainer(trainer={"compute_metrics": compute_metrics}, batch_eval_metrics=in_batches).evaluate(
        vector_data([10, 20])
    )
    assert (metrics["eval_d0_rows"], metrics["eval_d1_rows"], metrics["eval_rows"]) == (10, 20, 15)


def test_a_dictionary_of_sets_gives_one_summary():
    sets = {"north": vector_data([5]).remove_columns("domain"), "south": vector_data([9], seed=1)}
    metrics = make_trainer(trainer={"eval_dataset": sets}).evaluate()
    assert metrics["eval_loss"] == pytest.approx((metrics["eval_north_loss"] + metrics["eval_south_loss"]) / 2)


def test_a_nan_batch_is_not_dropped():
    rows = list(vector_data())
    rows[0]["x"] = [math.nan] * 4
    assert math.isnan(make_trainer().evaluate(rows)["eval_loss"])


PIECES = st.lists(st.sampled_from(["worst", "balanced", "domain", "a", "accuracy"]), min_size=1, max_size=3).map(
    "_".join
)


@given(st.sets(PIECES, min_size=1, max_size=8))
def test_no_key_overwrites_another(names):
    values = iter(np.random.default_rng(0).random(100).tolist())
    scores = {
        name: {metric: next(values) for metric in ("accuracy", "balanced_accuracy", "loss")} for name in sorted(names)
    }
    keys = flatten(scores, "eval")
    assert len(keys) == 9 + 3 * len(names)
    assert keys["eval_worst_accuracy"] == min(each["accuracy"] for each in scores.values())
