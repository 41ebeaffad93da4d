"""One self-contained HTML page of a model's scores, curves and mistakes. It holds rows of the data."""

import math
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from ..common.formatting import number, percent
from ..metrics.details import Details, details_of
from ..metrics.summaries import Scores, groups_of, has_operating_point, headline_metrics, remarks_on, summarize
from ..metrics.table import MSE, OPERATING_POINT, SENSITIVITY, SPECIFICITY, Metric, metric_named
from ..tasks.base import Task
from ..tasks.classes import describe_thresholds
from ..tasks.multi_label import MultiLabel
from ..tasks.outputs import Outputs
from .estimate import make_estimate
from .grid import Grid, render_template
from .score_table import describe_threshold, operating_points, operating_table
from .site_details import ShowRows, SiteDetails
from .terms import terms_in
from .verdict import site_table, verdict, worst_first

MOST_OPENED = 3
NEW, TRAINED, UNKNOWN = "new sites", "sites that it trained on", "sites"


class Part(NamedTuple):
    lead: str
    tables: list[Grid]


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
    show_rows: ShowRows
    row_numbers: list[int] | None
    """In the user's table, if only some of its rows were scored."""
    label_column: str
    group_column: str | None

    def render(self, title: str) -> str:
        parts = {kind: self._worst_first(part) for kind, part in by_standing(self.scores, self.trained).items()}
        anchors = {name: f"site-{place}" for place, name in enumerate(self.scores, start=1)}
        first = next(iter(self.scores.values()))
        wording, metrics = self.task.page, headline_metrics(first)
        describer = SiteDetails(
            self.task, self.outputs, self.show_rows, self.row_numbers, self.label_column, len(anchors)
        )
        sites = [
            {"name": name, "anchor": anchors[name], "headline": self._headline(values, kind), **describer.of(values)}
            for kind, part in parts.items()
            for name, values in part.items()
        ]
        overview = [
            Part(" ".join(self._lead(kind, part)), self._tables(kind, part, anchors)) for kind, part in parts.items()
        ]
        tables = {f"At {kind}": part for kind, part in parts.items()} | {
            "Groups, over all sites": groups_of(self.scores)
        }
        used = ["site 95% interval", "recall" * any(site["classes"] for site in sites)]
        return render_template(
            "evaluation.html",
            title=title,
            overview=overview,
            remarks=[*self._remarks(), *remarks_on(self.scores), *filter(None, [wording.remark])],
            all_metrics=[_all_metrics(name, part, metrics) for name, part in tables.items() if part],
            sites=sites,
            opened=MOST_OPENED,
            wording=wording,
            terms=terms_in(used, [*metrics, *OPERATING_POINT * has_operating_point(first)]),
        )

    def _worst_first(self, scores: Scores) -> Scores:
        return {name: scores[name] for name in worst_first(make_estimate(scores, self.metric.name, left_out=False))}

    def _headline(self, values: Mapping[str, Any], kind: str) -> str:
        rows, standing = (details_of(values) or Details(0)).rows, {NEW: "new, ", TRAINED: "trained on, "}.get(kind, "")
        return f"{standing}{rows:,} rows, {self.metric.words} {self.metric.show(values[self.metric.name])}"

    def _lead(self, kind: str, scores: Scores) -> Iterator[str]:
        summary, name, (worst, *others) = summarize(scores), self.metric.name, scores
        where = {NEW: f"At {worst}, a new site", TRAINED: f"At {worst}, a site that it trained on"}
        where_all = f"At {len(scores)} {kind}" if others else where.get(kind, "On these rows")
        yield verdict(make_estimate(scores, name, left_out=False), where_all)
        if others:
            yield f"The worst is {worst}, with {self.metric.show(summary[f'worst_{name}'])}."
        if self.metric is MSE:
            yield f"A typical error, the root of that, is {number(math.sqrt(summary[name]))} {self._unit}."
        if has_operating_point(summary) and not math.isnan(summary[SENSITIVITY.name] + summary[SPECIFICITY.name]):
            found, spared = summary[SENSITIVITY.name], summary[SPECIFICITY.name]
            positive = self.outputs.names(2)[self.outputs.positive]
            yield (
                f"The model finds {percent(found)}% of the rows of {positive}, "
                f"and flags {percent(1 - spared)}% of the rest."
            )
        if kind == TRAINED:
            yield "The model has seen rows from there, perhaps these very ones, so this says nothing about a new site."

    @property
    def _unit(self) -> str:
        return f"in the unit of “{self.label_column}”"

    def _tables(self, kind: str, scores: Scores, anchors: Mapping[str, str]) -> list[Grid]:
        estimate = make_estimate(scores, self.metric.name, left_out=False)
        table = site_table(estimate, f"{kind.capitalize()}, the worst first")
        tables, marked = [replace(table, links=[anchors[name] for name in worst_first(estimate)])], table.marked
        if points := operating_points(scores):
            tables.append(Grid(f"Operating point at {kind}", *operating_table(points), marked=marked))
        return tables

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


def _all_metrics(title: str, scores: Scores, metrics: list[str]) -> Grid:
    lines = [*scores.items(), *[("(mean)", summarize(scores))] * (len(scores) > 1)]
    rows = [[name, *(metric_named(each).show(values.get(each)) for each in metrics)] for name, values in lines]
    return Grid(title, ["", *(each.replace("_", " ") for each in metrics)], rows, marked=[len(scores)])
