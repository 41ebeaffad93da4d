"""One self-contained HTML page of a model's scores, curves and mistakes. It holds rows of the data."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import datasets
import jinja2
import numpy as np
from PIL import Image

from ..common.formatting import number, percent
from ..metrics.details import Details, constant_scores, details_of
from ..metrics.summaries import Scores, headline_metrics, remarks_on, summarize
from ..metrics.table import metric_named
from ..modalities import require_modality
from ..modalities.pixels.images import data_url
from ..tables.columns import undecoded
from ..tasks.base import Task
from ..tasks.outputs import Outputs
from .score_table import interval_metric

MOST_IN_A_MATRIX, MOST_LISTED = 12, 10


def render_template(name: str, **values: Any) -> str:
    """Every value is escaped, so that users' text stays text."""
    loader = jinja2.PackageLoader("hf_dgsam.results", "")
    environment = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True, undefined=jinja2.StrictUndefined)
    return environment.get_template(name).render(**values)


def render_page(title: str, scores: Scores, task: Task, outputs: Outputs, dataset: datasets.Dataset) -> str:
    classes = outputs.classes or []
    metrics = headline_metrics(next(iter(scores.values())))
    main, stored = interval_metric(metrics) or "loss", undecoded(dataset)
    order = sorted(scores, key=lambda name: scores[name][main], reverse=metric_named(main).lower_is_better)
    summary, wording, modality = summarize(scores), task.page_wording(outputs), require_modality(dataset)
    summaries = {
        name: [_shown(metric, summary[key.format(metric)]) for metric in metrics]
        for name, key in (("Mean", "{}"), ("Worst", "worst_{}"))
        if len(scores) > 1
    }
    if constant := constant_scores(scores):
        summaries["Best constant answer"] = [
            _shown(name, constant[name]) if name in constant else "" for name in metrics
        ]
    return render_template(
        "page_template.html",
        title=title,
        metrics=[metric + " %" * (metric_named(metric).is_percent) for metric in metrics],
        main=main,
        summaries=summaries,
        remarks=[*remarks_on(scores), *wording.remarks],
        domains=[
            _domain(name, scores[name], metrics, main, classes, lambda row: modality.show(stored[row]))
            for name in order
        ],
        opened=3 if len(scores) > MOST_LISTED else len(scores),
        wording=wording,
    )


def _shown(metric: str, value: float) -> str:
    if metric_named(metric).is_percent:
        return percent(value)
    return f"{value:.3f}" if 0.01 <= abs(value) < 100 or not value else number(value)


def _domain(
    name: str,
    values: Mapping[str, Any],
    metrics: list[str],
    main: str,
    classes: list[str],
    show: Callable[[int], Mapping[str, Any]],
) -> dict[str, Any]:
    details = details_of(values) or Details(0)
    cells = [
        (_shown(metric, values[metric]), "–".join(_shown(metric, end) for end in details.intervals.get(metric, ())))
        for metric in metrics
    ]
    confused = sorted((cell for cell in details.confusion if cell[0] != cell[1]), key=lambda cell: -cell[2])
    label_rows = sorted(details.label_counts.items(), key=lambda item: -item[1][1] - item[1][2])
    return {
        "name": name,
        "rows": details.rows,
        "cells": cells,
        "headline": _shown(main, values[main]),
        "matrix": _matrix(details, classes) if details.confusion and len(classes) <= MOST_IN_A_MATRIX else None,
        "heat_map": _heat_map(details, len(classes)) if details.confusion and len(classes) > MOST_IN_A_MATRIX else None,
        "confused": [(classes[true], classes[predicted], count) for true, predicted, count in confused[:MOST_LISTED]],
        "labels": label_rows[: 3 * MOST_LISTED],
        "roc": _points(details.roc),
        "reliability": _points([point[:2] for point in details.reliability]),
        "bins": [
            (100 * x, 100 - 100 * y, 1 + 4 * math.sqrt(count / sum(each[2] for each in details.reliability)))
            for x, y, count in details.reliability
        ],
        "mistakes": [{**mistake._asdict(), **show(mistake.row)} for mistake in details.mistakes],
    }


def _points(points: Sequence[Sequence[float]]) -> str:
    return " ".join(f"{100 * x:.1f},{100 - 100 * y:.1f}" for x, y in points)


def _counts(details: Details, classes: int) -> tuple[np.ndarray, np.ndarray]:
    """The confusion matrix, and each cell's share of its true class."""
    counts = np.zeros((classes, classes), dtype=int)
    for true, predicted, count in details.confusion:
        counts[true, predicted] = count
    return counts, counts / counts.sum(axis=1, keepdims=True).clip(min=1)


def _matrix(details: Details, classes: list[str]) -> list[tuple[str, list[tuple[int, float]], str]]:
    counts, shares = _counts(details, len(classes))
    return [
        (name, list(zip(counts[row].tolist(), shares[row].tolist(), strict=True)), percent(details.recall.get(name)))
        for row, name in enumerate(classes)
    ]


def _heat_map(details: Details, classes: int) -> str:
    return data_url(Image.fromarray((255 - 255 * np.sqrt(_counts(details, classes)[1])).astype(np.uint8)), "png")
