"""Summaries of per-domain scores, and the flat keys under which they are logged."""

import math
from collections.abc import Iterable
from statistics import fmean
from typing import Any

import numpy as np

Scores = dict[str, dict[str, Any]]
"""Metric values by domain."""

TASK_METRICS = {"classification": ("accuracy", "balanced_accuracy", "macro_f1"), "regression": ("mse", "pearson")}
WORST = {"accuracy": min, "balanced_accuracy": min, "macro_f1": min, "pearson": min, "mse": max, "loss": max}
STOCK_KEYS = ("runtime", "samples_per_second", "steps_per_second")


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
