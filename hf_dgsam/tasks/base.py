"""What a task, such as classification or detection, must know."""

from collections.abc import Iterable
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from ..common.types import Row
from ..data.tables.categories import Encoded
from ..data.tables.raw import RawData, ReadingOptions
from ..data.tables.rows import Rows
from ..metrics.details import Details
from ..metrics.table import Metric, default_metric
from ..modalities.base import Encoder
from ..models.linear_probe import RowLosses
from .labels import Labels, LabelSurvey
from .models import ModelKind
from .outputs import DomainOutputs, Logits, Outputs, main_logits
from .page import Page
from .sets import PredictionSets


class Task:
    """What is predicted from a row. By itself: a number for each row, from a model with one output.

    A task of your own sets `name` and `metrics`, and writes `loss`, `measure` and `describe`.

    Example:
        `load_domain_dataset("visits.csv", task=Counts())`, or `--task counts.py`, for a subclass `Counts`.
    """

    name: ClassVar[str]
    """It is stored with the model."""
    metrics: ClassVar[tuple[Metric, ...]] = ()
    """Those that `measure` gives."""
    labels: Labels = Labels()
    """How they are read and held."""
    model: ModelKind = ModelKind(pipeline_arguments=("function_to_apply='none'",))
    page: Page = Page()
    sets: PredictionSets | None = None
    row_losses: RowLosses | None = None
    """With it, the head can be fitted as a linear probe."""

    @property
    def is_built_in(self) -> bool:
        """If so, a Transformers model computes the loss itself."""
        return type(self).__module__.startswith("hf_dgsam.")

    # What every task writes

    def loss(self, logits: Tensor, labels: Tensor) -> Tensor:
        """The loss that trains the model.

        Args:
            logits: Of shape [rows, outputs].
            labels: One entry for each row.

        Returns:
            The mean over the batch.
        """
        raise NotImplementedError(f"{type(self).__name__} must define loss(self, logits, labels).")

    def measure(self, logits: np.ndarray, labels: np.ndarray) -> dict[str, float]:
        """Score one domain.

        Args:
            logits: Of shape [rows, outputs].
            labels: Of shape [rows, values].

        Returns:
            The value of each of `metrics`, by name.
        """
        return {}

    def describe(self, logits: Tensor, outputs: Outputs) -> Row:
        """Turn logits into a prediction.

        Args:
            logits: Of one row.
            outputs: The model's class names and thresholds.

        Returns:
            The columns that `predict` writes.
        """
        return {"prediction": logits.item() if len(logits) == 1 else logits.tolist()}

    def output_names(self, dataset: Rows) -> list[str]:
        """Name the model's outputs, and so give their number.

        Args:
            dataset: The training rows.

        Returns:
            A name for each output, in order.
        """
        return ["target"]

    def encode(self, raw: RawData, column: str, options: ReadingOptions) -> Encoded:
        """Read the labels. By default they are finite numbers.

        Args:
            raw: The table as it was read.
            column: The name of its column of labels.
            options: How to read it, such as its decimal mark.

        Returns:
            The labels as an Arrow array, and their `datasets` feature.
        """
        return self.labels.encode(raw, column, options)

    # What the built-in tasks also write

    def metrics_for(self, classes: list[str]) -> tuple[Metric, ...]:
        """Those of `metrics` that data with these classes has."""
        return self.metrics

    def metric_for(self, survey: LabelSurvey) -> str:
        """What `fit` judges by."""
        return default_metric([each.name for each in self.metrics])

    def suits(self, logits: Tensor, labels: Tensor) -> bool:
        """Whether these are logits and labels that `loss` takes."""
        return logits.is_floating_point() and len(logits) == len(labels)

    def row_outputs(self, logits: Logits, labels: object, rows: Iterable[Row], encoder: Encoder | None) -> list[Any]:
        """What `score` needs of each row of a batch, if the outputs make no table."""
        return []

    def score(self, found: DomainOutputs, outputs: Outputs, details: Details) -> dict[str, float]:
        """Like `measure`, and it may fill in the `details`. It may overwrite the logits."""
        return {name: float(value) for name, value in self.measure(found.logits, found.labels).items()}

    def examples(self, found: DomainOutputs, outputs: Outputs) -> Row:
        """The arguments for an `evaluate` module."""
        described = (self.describe(row, outputs)["prediction"] for row in torch.from_numpy(found.logits))
        return {"predictions": list(described), "references": found.labels[:, 0]}

    def predictions(self, logits: Logits, rows: Iterable[Row], outputs: Outputs, encoder: Encoder) -> list[Row]:
        """For each of a batch's `rows`, which are read only on demand."""
        return [self.describe(each, outputs) for each in main_logits(logits)]
