"""Modules of the `evaluate` library as metrics. They are written here, so that nothing is downloaded."""

from pathlib import Path

import evaluate
import pytest
import torch
from sklearn.metrics import cohen_kappa_score

from tests.helpers import Net, make_trainer, read_json, vector_data

SCRIPT = """
import datasets
import evaluate
from sklearn.metrics import cohen_kappa_score


class Kappa(evaluate.Metric):
    def _info(self):
        features = datasets.Features(predictions=datasets.Value("int32"), references=datasets.Value("int32"))
        return evaluate.MetricInfo(description="", citation="", features=features)

    def _compute(self, predictions, references, weights=None):
        return {"kappa": cohen_kappa_score(references, predictions, weights=weights), "note": "no number"}
"""


@pytest.fixture
def script(monkeypatch, tmp_path_factory):
    monkeypatch.setattr(evaluate.config, "HF_MODULES_CACHE", tmp_path_factory.getbasetemp() / "modules")
    Path("kappa.py").write_text(SCRIPT)
    return "kappa.py"


@pytest.mark.parametrize("as_object", [False, True])
def test_a_module_scores_each_domain(as_object, script):
    given = {"trainer": {"evaluate_modules": [evaluate.load(script)]}} if as_object else {"evaluate_modules": [script]}
    data = vector_data()
    metrics = make_trainer(evaluate_kwargs={"kappa": {"weights": "quadratic"}}, **given).evaluate(data)
    expected = []
    for domain in ("d0", "d1", "d2"):
        rows = data.filter(lambda row, domain=domain: row["domain"] == domain)[:]
        predicted = Net()(torch.tensor(rows["x"]))["logits"].argmax(dim=1)
        expected.append(cohen_kappa_score(rows["label"], predicted, weights="quadratic"))
        assert metrics[f"eval_{domain}_kappa"] == pytest.approx(expected[-1])
    assert metrics["eval_worst_kappa"] == pytest.approx(min(expected)) and "eval_d0_note" not in metrics


def test_the_commands_take_it_and_can_choose_by_it(script, train, cli, image_folder):
    best = ["--metric_for_best_model", "kappa", "--eval_strategy", "steps", "--eval_steps", 1]
    train("--evaluate_modules", script, "--test_domain", "photo", *best)
    saved = ["--model_name_or_path", "run", "--dataset_name", image_folder, "--output", "scores.json"]
    cli("evaluate", *saved, "--evaluate_modules", script)
    assert read_json("scores.json")["test_photo_kappa"] == read_json("run/all_results.json")["test_kappa"]


def test_refusals(script):
    with pytest.raises(ValueError, match="Did you mean 'kappa'"):
        make_trainer(evaluate_modules=[script], evaluate_kwargs={"kapa": {}})
    with pytest.raises(ValueError, match="kappa cannot score 'd0'"):
        make_trainer(evaluate_modules=[script], evaluate_kwargs={"kappa": {"wrong": 1}}).evaluate(vector_data())
    with pytest.raises(ValueError, match="Could not load"):
        make_trainer(evaluate_modules=["absent.py"])
