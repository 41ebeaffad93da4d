"""Per-domain metrics, and the flat keys under which they are logged."""

import math
import warnings
from collections.abc import Iterable
from statistics import fmean
from typing import Any

import datasets
import evaluate
import numpy as np
from sklearn.metrics import f1_score, recall_score

Scores = dict[str, dict[str, Any]]
"""Metric values by domain."""

TASK_METRICS = {"classification": ("accuracy", "balanced_accuracy", "macro_f1"), "regression": ("mse", "pearson")}
WORST = {"accuracy": min, "balanced_accuracy": min, "macro_f1": min, "pearson": min, "mse": max, "loss": max}
STOCK_KEYS = ("runtime", "samples_per_second", "steps_per_second")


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
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The number of unique classes")  # said of any small domain
        return {
            "accuracy": float(np.mean(predictions == references)),
            "balanced_accuracy": float(
                recall_score(references, predictions, labels=np.unique(references), average="macro")
            ),
            "macro_f1": float(f1_score(references, predictions, average="macro", zero_division=0)),
        }


def _regression(predictions: np.ndarray, references: np.ndarray) -> dict[str, float]:
    varies = np.ptp(predictions) > 0 and np.ptp(references) > 0
    pearson = float(np.corrcoef(predictions, references)[0, 1]) if varies else math.nan
    return {"mse": float(np.mean((predictions - references) ** 2)), "pearson": pearson}


def summarize(scores: Scores) -> dict[str, float]:
    """Unweighted means over the domains; for the built-in metrics also the worst value and the population SD."""
    summary = {}
    for metric in dict.fromkeys(metric for values in scores.values() for metric in values):
        values = [values.get(metric) for values in scores.values()]
        if not all(isinstance(value, int | float) for value in values):
            continue
        # A correlation can be undefined in a small domain. Any other NaN is a fault, and must show.
        numbers: list[Any] = [v for v in values if metric != "pearson" or v == v] or [math.nan]
        summary[metric] = fmean(numbers)
        if metric in WORST:
            broken = math.isnan(summary[metric])
            summary[f"worst_{metric}"] = math.nan if broken else WORST[metric](numbers)
            summary[f"{metric}_std"] = float(np.std(numbers))
    return summary


def flatten(scores: Scores, prefix: str) -> dict[str, Any]:
    """A domain whose keys would clash with others (one called `worst`, say) goes by `domain_<name>`."""
    flat: dict[str, Any] = summarize(scores)
    for domain, values in scores.items():
        label = domain
        while any(f"{label}_{metric}" in flat or f"{label}_{metric}" in STOCK_KEYS for metric in values):
            label = f"domain_{label}"
        flat |= {f"{label}_{metric}": value for metric, value in values.items()}
    return {f"{prefix}_{key}": value for key, value in flat.items()}


def expected_keys(domains: Iterable[str], task: str | None) -> list[str]:
    metrics = ("loss", *TASK_METRICS.get(task or "", ()))
    return list(flatten({domain: dict.fromkeys(metrics, 0.0) for domain in domains}, "eval"))
