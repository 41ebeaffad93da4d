"""Gathering what the page of a saved model's evaluation shows."""

import datasets

from ..common.types import Row
from ..data.tables.columns import undecoded
from ..data.tables.provenance import read_provenance
from ..metrics.summaries import Scores
from ..reports.page import EvaluationPage
from ..tasks.outputs import Outputs
from ..tasks.structured import StructuredTask
from .attribution import looked_at
from .model import SavedModel
from .predictions import row_numbers

MOST_EXPLAINED = 60
"""Rows on a page, from the worst site on. Each costs as much as predicting some dozens."""


def evaluation_page(
    saved: SavedModel, dataset: datasets.Dataset, scores: Scores, outputs: Outputs, batch_size: int
) -> EvaluationPage:
    task, modality, facts = saved.task, saved.modality, read_provenance(dataset)
    stored = undecoded(saved.with_own_labels(dataset) if isinstance(task, StructuredTask) else dataset)
    explained: dict[int, Row] = {}

    def show(row: int) -> Row:
        if row not in explained and len(explained) < MOST_EXPLAINED:
            explained[row] = looked_at(saved, dataset.select([row], keep_in_memory=True))
        return task.page.show(modality, stored[row], None, outputs) | explained.get(row, {})

    def show_rows(rows: list[int]) -> list[Row]:
        """Masks, tags and boxes are not kept while scoring, so these few rows are predicted again."""
        if not isinstance(task, StructuredTask):
            return list(map(show, rows))
        predicted = saved.predict(dataset.select(rows, keep_in_memory=True), batch_size)
        return [
            task.page.show(modality, stored[row], own["prediction"], outputs)
            for row, own in zip(rows, predicted, strict=True)
        ]

    metric, trained = saved.metric_for(dataset, None), saved.sites_trained_on(list(scores))
    label = facts.get("source_columns", {}).get(task.labels.column, task.labels.column)
    group = facts.get("group_column")
    return EvaluationPage(scores, task, outputs, metric, trained, show_rows, row_numbers(dataset), label, group)
