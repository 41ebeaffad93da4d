"""What the tasks that give a class to each part of a row, such as a pixel or a word, have in common."""

from typing import Any, ClassVar

from torch import Tensor
from transformers import PreTrainedModel

from ..common.names import find_name
from ..common.options import MethodOptions
from ..errors import require
from ..modalities.base import Architecture, Encoder, Modality
from ..models.labels import require_outputs_for
from ..tables.raw import ColumnNames, RawData
from ..tables.rows import Rows
from .base import Task


class ClassesOfParts(Task):
    model_kind: ClassVar[Architecture]
    usual_columns: ClassVar[tuple[str, ...]]
    """Where the labels are looked for, if the user has named no column."""
    pipeline_arguments: ClassVar[tuple[str, ...]] = ()
    is_named_by_folders = makes_tables = has_positive_class = False
    has_classes = has_own_encoder = shapes_unlabelled_rows = True

    def find_labels(self, raw: RawData, names: ColumnNames) -> str | None:
        wanted = self.usual_columns if names.label in ("label", None) else [names.label]
        column = next(filter(None, (find_name(each, raw.dataset.column_names) for each in wanted)), None)
        require(
            column or names.optional,
            f"{raw.origin} has no column {wanted[0]!r}, only {raw.dataset.column_names}. Set label_column.",
        )
        return column

    def can_encode(self, raw: RawData, column: str) -> bool:
        return True

    def row_classes(self, dataset: Rows) -> list[str] | None:
        return None

    def output_names(self, dataset: Rows) -> list[str]:
        classes = self.classes(dataset) or []
        require(len(classes) > 1, f"The data has only the class {classes}. A model needs two or more.")
        return classes

    def architecture(self, modality: Modality) -> Architecture:
        return self.model_kind

    def is_made_for(self, config: object) -> bool:
        return any(name.endswith(self.model_kind.suffix) for name in getattr(config, "architectures", None) or ())

    def name_outputs(self, model: PreTrainedModel, dataset: Rows) -> None:
        require_outputs_for(model, self.output_names(dataset))

    def require_plain_loss(self, args: MethodOptions) -> None:
        require(
            not getattr(args, "label_smoothing_factor", 0),
            "label_smoothing_factor needs one class per row. Set it to 0.",
        )

    def for_scoring(self, modality: Modality, model: PreTrainedModel, dataset: Rows, processor: Any) -> Encoder:
        return self.prepare(modality, model, dataset, MethodOptions(), processor, False).encoder

    def needs_float32(self, labels: Any) -> bool:
        return False

    @staticmethod
    def main(logits: Any) -> Tensor:
        """Of a model's outputs."""
        return logits if isinstance(logits, Tensor) else logits[0]
