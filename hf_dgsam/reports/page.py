"""One self-contained HTML page of a model's scores, curves and mistakes. It holds rows of the data."""

import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from ..common.formatting import number, percent
from ..common.types import Row
from ..metrics.details import Details, Mistake, details_of
from ..metrics.summaries import Scores, groups_of, has_operating_point, headline_metrics, remarks_on, summarize
from ..metrics.table import MSE, OPERATING_POINT, SENSITIVITY, SPECIFICITY, Metric, metric_named
from ..tasks.base import Task
from ..tasks.classes import describe_thresholds
from ..tasks.curves import LISTED_ROWS
from ..tasks.multi_label import MultiLabel
from ..tasks.outputs import Outputs
from .estimate import Estimate, make_estimate
from .grid import Grid
from .html_pages import render_template, terms_in
from .score_table import describe_threshold, operating_points, operating_table
from .verdict import site_table, verdict, worst_first

MOST_OPENED, MANY_SITES = 3, 20
MOST_IN_A_MATRIX, FIRST_CLASSES, MOST_CLASSES_ON_A_PAGE = 10, 10, 3000
NEW, TRAINED, UNKNOWN = "new sites", "sites that it trained on", "sites"


class Plot(NamedTuple):
    """On the unit square, with its diagonal."""

    title: str
    across: str
    up: str
    caption: str
    line: Sequence[Sequence[float]] = ()
    dots: Sequence[tuple[float, float, float]] = ()
    """With their radii."""
    ticks: Sequence[str] = ("0", "50%", "100%")


def by_standing(scores: Scores, trained: Collection[str] | None) -> dict[str, Scores]:
    """`trained` is None if the model does not say where it trained."""
    if trained is None:
        return {UNKNOWN: scores}
    parts = {
        kind: {name: values for name, values in scores.items() if (name in trained) == (kind == TRAINED)}
        for kind in (NEW, TRAINED)
    }
    return {kind: part for kind, part in parts.items() if part}


