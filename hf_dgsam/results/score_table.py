"""Scores by split and domain as a table's cells, for the terminal and the model card."""

from collections.abc import Collection, Mapping
from itertools import chain
from typing import Any

from ..common.formatting import number, percent
from ..metrics.details import constant_scores, size_and_interval
from ..metrics.summaries import Scores, groups_of, headline_metrics, summarize, worst_of_groups
from ..metrics.table import LOSS, Role, default_metric, metric_named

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
