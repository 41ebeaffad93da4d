"""The built-in metrics of classification and regression, as an `evaluate.Metric`."""

import math
import warnings
from typing import Any

import datasets
import evaluate
import numpy as np
from sklearn.metrics import f1_score, recall_score

from .metrics import Scores


class PerDomainMetric(evaluate.Metric):
    """Scores each domain by itself. It is defined here, so it needs no network."""

    def __init__(self, task: str = "classification") -> None:
        self.task = task
        super().__init__(keep_in_memory=True)

    def _info(self) -> evaluate.MetricInfo:
        value = datasets.Value("int64" if self.task == "classification" else "float64")
        return evaluate.MetricInfo(
            description="Classification or regression metrics for each domain.",
            citation="",
            features=datasets.Features(
                {"predictions": value, "references": value, "domains": datasets.Value("string")}
            ),
            format="numpy" if self.task == "classification" else None,  # "numpy" would round to float32
        )

    def _compute(self, predictions: Any, references: Any, domains: Any) -> Scores:
        predictions, references, domains = (np.asarray(column[:]) for column in (predictions, references, domains))
        score = _classification if self.task == "classification" else _regression
        return {
            name: score(predictions[domains == name], references[domains == name])
            for name in dict.fromkeys(domains.tolist())
        }


def _classification(predictions: np.ndarray, references: np.ndarray) -> dict[str, float]:
    present = np.unique(references)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The number of unique classes")  # said of any small domain
        return {
            "accuracy": float(np.mean(predictions == references)),
            # With one class, a constant prediction would be perfect.
            "balanced_accuracy": float(recall_score(references, predictions, labels=present, average="macro"))
            if len(present) > 1
            else math.nan,
            "macro_f1": float(f1_score(references, predictions, average="macro", zero_division=0)),
        }


def _regression(predictions: np.ndarray, references: np.ndarray) -> dict[str, float]:
    varies = np.ptp(predictions) > 0 and np.ptp(references) > 0
    pearson = float(np.corrcoef(predictions, references)[0, 1]) if varies else math.nan
    return {"mse": float(np.mean((predictions - references) ** 2)), "pearson": pearson}
