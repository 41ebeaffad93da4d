"""What to expect in a new domain, from the scores of domains that were left out."""

import math
from collections.abc import Collection, Mapping
from statistics import fmean, stdev, variance

import numpy as np

from ..common.types import Json
from ..metrics.details import Details, Z, constant_scores, details_of, wilson_interval
from ..metrics.summaries import Scores
from ..metrics.table import Scale, metric_named

FEWEST_FOR_INTERVAL, FEWEST_FOR_FIRM_INTERVAL = 3, 10
COMPARABLE_LENGTH = 1.5
"""The most by which the runs that were scored and the delivered one may differ in their updates."""
REPORTED_COVERAGE = 0.9

Estimate = Json
"""The `estimate` of `fit.json`."""


def score_interval(values: Mapping[str, float], metric: str) -> tuple[float, float]:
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
    """For a mean over classes: the rows in equal classes that would give the same variance. At most the groups."""
    sizes = [missed + found for _, _, missed, found in details.label_counts.values()]
    if details.confusion:
        true_classes, _, counts = zip(*details.confusion, strict=True)
        sizes = np.bincount(true_classes, counts).tolist()
    sizes, units = [size for size in sizes if size], details.groups or details.rows
    if sizes and metric_named(metric).averages_classes:
        return max(1, min(units, round(len(sizes) ** 2 / sum(1 / size for size in sizes))))
    return max(1, units)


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


def make_estimate(scores: Scores, metric: str, *, left_out: bool) -> Estimate:
    """`left_out` says whether the sites stand for a new one, which then gets an interval."""
    known = {site: values for site, values in scores.items() if not math.isnan(values.get(metric, math.nan))}
    details = {site: details_of(scores[site]) or Details(0) for site in sorted(scores)}
    values = [each[metric] for each in known.values()]
    return {
        "metric": metric,
        "domains": {site: known[site][metric] if site in known else None for site in details},
        "mean": fmean(values) if values else None,
        "worst": (max if metric_named(metric).lower_is_better else min)(values, default=None),
        "constant": constant_scores(known).get(metric),
        "interval": new_domain_interval(known, metric) if left_out else None,
        "left_out": left_out,
        "rows": {site: own.rows for site, own in details.items()},
        "domain_intervals": {site: list(score_interval(known[site], metric)) for site in sorted(known)},
        "domain_constants": {site: details[site].constant.get(metric) for site in sorted(known)},
    }


def is_of_the_model(estimate: Estimate) -> bool:
    """Whether it has a figure, from runs about as long as the delivered model's."""
    lengths = estimate.get("updates") or [1]
    return estimate["mean"] is not None and max(lengths) <= COMPARABLE_LENGTH * min(lengths)


def standard_error(estimate: Estimate, sites: Collection[str]) -> float:
    """Of the mean over these sites, from their rows."""
    widths = [high - low for site in sites for low, high in [estimate["domain_intervals"][site]]]
    return math.hypot(*widths) / (2 * Z) / len(sites)


def lead_over(estimate: Estimate, others: Mapping[str, float | None]) -> tuple[float, float]:
    """By how much its sites' scores beat the others, and the standard error: between sites, or from rows if larger."""
    known = {site: score for site, score in others.items() if score is not None and math.isfinite(score)}
    sites = [site for site in estimate["domain_intervals"] if site in known]
    if not sites:
        return 0.0, 0.0
    gains = [metric_named(estimate["metric"]).sign * (estimate["domains"][site] - known[site]) for site in sites]
    between = stdev(gains) / math.sqrt(len(gains)) if gains[1:] else 0.0
    return fmean(gains), max(between, standard_error(estimate, sites))
