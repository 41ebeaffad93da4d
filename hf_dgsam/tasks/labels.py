"""How a task's labels are found in a source, and held in a loaded data set."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

import datasets
import numpy as np
import pyarrow as pa

from ..data.tables.categories import Encoded
from ..data.tables.columns import Domains, label_feature, read_labels
from ..data.tables.labels import encode_numbers
from ..data.tables.raw import ColumnNames, RawData, ReadingOptions, new_fingerprint
from ..data.tables.rows import Rows
from ..errors import require

NO_OUTPUT = -100
"""The label of a row or a word whose class the model lacks. It is always a mistake, and cross-entropy leaves it out."""


@dataclass
class LabelSurvey:
    """What `inspect` and `fit` learn from the labels."""

    counts: dict[str, dict[str, int]] = field(default_factory=dict)
    """Rows by class and domain."""
    targets: dict[str, tuple[float, float]] = field(default_factory=dict)
    """Mean and SD by domain."""
    domain_explains: float = 0.0
    """The share of a blind guess's errors, or of the variance, that knowing only the domain removes."""


class Labels:
    """By itself: a number for each row."""

    column = "label"
    """Its name in a loaded data set."""
    reading_options: tuple[str, ...] = ()
    """Arguments of `load_domain_dataset` that mean nothing for other labels."""
    file_columns: tuple[str, ...] = ()
    """Those that hold paths, which must not count in the data's fingerprint."""
    are_classes = False
    fewest_classes = 2
    are_lists = False

    # In a source

    def arrange(self, raw: RawData, names: ColumnNames) -> ColumnNames:
        """Change a source's columns before any is given its role."""
        return names

    def find(self, raw: RawData, names: ColumnNames) -> str | None:
        return raw.column_for("label", names)

    def can_encode(self, raw: RawData, column: str) -> bool:
        """Other lists are left to the user's own code."""
        return self.are_lists or not pa.types.is_nested(raw.dataset.data.schema.field(column).type)

    def encode(self, raw: RawData, column: str, options: ReadingOptions) -> Encoded:
        return encode_numbers(raw, column, options)

    def check_repeated_file(self, raw: RawData, path: str, rows: tuple[int, int], labels: pa.Array) -> None:
        """Called if two rows name one file."""
        require(
            labels[rows[0]] == labels[rows[1]],
            f"{raw.where(rows[1])}: {path} has another label in {raw.locate(rows[0])}. Keep the right row only.",
        )

    def check_loaded(self, raw: RawData, dataset: datasets.Dataset, raw_rows: np.ndarray) -> None:
        """Refuse labels that do not suit their inputs."""

    # In a loaded data set

    def row_classes(self, dataset: Rows) -> list[str] | None:
        """The names of the classes that the `label` column numbers."""
        return getattr(label_feature(dataset), "names", None)

    def classes(self, dataset: Rows) -> list[str] | None:
        return self.row_classes(dataset)

    def matrix(self, dataset: datasets.Dataset) -> np.ndarray | None:
        """Rows by classes: whether the row has that class."""
        classes, labels = self.row_classes(dataset), read_labels(dataset)
        return None if classes is None or labels is None else labels[:, None] == np.arange(len(classes))

    def replaced(self, dataset: datasets.Dataset, values: pa.Array, feature: object) -> datasets.Dataset:
        rest = dataset.remove_columns(self.column)
        return rest.add_column(self.column, values, feature=feature, new_fingerprint=new_fingerprint())

    def renumbered(self, dataset: datasets.Dataset, numbering: np.ndarray, classes: list[str]) -> datasets.Dataset:
        """`numbering` gives each old class its place in `classes`, or a negative number."""
        return dataset

    def with_only_classes(self, dataset: datasets.Dataset, is_kept: np.ndarray) -> datasets.Dataset:
        names = np.array(self.classes(dataset))[is_kept].tolist()
        return self.renumbered(dataset, np.where(is_kept, is_kept.cumsum() - 1, NO_OUTPUT), names)

    def to_bytes(self, dataset: Rows) -> bytes:
        """For the data's fingerprint."""
        return b"" if (labels := read_labels(dataset)) is None else labels.astype("<f8").tobytes()

    def converter(self, dataset: Rows, outputs: int) -> Callable[[Iterable[int]], list[float]] | None:
        """From a row's stored label to the model's, if they differ."""
        return None

    def shape(self, outputs: int) -> tuple[int, ...]:
        return ()

    def survey(self, dataset: datasets.Dataset, domains: Domains) -> LabelSurvey:
        if (labels := read_labels(dataset)) is None:
            return LabelSurvey()
        parts = {name: labels[rows] for name, rows in domains.rows().items()}
        within = sum(part.var() * len(part) for part in parts.values()) / len(labels)
        targets = {name: (float(part.mean()), float(part.std())) for name, part in parts.items()}
        return LabelSurvey({}, targets, float(1 - within / labels.var()) if labels.var() else 0.0)

    def for_model(self, dataset: datasets.Dataset, outputs: list[str]) -> datasets.Dataset:
        """The data with its labels as a saved model numbers them."""
        require(read_labels(dataset) is not None, "The data has no single label per row. Set label_column.")
        return dataset
