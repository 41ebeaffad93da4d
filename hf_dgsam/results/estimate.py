"""What to expect in a new domain, from the scores of domains that were left out."""

import math
from collections.abc import Mapping
from statistics import fmean, variance
from typing import Any

import numpy as np

from ..metrics.details import Details, Z, constant_scores, details_of, wilson_interval
from ..metrics.summaries import Scores
from ..metrics.table import Scale, metric_named

FEWEST_FOR_INTERVAL, FEWEST_FOR_FIRM_INTERVAL = 4, 10
FEWEST_TELLING_UPDATES, MUCH_LONGER = 100, 2
REPORTED_COVERAGE = 0.9

Estimate = dict[str, Any]
"""The `estimate` of `fit.json`."""


def defined(scores: Scores, metric: str) -> Scores:
    return {domain: values for domain, values in scores.items() if not math.isnan(values.get(metric, math.nan))}


def score_interval(values: Mapping[str, Any], metric: str) -> tuple[float, float]:
    """The 95% interval of one domain's score. Where the evaluation gives none, an approximate one."""
    details, score = details_of(values) or Details(0), values[metric]
    rows = _effective_rows(details, metric)
    if metric in details.intervals:
        return details.intervals[metric]
    if (scale := metric_named(metric).scale) is Scale.POSITIVE:  # as if the rows' losses were exponential
        return score * math.exp(-Z / math.sqrt(rows)), score * math.exp(Z / math.sqrt(rows))
    if scale is Scale.CORRELATION:
        centre, spread = _transformed(score, rows, metric)
        return math.tanh(centre - Z * math.sqrt(spread)), math.tanh(centre + Z * math.sqrt(spread))
    return wilson_interval(score * rows, rows)


def _effective_rows(details: Details, metric: str) -> int:
    """For a mean over classes: the number of rows in equal classes that would give the same variance."""
    sizes = [missed + found for _, _, missed, found in details.label_counts.values()]
    if details.confusion:
        true_classes, _, counts = zip(*details.confusion, strict=True)
        sizes = np.bincount(true_classes, counts).tolist()
    sizes = [size for size in sizes if size]
    if sizes and metric_named(metric).averages_classes:
        return max(1, min(details.rows, round(len(sizes) ** 2 / sum(1 / size for size in sizes))))
    return max(1, details.rows)


def standard_error(values: Mapping[str, Any], metric: str) -> float:
    low, high = score_interval(values, metric)
    return (high - low) / (2 * Z)


def _transformed(score: float, rows: int, metric: str) -> tuple[float, float]:
    """The score on a scale without bounds, and its sampling variance there."""
    if (scale := metric_named(metric).scale) is Scale.POSITIVE:
        return math.log(max(score, 1e-300)), 1 / rows
    if scale is Scale.CORRELATION:
        return math.atanh(min(max(score, -1 + 1e-9), 1 - 1e-9)), 1 / max(1, rows - 3)
    right, wrong = score * rows + 0.5, (1 - score) * rows + 0.5
    return math.log(right / wrong), 1 / right + 1 / wrong


def new_domain_interval(scores: Scores, metric: str) -> list[float] | None:
    """Student's 95% prediction interval for one more domain of a like size."""
    from scipy import special, stats

    if (count := len(scores)) < FEWEST_FOR_INTERVAL:
        return None
    rows = [_effective_rows(details_of(values) or Details(0), metric) for values in scores.values()]
    pairs = [_transformed(values[metric], size, metric) for values, size in zip(scores.values(), rows, strict=True)]
    centres, spreads = zip(*pairs, strict=True)
    # Domains that happen to agree better than their sizes allow must not make the interval narrow.
    half = stats.t.ppf(0.975, count - 1) * math.sqrt(max(variance(centres), fmean(spreads)) * (1 + 1 / count))
    ends, size = fmean(centres) + np.array([-half, half]), fmean(rows)
    if (scale := metric_named(metric).scale) is not Scale.SHARE:
        return (np.tanh if scale is Scale.CORRELATION else np.exp)(ends).tolist()
    return ((special.expit(ends) * (size + 1) - 0.5) / size).clip(0, 1).tolist()


def make_estimate(scores: Scores, metric: str, *, left_out: bool, nested: bool) -> Estimate:
    """`left_out` says whether the scores are of domains that their models never saw, or of source validation."""
    known = defined(scores, metric)
    values = [each[metric] for each in known.values()]
    return {
        "metric": metric,
        "domains": {domain: known[domain][metric] if domain in known else None for domain in sorted(scores)},
        "mean": fmean(values),
        "worst": (max if metric_named(metric).lower_is_better else min)(values),
        "constant": constant_scores(known).get(metric),
        "interval": new_domain_interval(known, metric) if left_out else None,
        "nested": nested,
        "left_out": left_out,
        "rows": {domain: (details_of(scores[domain]) or Details(0)).rows for domain in sorted(scores)},
        "domain_intervals": {domain: list(score_interval(known[domain], metric)) for domain in sorted(known)},
    }


def with_updates(estimate: Estimate, compared: int, delivered: int) -> Estimate:
    """For a delivered model that trained for longer than the runs that were scored."""
    return (
        estimate | {"updates": [compared, delivered]} | ({} if is_telling(compared, delivered) else {"interval": None})
    )


def is_from_short_runs(estimate: Estimate) -> bool:
    return not is_telling(*estimate.get("updates") or (1, 1))


def is_telling(compared: int, delivered: int) -> bool:
    """Whether runs of so many updates say what to expect of the delivered model."""
    return compared >= FEWEST_TELLING_UPDATES or delivered <= MUCH_LONGER * compared
