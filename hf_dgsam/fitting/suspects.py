"""`suspect_labels.csv`, and its first rows for the page."""

from pathlib import Path

import torch

from ..common.compat import selected_rows
from ..common.types import Row
from ..data.tables.columns import named_values, undecoded
from ..data.tables.provenance import read_provenance, with_provenance
from ..engine.evaluation.suspect_labels import rank_labels
from ..serving.predictions import known_columns, write_predictions
from ..tasks.outputs import Outputs
from .problem import Predicted, Problem

MOST_SHOWN = 8


def write_suspects(path: Path, problem: Problem, predicted: Predicted, outputs: Outputs) -> list[Row]:
    """Every row that was left out, the likeliest error first. Returns the first few that the model disagrees with."""
    if not predicted or (found := rank_labels(problem.task, predicted)) is None:
        return []
    rows = problem.dataset.select(found.rows, keep_in_memory=True)
    own = known_columns(with_provenance(rows, names_in_output=read_provenance(rows).get("source_columns", {})))
    numbers, labels = selected_rows(rows).to_pylist(), named_values(rows, problem.task.labels.column)  # type: ignore[union-attr]
    plain = Outputs(outputs.classes, outputs.positive_class)
    guesses = [problem.task.describe(each, plain)["prediction"] for each in torch.from_numpy(found.logits)]
    added = {"row": numbers, "prediction": guesses, "score_of_doubt": found.doubts.round(3).tolist()}
    table = own | added
    write_predictions((dict(zip(table, cells, strict=True)) for cells in zip(*table.values(), strict=True)), path)
    stored, sites = undecoded(rows), named_values(rows, "domain")
    return [
        dict.fromkeys(("images", "words"))
        | problem.modality.show(stored[place])
        | {"row": numbers[place], "facts": {"Site": sites[place], "Label": labels[place], "Looks like": guesses[place]}}
        for place in range(min(MOST_SHOWN, len(rows)))
        if guesses[place] != labels[place]
    ]
