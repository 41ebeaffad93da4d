"""What is in a data set, and what could make a result on it misleading."""

from dataclasses import dataclass

import datasets

from ..tasks import task_of_data
from ..tasks.labels import LabelSurvey
from ..tasks.structured import StructuredTask
from .contents import content_ids
from .tables.columns import arrow_column, group_rows, named_values, read_domains
from .tables.provenance import read_provenance

SHORTCUT_THRESHOLD = 0.25


@dataclass
class Audit:
    rows: dict[str, int]
    labels: LabelSurvey
    excluded: list[dict[str, str]]
    duplicates: list[list[int]]
    """Groups of rows whose inputs are identical."""

    @property
    def missing_classes(self) -> dict[str, list[str]]:
        counts = self.labels.counts
        return {d: absent for d in self.rows if (absent := [name for name in counts if not counts[name][d]])}


def audit(dataset: datasets.Dataset) -> Audit:
    domains, excluded = read_domains(dataset, "domain"), read_provenance(dataset).get("excluded", [])
    ids = content_ids(dataset)
    duplicates = [] if ids is None else [rows.tolist() for rows in group_rows(ids, 0) if len(rows) > 1]
    return Audit(domains.counts(), task_of_data(dataset).labels.survey(dataset, domains), excluded, duplicates)


def row_labels(dataset: datasets.Dataset) -> list[object] | None:
    """Unless they belong to the parts of a row."""
    has_them = "label" in dataset.column_names and not isinstance(task_of_data(dataset), StructuredTask)
    return named_values(dataset, "label") if has_them else None


def describe_rows(dataset: datasets.Dataset, groups: list[list[int]]) -> list[list[str]]:
    """Each row by its path where it has one, with its domain and label."""
    paths = arrow_column(dataset, "path") if "path" in dataset.column_names else None
    domains, labels = read_domains(dataset, "domain"), row_labels(dataset)

    def describe(row: int) -> str:
        label = "" if labels is None else f", {labels[row]}"
        return f"{f'row {row}' if paths is None else paths[row]} ({domains.names[domains.ids[row]]}{label})"

    return [[describe(row) for row in rows] for rows in groups]
