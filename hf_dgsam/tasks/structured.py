"""What the tasks have in common that label the parts of a row: its objects, pixels or words."""

from typing import ClassVar

import datasets
import numpy as np
import pyarrow as pa
from transformers import PreTrainedModel

from ..common.names import find_name
from ..common.options import MethodOptions
from ..common.types import Row
from ..data.tables.categories import Encoded
from ..data.tables.columns import Domains, arrow_column
from ..data.tables.raw import ColumnNames, RawData
from ..data.tables.rows import Rows
from ..errors import require
from ..metrics.details import Mistake
from ..modalities.base import Architecture, Encoder, Modality, Prepared, Preparer
from ..models.processors import Processor
from .base import Task
from .classes import lists_as_matrix, survey_of_classes
from .curves import largest
from .labels import Labels, LabelSurvey
from .models import ModelKind
from .outputs import DomainOutputs


class PartLabels(Labels):
    are_classes = are_lists = True
    usual_columns: tuple[str, ...]
    """Where they are looked for, if the user has named no column."""
    class_field: tuple[str, ...] = ("category",)
    """Where, in a cell, the list of class numbers is."""

    def find(self, raw: RawData, names: ColumnNames) -> str | None:
        wanted = self.usual_columns if names.label in ("label", None) else [names.label]
        column = next(filter(None, (find_name(each, raw.dataset.column_names) for each in wanted)), None)
        require(
            column or names.optional,
            f"{raw.origin} has no column {wanted[0]!r}, only {raw.dataset.column_names}. Set label_column.",
        )
        return column

    def row_classes(self, dataset: Rows) -> list[str] | None:
        return None

    def classes(self, dataset: Rows) -> list[str] | None:
        feature = getattr(dataset, "features", {}).get(self.column)
        feature = feature.get(*self.class_field) if isinstance(feature, dict) and self.class_field else feature
        return getattr(getattr(feature, "feature", None), "names", None)

    def survey(self, dataset: datasets.Dataset, domains: Domains) -> LabelSurvey:
        """It counts the rows that show each class."""
        classes = self.classes(dataset) or []
        matrix = lists_as_matrix(arrow_column(dataset, self.column, *self.class_field), len(classes))
        return survey_of_classes(classes, matrix, domains, one_per_row=False)


class PartModel(ModelKind, Preparer):
    """Its labels move with its inputs, so it has an encoder of its own."""

    own_architecture: ClassVar[Architecture]

    def architecture(self, modality: Modality) -> Architecture:
        return self.own_architecture

    def preparer(self, modality: Modality) -> Preparer:
        return self

    def is_class_of(self, config: object) -> bool:
        return any(name.endswith(self.own_architecture.suffix) for name in getattr(config, "architectures", None) or ())

    def encoder(self, model: PreTrainedModel, args: MethodOptions, processor: Processor | None) -> Prepared:
        raise NotImplementedError

    def prepare(
        self, model: PreTrainedModel, dataset: Rows, args: MethodOptions, processor: Processor | None, trains: bool
    ) -> Prepared:
        smoothing = getattr(args, "label_smoothing_factor", 0)
        require(not smoothing, "label_smoothing_factor needs one class per row. Set it to 0.")
        return self.encoder(model, args, processor)

    def for_scoring(self, model: PreTrainedModel, dataset: Rows, processor: Processor | None) -> Encoder:
        return self.encoder(model, MethodOptions(), processor).encoder

    def as_served(self, model: PreTrainedModel, name: str, dataset: Rows) -> Prepared:
        (modality,) = self.modalities
        return modality.as_served(model, name, dataset)


class StructuredTask(Task):
    """Its logits make no table, so `row_outputs` keeps what `score` needs of each row."""

    labels: PartLabels
    model: PartModel

    def output_names(self, dataset: Rows) -> list[str]:
        classes = self.labels.classes(dataset) or []
        are_enough = len(classes) >= self.labels.fewest_classes
        require(are_enough, f"The data has only the class {classes}. A model needs two or more.")
        return classes


def as_column(cells: list[Row], feature: Row) -> Encoded:
    return pa.array(cells, datasets.Features(column=feature).arrow_schema.field(0).type), feature


def worst_rows(found: DomainOutputs, errors: np.ndarray) -> list[Mistake]:
    return [Mistake(int(found.rows[i]), "", "", float(errors[i])) for i in largest(errors, errors > 0)]
