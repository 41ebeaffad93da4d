"""Gathering what the page of a saved model's evaluation shows."""

from pathlib import Path
from typing import Any

import datasets

from ...common.compat import selected_rows
from ...common.files import read_json
from ...common.names import spelling_key
from ...metrics.summaries import Scores
from ...modalities import require_modality
from ...results.page import EvaluationPage
from ...tables.columns import ONE_DOMAIN, undecoded
from ...tables.provenance import read_provenance
from ...tasks.outputs import Outputs
from ...training.output_dir import SCORES
from .compare import metric_to_judge_by
from .model import SavedModel


def sites_trained_on(saved: SavedModel, sites: list[str]) -> list[str] | None:
    """Those of `sites`. None if the model does not say, or if these rows or some that it learnt from name no site."""
    known, results = saved.reference.domains, Path(saved.name, SCORES[1])
    if not known and results.is_file():  # as an earlier release wrote it
        rows = read_json(results, "Delete it.").get("rows", {})
        known = [*rows.get("train", ()), *rows.get("validation", ())]
    if not known or ONE_DOMAIN in (*known, *sites):
        return None
    keys = set(map(spelling_key, known))
    return [site for site in sites if spelling_key(site) in keys]


def evaluation_page(
    saved: SavedModel, dataset: datasets.Dataset, scores: Scores, outputs: Outputs, batch_size: int
) -> EvaluationPage:
    task, facts, kept = saved.task, read_provenance(dataset), selected_rows(dataset)
    stored, modality = (
        undecoded(saved.with_own_labels(dataset) if task.has_own_encoder else dataset),
        require_modality(dataset),
    )

    def show_rows(rows: list[int]) -> list[dict[str, Any]]:
        """Masks, tags and boxes are not kept while scoring, so these few rows are predicted again."""
        if task.makes_tables:
            return [task.show(modality, stored[row], None, outputs) for row in rows]
        predicted = saved.predict(dataset.select(rows, keep_in_memory=True), batch_size)
        return [
            task.show(modality, stored[row], own["prediction"], outputs)
            for row, own in zip(rows, predicted, strict=True)
        ]

    return EvaluationPage(
        scores,
        task,
        outputs,
        metric_to_judge_by(task, dataset, saved.classes, None),
        sites_trained_on(saved, list(scores)),
        show_rows,
        None if kept is None else kept.to_pylist(),
        facts.get("source_columns", {}).get(task.column, task.column),
        facts.get("group_column"),
    )