@dataclass(frozen=True)
class EvaluationPage:
    scores: Scores
    task: Task
    outputs: Outputs
    metric: Metric
    """The one that leads."""
    trained: Collection[str] | None
    show_rows: Callable[[list[int]], list[Row]]
    """From places in the data set to what the task's `page.show` gives."""
    row_numbers: Sequence[int]
    """For each of those places, the row's number in the user's table."""
    label_column: str
    group_column: str | None

    def render(self, title: str) -> str:
        anchors = {name: f"site-{place}" for place, name in enumerate(self.scores, start=1)}
        first = next(iter(self.scores.values()))
        metrics = headline_metrics(first)
        overview, all_metrics, sites = [], [], []
        for kind, part in by_standing(self.scores, self.trained).items():
            estimate = make_estimate(part, self.metric.name, left_out=False)
            scores = {name: part[name] for name in worst_first(estimate)}
            table = site_table(estimate, f"{kind.capitalize()}, the worst first")
            tables = [replace(table, links=[anchors[name] for name in scores])]
            if points := operating_points(scores):
                tables.append(replace(operating_table(points), title=f"Operating point at {kind}"))
            overview.append({"lead": " ".join(self._lead(kind, scores, estimate)), "tables": tables})
            all_metrics.append(_all_metrics(f"At {kind}", scores, metrics))
            sites += [{"name": name, "anchor": anchors[name], **self._site(kind, scores[name])} for name in scores]
        if groups := groups_of(self.scores):
            all_metrics.append(_all_metrics("Groups, over all sites", groups, metrics))
        used = ["site 95% interval", "recall" if any(site["classes"] for site in sites) else ""]
        return render_template(
            "evaluation.html",
            title=title,
            overview=overview,
            remarks=[*self._remarks(), *remarks_on(self.scores), *filter(None, [self.task.page.remark])],
            all_metrics=all_metrics,
            sites=sites,
            opened=MOST_OPENED,
            wording=self.task.page,
            terms=terms_in(used, [*metrics, *OPERATING_POINT] if has_operating_point(first) else metrics),
        )

    def _lead(self, kind: str, scores: Scores, estimate: Estimate) -> Iterator[str]:
        summary, name, (worst, *others) = summarize(scores), self.metric.name, scores
        where = {NEW: f"At {worst}, a new site", TRAINED: f"At {worst}, a site that it trained on"}
        where_all = f"At {len(scores)} {kind}" if others else where.get(kind, "On these rows")
        yield verdict(estimate, where_all)
        if others:
            yield f"The worst is {worst}, with {self.metric.show(summary[f'worst_{name}'])}."
        if self.metric is MSE:
            root = number(math.sqrt(summary[name]))
            yield f"A typical error, the root of that, is {root} in the unit of “{self.label_column}”."
        if has_operating_point(summary) and not math.isnan(summary[SENSITIVITY.name] + summary[SPECIFICITY.name]):
            found, spared = summary[SENSITIVITY.name], summary[SPECIFICITY.name]
            positive = self.outputs.names(2)[self.outputs.positive]
            yield (
                f"The model finds {percent(found)}% of the rows of {positive}, "
                f"and flags {percent(1 - spared)}% of the rest."
            )
        if kind == TRAINED:
            yield "The model has seen rows from there, perhaps these very ones, so this says nothing about a new site."

    def _remarks(self) -> Iterator[str]:
        if has_operating_point(next(iter(self.scores.values()))):
            yield describe_threshold(self.outputs)
        if isinstance(self.task, MultiLabel) and self.outputs.thresholds:
            yield f"Predictions use the model's thresholds: {describe_thresholds(self.outputs.thresholds)}."
        if self.trained is None:
            yield "Whether the model trained on these rows is not known. If it did, the scores flatter it."
        if self.group_column:
            yield f"Intervals are over the groups in “{self.group_column}”."
        else:
            yield "Intervals take the rows as independent. If several belong to one patient, say, give a group_column."

    def _site(self, kind: str, values: Mapping[str, float]) -> dict[str, object]:
        details, standing = details_of(values) or Details(0), {NEW: "new, ", TRAINED: "trained on, "}.get(kind, "")
        classes, other_classes = self._classes(details)
        score = self.metric.show(values[self.metric.name])
        return {
            "headline": f"{standing}{details.rows:,} rows, {self.metric.words} {score}",
            "matrix": self._matrix(details),
            "classes": classes,
            "other_classes": other_classes,
            "plots": list(self._plots(values, details)),
            "confusions": list(self._confusions(details)),
            "mistakes": self._examples(details.mistakes[: 4 if len(self.scores) > MANY_SITES else None]),
        }

    def _examples(self, mistakes: list[Mistake]) -> list[Row]:
        shown = self.show_rows([each.row for each in mistakes]) if mistakes else []
        return [
            dict.fromkeys(("image", "images", "words", "caption"))
            | own
            | {"row": self.row_numbers[mistake.row], "facts": self.task.page.caption(mistake)}
            for mistake, own in zip(mistakes, shown, strict=True)
        ]

    def _confusions(self, details: Details) -> Iterator[Row]:
        counts, unit = {cell[:2]: cell[2] for cell in details.confusion}, self.task.page.unit
        for pair, mistakes in details.confused.items():
            listed = ", ".join(str(row) for row in sorted(self.row_numbers[each.row] for each in mistakes))
            is_cut = len(mistakes) == LISTED_ROWS and counts[pair] > LISTED_ROWS
            yield {
                "true": mistakes[0].true,
                "predicted": mistakes[0].predicted,
                "count": f"{counts[pair]:,} {unit[:-1] if counts[pair] == 1 else unit}",
                "examples": self._examples(mistakes[: 1 if len(self.scores) > MANY_SITES else 4]),
                "rows": f"{len(mistakes)} of the rows: {listed}. predict lists all." if is_cut else f"Rows: {listed}.",
            }

    def _matrix(self, details: Details) -> list[tuple[str, list[tuple[int, float]]]]:
        """Each cell's count, and its share of its true class."""
        classes = self.outputs.classes or []
        if not details.confusion or len(classes) > MOST_IN_A_MATRIX:
            return []
        counts = np.zeros((len(classes),) * 2, dtype=int)
        for true, predicted, count in details.confusion:
            counts[true, predicted] = count
        rows = zip(classes, counts.tolist(), strict=True)
        return [(name, [(count, count / max(1, sum(own))) for count in own]) for name, own in rows]

    def _classes(self, details: Details) -> tuple[Grid | None, Grid | None]:
        """The first few, and the others."""
        unit = self.task.page.unit
        if details.label_counts:
            counts = sorted(details.label_counts.items(), key=lambda item: -item[1][1] - item[1][2])
            header = ["Class", "Found", "Missed", "False alarms", "Recall", *["IoU"] * (unit == "pixels")]
            rows = [
                [name, *(f"{each:,}" for each in (found, missed, alarms)), SENSITIVITY.show(details.recall.get(name))]
                + ([f"{found / (found + missed + alarms):.3f}"] if unit == "pixels" else [])
                for name, (_, alarms, missed, found) in counts
            ]
            whole = Grid(f"Each class's {unit}, the most errors first", header, rows)
        elif details.recall:
            true, _, counted = zip(*details.confusion, strict=True)
            sizes = dict(zip(self.outputs.classes or (), np.bincount(true, counted).astype(int).tolist(), strict=False))
            order = sorted(details.recall, key=details.recall.__getitem__)
            rows = [[name, f"{sizes[name]:,}", f"{percent(details.recall[name])}%"] for name in order]
            whole = Grid("Classes, the weakest first", ["Class", unit.capitalize(), "Recall"], rows)
        else:
            return None, None
        most = max(FIRST_CLASSES, MOST_CLASSES_ON_A_PAGE // len(self.scores))
        notes = [f"{len(rows) - most} more are not shown. To see them, give fewer --domains."] * (len(rows) > most)
        others = replace(whole, title="", rows=rows[FIRST_CLASSES:most]) if rows[FIRST_CLASSES:most] else None
        return replace(whole, rows=rows[:FIRST_CLASSES], notes=notes), others

    def _plots(self, values: Mapping[str, float], details: Details) -> Iterator[Plot]:
        wording = self.task.page
        if details.roc:
            caption, point = "Every threshold is a point on the curve", []
            if has_operating_point(values):
                caption += ", and the dot is the one in use"
                point.append((1 - values[SPECIFICITY.name], values[SENSITIVITY.name], 2.5))
            axes = "Negatives that are flagged", "Positives that are found"
            title = "ROC" if SENSITIVITY.name in values else f"ROC, all {wording.pooled} pooled"
            yield Plot(title, *axes, f"{caption}. The dashed line is guessing.", details.roc, point)
        if bins := details.reliability:
            total = sum(count for _, _, count in bins)
            dots = [(x, y, 1 + 4 * math.sqrt(count / total)) for x, y, count in bins]
            caption = "Below the dashed line, the probabilities are too high. A larger dot has more rows."
            yield Plot("Can its probabilities be trusted?", *wording.reliability, caption, dots=dots)
        if details.scatter:
            low, high = float(np.min(details.scatter)), float(np.max(details.scatter))
            dots = [(x, y, 1.0) for x, y in ((np.array(details.scatter) - low) / (high - low or 1)).tolist()]
            ticks = [number(low), number((low + high) / 2), number(high)]
            caption = f"{len(dots)} rows, in the unit of “{self.label_column}”. On the dashed line they are right."
            yield Plot("Predicted against true", "True", "Predicted", caption, dots=dots, ticks=ticks)


def _all_metrics(title: str, scores: Scores, metrics: list[str]) -> Grid:
    lines = [*scores.items(), ("(mean)", summarize(scores))] if len(scores) > 1 else list(scores.items())
    rows = [[name, *(metric_named(each).show(values.get(each)) for each in metrics)] for name, values in lines]
    return Grid(title, ["", *(each.replace("_", " ") for each in metrics)], rows, marked=[len(scores)])
