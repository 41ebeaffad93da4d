"""Scores by split and domain as tables, for the terminal and the model card."""

import math
from collections.abc import Iterable, Mapping
from itertools import chain
from statistics import fmean

from ..common.formatting import number, percent
from ..metrics.details import constant_scores, details_of, size_and_interval
from ..metrics.summaries import Scores, groups_of, has_operating_point, headline_metrics, summarize, worst_of_groups
from ..metrics.table import LOSS, OPERATING_POINT, SENSITIVITY, Role, default_metric, metric_named
from ..tasks.outputs import Outputs
from .grid import Grid

MOST_DOMAINS, WORST_SHOWN = 20, 5
SPLIT_TITLES = {"eval": "validation", "test": "held out", "live_eval": "validation, last live weights"}
OPERATING_HEADER = [f"{name.capitalize()} (95% interval)" for name in OPERATING_POINT]


def mean_label(shown: int, total: int) -> str:
    return "(mean)" if shown == total else f"(mean of {total}; the worst stand above)"


def mean_of_known(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return fmean(known) if known else None


def _all_or_worst(scores: Scores, metric: str) -> list[str]:
    if len(scores) <= MOST_DOMAINS:
        return list(scores)
    return sorted(scores, key=lambda domain: metric_named(metric).sign * scores[domain][metric])[:WORST_SHOWN]


def score_table(by_split: Mapping[str, Scores], *, percentages: bool) -> Grid:
    """Each row starts with the split's key and the domain."""
    metrics = headline_metrics(next(iter(next(iter(by_split.values())).values())))
    ranking = default_metric(metrics, Role.RANKS)
    main = "" if ranking == LOSS.name else ranking  # the one with an interval
    show = {metric: percent if percentages and metric_named(metric).is_percent else number for metric in metrics}

    def cells(values: Mapping[str, float]) -> list[str]:
        rows, interval = size_and_interval(values, main, show.get(main, number))
        shown = [[show[metric](values.get(metric)), *[interval] * (metric == main)] for metric in metrics]
        return [rows, *chain.from_iterable(shown)]

    rows = []
    for split, scores in by_split.items():
        domains = _all_or_worst(scores, ranking)
        rows += [[split, domain, *cells(scores[domain])] for domain in domains]
        if len(scores) > 1:
            rows.append([split, mean_label(len(domains), len(scores)), *cells(summarize(scores))])
        if constant := constant_scores(scores):
            rows.append([split, "(best constant answer)", *(cell.replace("n/a", "") for cell in cells(constant))])
        if groups := groups_of(scores):
            for name in _all_or_worst(groups, main or metrics[0]):
                rows.append([split, f"(group {name})", *cells(groups[name])])
            rows.append([split, "(worst group)", *cells(worst_of_groups(groups))])
    names = [[metric + " %" * (show[metric] is percent), *["95% interval"] * (metric == main)] for metric in metrics]
    return Grid("", ["split", "domain", "rows", *chain.from_iterable(names)], rows, text_columns=2)


OperatingPoint = dict[str, list[float | None]]
"""By metric: the value and, if it is defined, the ends of its interval."""


def operating_points(scores: Scores) -> dict[str, OperatingPoint]:
    """By domain. Empty unless there are two classes."""

    def point(values: Mapping[str, float]) -> OperatingPoint:
        intervals = details.intervals if (details := details_of(values)) else {}
        return {
            name: [None if math.isnan(values[name]) else values[name], *intervals.get(name, ())]
            for name in OPERATING_POINT
        }

    return {domain: point(values) for domain, values in scores.items() if has_operating_point(values)}


def operating_cells(point: OperatingPoint) -> list[str]:
    def cell(value: float | None, *ends: float | None) -> str:
        interval = f" ({' to '.join(map(percent, ends))})" if ends else ""
        return "n/a" if value is None else f"{percent(value)}%{interval}"

    return [cell(*point[name]) for name in OPERATING_POINT]


def operating_table(points: Mapping[str, OperatingPoint], most: int | None = None) -> Grid:
    """The lowest sensitivity first."""
    order = sorted(points, key=lambda domain: 2 if (value := points[domain][SENSITIVITY.name][0]) is None else value)
    rows = [[domain, *operating_cells(points[domain])] for domain in order[:most]]
    mean_row = len(rows)
    if len(order) > 1:
        means = {name: [mean_of_known(each[name][0] for each in points.values())] for name in OPERATING_POINT}
        rows.append([mean_label(mean_row, len(order)), *operating_cells(means)])
    return Grid("Operating point", ["Site", *OPERATING_HEADER], rows, marked=[mean_row])


def describe_threshold(outputs: Outputs) -> str:
    """Of two classes."""
    positive = outputs.names(2)[outputs.positive]
    ((name, value),) = (outputs.thresholds or {positive: 0.5}).items()
    threshold = value if name == positive else 1 - value
    return f"A row counts as {positive}, the positive class, if its probability is above {threshold:.3g}."
