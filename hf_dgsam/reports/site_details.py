"""One site's part of an evaluation's page: its classes, curves, confusions and wrong rows."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from ..common.formatting import number, percent
from ..metrics.details import Details, Mistake, details_of
from ..metrics.summaries import has_operating_point
from ..metrics.table import SENSITIVITY, SPECIFICITY
from ..tasks.base import Task
from ..tasks.curves import LISTED_ROWS
from ..tasks.outputs import Outputs
from .grid import Grid

MOST_IN_A_MATRIX, FIRST_CLASSES, MOST_CLASSES_ON_A_PAGE = 10, 10, 3000
MANY_SITES = 20
ShowRows = Callable[[list[int]], list[dict[str, Any]]]
"""From places in the data set to what `Task.show` gives."""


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


@dataclass(frozen=True)
class SiteDetails:
    task: Task
    outputs: Outputs
    show_rows: ShowRows
    row_numbers: list[int] | None
    label_column: str
    sites: int

    def of(self, values: Mapping[str, Any]) -> dict[str, Any]:
        details = details_of(values) or Details(0)
        classes, other_classes = self._classes(details)
        return {
            "matrix": self._matrix(details),
            "classes": classes,
            "other_classes": other_classes,
            "plots": list(self._plots(values, details)),
            "confusions": list(self._confusions(details)),
            "mistakes": self._examples(details.mistakes[: 4 if self.sites > MANY_SITES else None]),
        }

    def _number(self, row: int) -> int:
        return row if self.row_numbers is None else self.row_numbers[row]

    def _examples(self, mistakes: list[Mistake]) -> list[dict[str, Any]]:
        shown = self.show_rows([each.row for each in mistakes]) if mistakes else []
        return [
            dict.fromkeys(("image", "images", "words", "caption"))
            | own
            | {"row": self._number(mistake.row), "facts": self.task.page.caption(mistake)}
            for mistake, own in zip(mistakes, shown, strict=True)
        ]

    def _confusions(self, details: Details) -> Iterator[dict[str, Any]]:
        counts, unit = {cell[:2]: cell[2] for cell in details.confusion}, self.task.page.unit
        for pair, mistakes in details.confused.items():
            listed = ", ".join(str(row) for row in sorted(self._number(each.row) for each in mistakes))
            is_cut = len(mistakes) == LISTED_ROWS and counts[pair] > LISTED_ROWS
            yield {
                "true": mistakes[0].true,
                "predicted": mistakes[0].predicted,
                "count": f"{counts[pair]:,} {unit[:-1] if counts[pair] == 1 else unit}",
                "examples": self._examples(mistakes[: 1 if self.sites > MANY_SITES else 4]),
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
        most = max(FIRST_CLASSES, MOST_CLASSES_ON_A_PAGE // self.sites)
        notes = [f"{len(rows) - most} more are not shown. To see them, give fewer --domains."] * (len(rows) > most)
        others = replace(whole, title="", rows=rows[FIRST_CLASSES:most]) if rows[FIRST_CLASSES:most] else None
        return replace(whole, rows=rows[:FIRST_CLASSES], notes=notes), others

    def _plots(self, values: Mapping[str, Any], details: Details) -> Iterator[Plot]:
        wording = self.task.page
        if details.roc:
            point = (
                [(1 - values[SPECIFICITY.name], values[SENSITIVITY.name], 2.5)] if has_operating_point(values) else []
            )
            caption = "Every threshold is a point on the curve" + ", and the dot is the one in use" * bool(point)
            axes = "Negatives that are flagged", "Positives that are found"
            title = "ROC" + f", all {wording.pooled} pooled" * (SENSITIVITY.name not in values)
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
