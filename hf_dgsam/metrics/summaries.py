"""Summaries of per-domain scores, and the flat keys under which they are logged."""

import math
from collections.abc import Collection, Iterable, Iterator, Mapping
from statistics import fmean
from typing import Any

import numpy as np

from ..errors import first_few, not_finite_outputs
from .table import METRICS, OPERATING_POINT, RECALL, Metric, known_to_be_error, metric_named

Scores = dict[str, dict[str, Any]]
"""Metric values by domain."""

WORST_GROUP = "worst_group_"
STOCK_KEYS = ("runtime", "samples_per_second", "steps_per_second")


class ScoresWithGroups(Scores):
    """Scores by domain, and beside them those of another column's groups, with the domains pooled."""

    groups: Scores


def groups_of(scores: Scores) -> Scores:
    return getattr(scores, "groups", {})


def worst_of_groups(groups: Scores) -> dict[str, float]:
    summary = summarize(groups) if groups else {}
    return {metric: summary[f"worst_{metric}"] for metric in undefined_metrics(groups)}


def stated_direction(metric_for_best_model: str | None, greater_is_better: bool | None) -> dict[str, bool]:
    """Whether lower is better, for the metric that chooses the best model."""
    if not metric_for_best_model or greater_is_better is None:
        return {}
    name = metric_for_best_model.removeprefix("eval_").removeprefix(WORST_GROUP).removeprefix("worst_")
    return {} if name in METRICS else {name: not greater_is_better}


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) and not math.isnan(value)


def _numeric(values: Mapping[str, object]) -> list[str]:
    return [name for name, value in values.items() if isinstance(value, int | float)]


def undefined_metrics(scores: Scores) -> dict[str, list[str]]:
    """For each numeric metric, the domains that cannot define it, though their outputs are finite."""
    metrics = dict.fromkeys(name for values in scores.values() for name in _numeric(values))
    sound = {domain: values for domain, values in scores.items() if _is_number(values.get("loss", 0))}
    return {metric: [domain for domain in sound if not _is_number(sound[domain].get(metric))] for metric in metrics}


def summarize(scores: Scores, stated: Mapping[str, bool] | None = None) -> dict[str, float]:
    """Each metric's unweighted mean, worst value and population SD, over the domains that define it."""
    summary = {}
    for metric, left_out in undefined_metrics(scores).items():
        values = [each.get(metric, math.nan) for domain, each in scores.items() if domain not in left_out]
        numbers = values if values and all(map(_is_number, values)) else [math.nan]
        summary[metric] = fmean(numbers)
        summary[f"worst_{metric}"] = (max if metric_named(metric, stated).lower_is_better else min)(numbers)
        summary[f"{metric}_std"] = float(np.std(numbers)) if np.isfinite(numbers).all() else math.nan
    return summary | {WORST_GROUP + metric: value for metric, value in worst_of_groups(groups_of(scores)).items()}


def flatten(scores: Scores, prefix: str, stated: Mapping[str, bool] | None = None) -> dict[str, float]:
    """A domain whose keys would clash with others (one called `worst`, say) goes by `domain_<name>`."""
    flat = summarize(scores, stated)
    flat |= {f"group_{name}_{metric}": each[metric] for name, each in groups_of(scores).items() for metric in each}
    for domain, values in scores.items():
        label = domain
        while any(f"{label}_{metric}" in flat or f"{label}_{metric}" in STOCK_KEYS for metric in values):
            label = f"domain_{label}"
        flat |= {f"{label}_{metric}": value for metric, value in values.items()}
    return {f"{prefix}_{key}": value for key, value in flat.items()}


def expected_keys(
    domains: Iterable[str], known: Iterable[Metric], classes: Iterable[str] = (), groups: Iterable[str] = ()
) -> list[str]:
    metrics = (*(each.name for each in known), *(RECALL + name for name in classes))
    scores = ScoresWithGroups({domain: dict.fromkeys(("loss", *metrics), 0.0) for domain in domains})
    scores.groups = {group: dict.fromkeys(metrics, 0.0) for group in groups}
    return list(flatten(scores, "eval"))


def headline_metrics(values: Mapping[str, object]) -> list[str]:
    """Those for a table's columns."""
    apart = OPERATING_POINT if has_operating_point(values) else ()
    return [name for name in _numeric(values) if not name.startswith(RECALL) and name not in apart]


def has_operating_point(values: Collection[str]) -> bool:
    return all(name in values for name in OPERATING_POINT)


def require_finite(scores: Scores) -> Scores:
    """For scores that are to be reported as a result."""
    for domain, values in scores.items():
        if math.isnan(values["loss"]):
            raise not_finite_outputs(f"some rows of {domain!r}")
    return scores


def remarks_on(scores: Scores, stated: Collection[str] = ()) -> Iterator[str]:
    """`stated` are the metrics whose direction the user has given."""
    undefined = undefined_metrics(scores)
    if unclear := [name for name in undefined if name not in stated and known_to_be_error(name) is None]:
        yield (
            f"Is a higher or a lower {first_few(unclear, 5)} better? Higher is assumed, for the worst domain and the "
            "best checkpoint. Say so with metric_for_best_model and greater_is_better, or end the name in _error."
        )
    for domain, values in scores.items():
        if math.isnan(values["loss"]):
            yield f"The model's outputs are not finite for some rows of {domain!r}, so its scores are NaN."
    by_place: dict[str, list[str]] = {}
    for metric, domains in undefined.items():
        if domains and not metric.startswith(RECALL) and metric not in OPERATING_POINT:
            by_place.setdefault(first_few(domains, 5), []).append(metric)
    for domains_named, metrics in by_place.items():
        verb = "are" if metrics[1:] else "is"
        yield f"{', '.join(metrics)} {verb} undefined in {domains_named}, so the mean leaves that out."
