"""What to expect in a new domain, from the scores of domains that were left out."""

import math
from collections.abc import Iterator, Mapping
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


def is_telling(compared: int, delivered: int) -> bool:
    """Whether runs of so many updates say what to expect of the delivered model."""
    return compared >= FEWEST_TELLING_UPDATES or delivered <= MUCH_LONGER * compared


def estimate_table(estimate: Estimate, most: int | None = None) -> tuple[list[str], list[list[str]]]:
    """The header and the rows, the worst domain first."""
    metric, scores = estimate["metric"], estimate["domains"]
    sign = metric_named(metric).sign
    order = sorted(scores, key=lambda domain: math.inf if scores[domain] is None else sign * scores[domain])
    rows = [
        [
            domain,
            str(estimate["rows"][domain]),
            metric_named(metric).show(scores[domain]),
            " to ".join(metric_named(metric).show(end) for end in estimate["domain_intervals"].get(domain, ())),
        ]
        for domain in order[:most]
    ]
    label = "(mean)" if len(rows) == len(order) else f"(mean of {len(order)}; the worst stand above)"
    header = ["Left-out domain" if estimate["left_out"] else "Validation of", "Rows", metric, "95% interval"]
    return header, [*rows, [label, "", metric_named(metric).show(estimate["mean"]), ""]]


def describe_estimate(estimate: Estimate) -> Iterator[str]:
    """Sentences that name no domain."""
    metric, count = estimate["metric"], len(estimate["domain_intervals"])
    mean, worst = (metric_named(metric).show(estimate[key]) for key in ("mean", "worst"))
    blind = []
    if (constant := estimate.get("constant")) is not None:
        blind = [f"The best constant answer for each domain would score {metric_named(metric).show(constant)}."]
    if not estimate["left_out"]:
        yield from (f"On validation rows of the domains that trained, {metric} was {mean}.", *blind)
        yield "No domain was left out, so this says nothing about a new one, where it may be far worse."
        return
    yield f"In domains that were left out of training, {metric} was {mean} on average and {worst} at worst."
    yield from blind
    if count < len(estimate["domains"]):
        yield f"It is undefined in {len(estimate['domains']) - count} of them, which the mean leaves out."
    compared, delivered = estimate.get("updates") or (1, 1)
    if not is_telling(compared, delivered):
        yield "These runs were too short to bound the delivered model's score in a new domain."
    elif estimate["interval"] is None:
        yield f"{count} domain(s) are too few to bound a new one: it may well score outside their range."
    else:
        low, high = (metric_named(metric).show(end) for end in estimate["interval"])
        rough = f", a rough one from only {count} domains" if count < FEWEST_FOR_FIRM_INTERVAL else ""
        yield f"For a new domain like these, expect {low} to {high} (a 95% interval{rough})."
    yield _describe_correction(estimate)
    yield "These runs had the delivered model's recipe. It trained on all these domains, so it was not tested on them."
    if delivered > 1.5 * compared:
        doubt = "may well do better" if is_telling(compared, delivered) else "may do far better"
        yield (
            f"They had {compared:,} updates each, and the delivered model {delivered:,}, so it {doubt}. "
            "A test_domain measures that, and a longer time_limit narrows the gap."
        )


def _describe_correction(estimate: Estimate) -> str:
    if not estimate["nested"]:
        return (
            "These domains also chose the candidate, which may flatter it. There was too little time, or there are "
            "too few domains, to measure by how much."
        )
    if "nested_mean" not in estimate:  # as an earlier release wrote it
        return "For each domain the candidate was chosen again without it, so the choice does not flatter the scores."
    mean = metric_named(estimate["metric"]).show(estimate["nested_mean"])
    return f"Corrected for the choice, by choosing again without each domain, the mean is {mean}."
