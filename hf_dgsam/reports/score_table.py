"""Scores by split and domain as a table's cells, for the terminal and the model card."""

import math
from collections.abc import Collection, Mapping
from itertools import chain
from statistics import fmean
from typing import Any

from ..common.formatting import number, percent
from ..metrics.details import constant_scores, details_of, size_and_interval
from ..metrics.summaries import Scores, groups_of, has_operating_point, headline_metrics, summarize, worst_of_groups
from ..metrics.table import LOSS, OPERATING_POINT, SENSITIVITY, Role, default_metric, metric_named
from ..tasks.outputs import Outputs

MOST_DOMAINS, WORST_SHOWN = 20, 5
CONSTANT = "(best constant answer)"


def interval_metric(metrics: Collection[str]) -> str | None:
    return None if (name := default_metric(metrics, Role.RANKS)) == LOSS.name else name


def shown_domains(scores: Scores, metric: str) -> list[str]:
    """All or, of many, the worst."""
    if len(scores) <= MOST_DOMAINS:
        return list(scores)
    sign = metric_named(metric).sign
    return sorted(scores, key=lambda domain: sign * scores[domain][metric])[:WORST_SHOWN]


def score_table(by_split: Mapping[str, Scores], *, percentages: bool) -> tuple[list[str], list[list[str]]]:
    """The header and the rows. Each row starts with the split's key and the domain."""
    metrics = headline_metrics(next(iter(next(iter(by_split.values())).values())))
    main = interval_metric(metrics)
    show = {metric: percent if percentages and metric_named(metric).is_percent else number for metric in metrics}

    def cells(values: Mapping[str, Any]) -> list[str]:
        rows, interval = size_and_interval(values, main or "", show.get(main or "", number))
        shown = [[show[metric](values.get(metric)), *[interval] * (metric == main)] for metric in metrics]
        return [rows, *chain.from_iterable(shown)]

    rows = []
    for split, scores in by_split.items():
        domains = shown_domains(scores, main or "loss")
        rows += [[split, domain, *cells(scores[domain])] for domain in domains]
        if len(scores) > 1:
            label = "(mean)" if len(domains) == len(scores) else f"(mean of {len(scores)}; the worst stand above)"
            rows.append([split, label, *cells(summarize(scores))])
        if constant := constant_scores(scores):
            rows.append([split, CONSTANT, *(cell.replace("n/a", "") for cell in cells(constant))])
        if groups := groups_of(scores):
            rows += [
                [split, f"(group {name})", *cells(groups[name])] for name in shown_domains(groups, main or metrics[0])
            ]
            rows.append([split, "(worst group)", *cells(worst_of_groups(groups))])
    names = [[metric + " %" * (show[metric] is percent), *["95% interval"] * (metric == main)] for metric in metrics]
    return ["split", "domain", "rows", *chain.from_iterable(names)], rows


OperatingPoint = dict[str, list[float | None]]
"""By metric: the value and, if it is defined, the ends of its interval."""


def operating_points(scores: Scores) -> dict[str, OperatingPoint]:
    """By domain. Empty unless there are two classes."""

    def point(values: Mapping[str, Any]) -> OperatingPoint:
        intervals = details.intervals if (details := details_of(values)) else {}
        return {
            name: [None if math.isnan(values[name]) else values[name], *intervals.get(name, ())]
            for name in OPERATING_POINT
        }

    return {domain: point(values) for domain, values in scores.items() if has_operating_point(values)}


def operating_table(points: Mapping[str, OperatingPoint], most: int | None = None) -> tuple[list[str], list[list[str]]]:
    """The header and the rows, the lowest sensitivity first."""

    def cell(value: float | None, *ends: float | None) -> str:
        return "n/a" if value is None else f"{percent(value)}%" + f" ({' to '.join(map(percent, ends))})" * bool(ends)

    def mean(name: str) -> float | None:
        known = [value for each in points.values() if (value := each[name][0]) is not None]
        return fmean(known) if known else None

    order = sorted(points, key=lambda domain: 2 if (value := points[domain][SENSITIVITY.name][0]) is None else value)
    rows = [[domain, *(cell(*points[domain][name]) for name in OPERATING_POINT)] for domain in order[:most]]
    label = "(mean)" if len(rows) == len(order) else f"(mean of {len(order)}; the worst stand above)"
    means = [[label, *(cell(mean(name)) for name in OPERATING_POINT)]] * (len(order) > 1)
    return ["Site", *(f"{name.capitalize()} (95% interval)" for name in OPERATING_POINT)], rows + means


def describe_threshold(outputs: Outputs) -> str:
    """Of two classes."""
    positive = outputs.names(2)[outputs.positive]
    ((name, value),) = (outputs.thresholds or {positive: 0.5}).items()
    threshold = value if name == positive else 1 - value
    return f"A row counts as {positive}, the positive class, if its probability is above {threshold:.3g}."
