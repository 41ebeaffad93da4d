"""What the tasks with classes for each row have in common."""

import math
from collections.abc import Iterable, Mapping

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from torch import Tensor

from ..common.names import find_name
from ..common.types import Row
from ..data.tables.categories import Encoded
from ..data.tables.columns import Domains, read_labels
from ..data.tables.labels import encode_classes
from ..data.tables.provenance import with_provenance
from ..data.tables.raw import RawData, ReadingOptions, new_fingerprint
from ..data.tables.rows import Rows
from ..errors import first_few, require
from ..metrics.details import Details
from ..metrics.table import RECALL
from ..models.linear_probe import RowLosses
from .base import Task
from .labels import Labels, LabelSurvey
from .outputs import Outputs

MOST_RECALL_KEYS = 20


class ClassLabels(Labels):
    are_classes = one_per_row = True

    def encode(self, raw: RawData, column: str, options: ReadingOptions) -> Encoded:
        return encode_classes(raw, column, options)

    def for_model(self, dataset: datasets.Dataset, outputs: list[str]) -> datasets.Dataset:
        labels = np.asarray(read_labels(dataset))
        return with_ready_labels(dataset, numbering_in(outputs, self.classes(dataset) or [], np.unique(labels))[labels])

    def renumbered(self, dataset: datasets.Dataset, numbering: np.ndarray, classes: list[str]) -> datasets.Dataset:
        labels = np.asarray(read_labels(dataset))
        numbers = np.where(labels < 0, labels, numbering[labels.clip(min=0)])
        return self.replaced(dataset, pa.array(numbers), datasets.ClassLabel(names=classes))

    def survey(self, dataset: datasets.Dataset, domains: Domains) -> LabelSurvey:
        if (matrix := self.matrix(dataset)) is None:
            return super().survey(dataset, domains)
        return survey_of_classes(self.classes(dataset) or [], matrix, domains, self.one_per_row)


class RowClasses(Task):
    """Logits stand for classes, so they can be calibrated."""

    row_losses: RowLosses

    def decisions(self, logits: np.ndarray, outputs: Outputs) -> np.ndarray:
        """Each row's class, or its flag for each label, in the shape of the labels."""
        raise NotImplementedError

    def certainty(self, prediction: Row, outputs: Outputs) -> float:
        """Orders rows for review: how far the scores in a row's `prediction` are from another decision."""
        raise NotImplementedError

    def is_right(self, logits: Tensor, labels: Tensor) -> Tensor:
        raise NotImplementedError

    def has_thresholds(self, outputs: int) -> bool:
        raise NotImplementedError

    def choose_thresholds(
        self, logits: Tensor, labels: np.ndarray, weights: np.ndarray, outputs: Outputs
    ) -> dict[str, float]:
        raise NotImplementedError

    def output_names(self, dataset: Rows) -> list[str]:
        labels = np.asarray(read_labels(dataset))
        classes = self.labels.classes(dataset) or [str(number) for number in range(labels.max() + 1)]
        require(len(classes) > 1, f"The data has only the class {classes}. A classifier needs two or more.")
        return classes


def describe_thresholds(thresholds: Mapping[str, float]) -> str:
    return first_few([f"{name} above {value:.3g}" for name, value in thresholds.items()])


def survey_of_classes(classes: list[str], matrix: np.ndarray, domains: Domains, one_per_row: bool) -> LabelSurvey:
    table, sizes = np.stack([matrix[rows].sum(axis=0) for rows in domains.rows().values()]), np.bincount(domains.ids)

    def errors(counts: np.ndarray, rows: np.ndarray) -> int:
        """Of the best constant guess for each line of `counts`. Of several labels, each is guessed by itself."""
        return (rows - counts.max(axis=1) if one_per_row else np.minimum(counts, rows[:, None] - counts)).sum()

    blind, informed = errors(table.sum(axis=0)[None], sizes.sum()[None]), errors(table, sizes)
    counts = {
        name: dict(zip(domains.names, own, strict=True)) for name, own in zip(classes, table.T.tolist(), strict=True)
    }
    return LabelSurvey(counts, {}, float(1 - informed / blind) if blind else 0.0)


def numbering_in(outputs: list[str], classes: list[str], present: Iterable[int]) -> np.ndarray:
    """For each of the data's classes, the model's output of that name, or -1 if no row has the class."""
    matches = {int(number): find_name(classes[number], outputs) for number in present}
    strangers = [classes[number] for number, match in matches.items() if match is None]
    require(
        not strangers,
        f"The model has no class named {first_few(strangers)}. It knows {first_few(outputs, 20)}. Rename "
        "or remove those classes.",
    )
    return np.array([outputs.index(str(matches[n])) if n in matches else -1 for n in range(len(classes))])


def with_ready_labels(dataset: datasets.Dataset, labels: np.ndarray) -> datasets.Dataset:
    """The data with labels that the model takes as they are."""
    dataset = with_provenance(dataset.remove_columns("label"), task=None)
    return dataset.add_column("label", labels.tolist(), new_fingerprint=new_fingerprint())


def recall_keys(names: list[str], outputs: Outputs, details: Details) -> dict[str, float]:
    """Of many classes, only one that chooses the best model gets a key."""
    chosen = outputs.chosen_metric or ""
    shown = [name for name in names if len(names) <= MOST_RECALL_KEYS or chosen.endswith(RECALL + name)]
    return {RECALL + name: details.recall.get(name, math.nan) for name in shown}


def log_odds(probability: float) -> float:
    return math.log(max(probability, 1e-45)) - math.log(max(1 - probability, 1e-45))


def with_scores(prediction: str, score: float, scores: Mapping[str, float]) -> Row:
    return {"prediction": prediction, "score": score, **{f"score_{name}": each for name, each in scores.items()}}


def class_lists(classes: list[str]) -> datasets.List:
    return datasets.List(datasets.ClassLabel(names=classes))


def lists_as_matrix(lists: pa.Array, classes: int) -> np.ndarray:
    matrix = np.zeros((len(lists), classes), dtype=bool)
    rows, numbers = pc.list_parent_indices(lists).to_numpy(), lists.flatten().to_numpy()
    matrix[rows[numbers >= 0], numbers[numbers >= 0]] = True
    return matrix
