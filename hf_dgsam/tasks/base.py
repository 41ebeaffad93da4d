"""What a task, such as classification or detection, must know."""

from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar

import datasets
import numpy as np
import pyarrow as pa
import torch
import transformers
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel

from ..common.options import MethodOptions
from ..errors import UsageError, require
from ..metrics.details import Details, Mistake
from ..metrics.table import Metric, default_metric
from ..modalities import MODALITIES
from ..modalities.base import Architecture, Encoder, Modality, Prepared
from ..models.labels import name_outputs
from ..tables.categories import Encoded
from ..tables.columns import Domains, label_feature, read_labels
from ..tables.labels import encode_numbers
from ..tables.provenance import read_provenance
from ..tables.raw import ColumnNames, RawData, ReadingOptions
from ..tables.rows import Rows
from .outputs import DomainOutputs, Outputs, PageWording

CUSTOM_TASK_KEY = "custom_problem_type"
"""In `config.json`: the name of a task that is not built in."""


@dataclass
class LabelSurvey:
    """What `inspect` and `fit` learn from the labels."""

    counts: dict[str, dict[str, int]] = field(default_factory=dict)
    """Rows by class and domain."""
    targets: dict[str, tuple[float, float]] = field(default_factory=dict)
    """Mean and SD by domain."""
    domain_explains: float = 0.0
    """The share of a blind guess's errors, or of the variance, that knowing only the domain removes."""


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
    column: ClassVar[str] = "label"
    modalities: ClassVar[Collection[Modality]] = MODALITIES.values()
    problem_type: ClassVar[str | None] = None
    """What Transformers calls it."""
    pipeline_arguments: ClassVar[tuple[str, ...]] = ("function_to_apply='none'",)
    reading_options: ClassVar[tuple[str, ...]] = ()
    """Arguments of `load_domain_dataset` that mean nothing for other tasks."""
    has_classes: ClassVar[bool] = False
    """Whether the outputs have names."""
    fewest_classes: ClassVar[int] = 2
    has_row_classes: ClassVar[bool] = False
    has_one_class_per_row: ClassVar[bool] = False
    has_positive_class: ClassVar[bool] = True
    takes_several_columns: ClassVar[bool] = False
    is_named_by_folders: ClassVar[bool] = True
    """Whether a folder's name can be a label."""
    has_own_encoder: ClassVar[bool] = False
    """Whether the labels move with the inputs, so that `prepare` and `for_scoring` are its own."""
    shapes_unlabelled_rows: ClassVar[bool] = False
    """Whether rows that are to be predicted must also be loaded for this task."""
    has_sets: ClassVar[bool] = False
    """Whether it has `nonconformity_scores`, and so prediction sets."""
    has_label_files: ClassVar[bool] = False
    makes_tables: ClassVar[bool] = True
    """Whether a domain's logits and labels are kept whole for `score`. If not, `row_outputs` gives what it needs."""
    row_losses: Any = None
    """A `RowLosses`. With it, the head can be fitted as a linear probe."""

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

    def describe(self, logits: Tensor, outputs: Outputs) -> dict[str, Any]:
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

    # Reading the labels

    def arrange(self, raw: RawData, names: ColumnNames) -> ColumnNames:
        """Change a source's columns before any is given its role."""
        return names

    def find_labels(self, raw: RawData, names: ColumnNames) -> str | None:
        return raw.column_for("label", names)

    def encode(self, raw: RawData, column: str, options: ReadingOptions) -> Encoded:
        """Read the labels. By default they are finite numbers.

        Args:
            raw: The table as it was read.
            column: The name of its column of labels.
            options: How to read it, such as its decimal mark.

        Returns:
            The labels as an Arrow array, and their `datasets` feature.
        """
        return encode_numbers(raw, column, options)

    def can_encode(self, raw: RawData, column: str) -> bool:
        """Lists are left to the user's own code."""
        return not pa.types.is_nested(raw.dataset.data.schema.field(column).type)

    def check_repeated_file(self, raw: RawData, path: str, rows: tuple[int, int], labels: pa.Array) -> None:
        """Called if two rows name one file."""
        require(
            labels[rows[0]] == labels[rows[1]],
            f"{raw.where(rows[1])}: {path} has another label in {raw.locate(rows[0])}. Keep the right row only.",
        )

    def check_loaded(self, raw: RawData, dataset: datasets.Dataset, raw_rows: np.ndarray) -> None:
        """Refuse labels that do not suit their inputs."""

    # The labels of a loaded data set

    def is_declared_for(self, dataset: object) -> bool:
        facts = read_provenance(dataset)
        is_named = (
            facts["task"] == self.name if "task" in facts else facts.get(self.name)
        )  # as earlier releases wrote it
        return bool(is_named and {self.column, "labels"} & set(getattr(dataset, "column_names", ())))

    def row_classes(self, dataset: Rows) -> list[str] | None:
        """The names of the classes that the `label` column numbers."""
        return getattr(label_feature(dataset), "names", None)

    def classes(self, dataset: Rows) -> list[str] | None:
        return self.row_classes(dataset)

    def label_matrix(self, dataset: datasets.Dataset) -> np.ndarray | None:
        """Rows by classes: whether the row has that class."""
        classes, labels = self.row_classes(dataset), read_labels(dataset)
        return None if classes is None or labels is None else labels[:, None] == np.arange(len(classes))

    def with_only_classes(self, dataset: datasets.Dataset, is_kept: np.ndarray) -> datasets.Dataset:
        """For a task that has classes: the data without some of its classes."""
        return dataset

    def label_bytes(self, dataset: Rows) -> bytes:
        """For the data's fingerprint."""
        return b"" if (labels := read_labels(dataset)) is None else labels.astype("<f8").tobytes()

    def label_converter(self, dataset: Rows, outputs: int) -> Callable[[Any], Any] | None:
        """From a row's stored label to the model's, if they differ."""
        return None

    def label_shape(self, outputs: int) -> tuple[int, ...]:
        return ()

    def survey(self, dataset: datasets.Dataset, domains: Domains) -> LabelSurvey:
        if (labels := read_labels(dataset)) is None:
            return LabelSurvey()
        parts = {name: labels[rows] for name, rows in domains.rows().items()}
        within = sum(part.var() * len(part) for part in parts.values()) / len(labels)
        targets = {name: (float(part.mean()), float(part.std())) for name, part in parts.items()}
        return LabelSurvey({}, targets, float(1 - within / labels.var()) if labels.var() else 0.0)

    def metrics_for(self, classes: list[str]) -> tuple[Metric, ...]:
        """Those of `metrics` that data with these classes has."""
        return self.metrics

    def metric_for(self, survey: LabelSurvey) -> str:
        """What `fit` judges by."""
        return default_metric([each.name for each in self.metrics])

    # The model

    def architecture(self, modality: Modality) -> Architecture:
        return modality.classifier

    def auto_class(self, modality: Modality) -> Any:
        require_pair(self, modality)
        return getattr(transformers, f"AutoModel{self.architecture(modality).suffix}")

    def configure(self, config: PreTrainedConfig) -> None:
        """Record the task in the configuration of a model that is about to train."""
        config.problem_type = self.problem_type
        vars(config).pop(CUSTOM_TASK_KEY, None)
        vars(config).update({} if self.is_built_in else {CUSTOM_TASK_KEY: self.name})

    def is_stored_in(self, config: object) -> bool:
        return getattr(config, CUSTOM_TASK_KEY, None) == self.name

    def is_made_for(self, config: object) -> bool:
        """For a saved model that names no task."""
        return False

    def name_outputs(self, model: PreTrainedModel, dataset: Rows) -> None:
        """Give a user's model object the data's class names, and its task."""
        if classes := self.classes(dataset):
            name_outputs(model, classes)
        if self.is_declared_for(dataset) and hasattr(model, "config"):
            self.configure(model.config)

    def prepare(
        self,
        modality: Modality,
        model: PreTrainedModel,
        dataset: Rows,
        args: MethodOptions,
        processor: Any,
        trains: bool,
    ) -> Prepared:
        return modality.prepare(model, dataset, args, processor, trains)

    def for_scoring(self, modality: Modality, model: PreTrainedModel, dataset: Rows, processor: Any) -> Encoder:
        return modality.for_scoring(model, dataset, processor)

    def as_served(self, modality: Modality, model: PreTrainedModel, name: str, dataset: Rows) -> Prepared:
        return modality.as_served(model, name, dataset)

    def smoothed_loss(self, logits: Tensor, labels: Tensor, label_smoothing: float) -> Tensor:
        return self.loss(logits, labels)

    def needs_float32(self, labels: Any) -> bool:
        """Whether its outputs are amounts, which half precision would round: near 2005, bf16 has steps of 8."""
        return True

    def for_model(self, dataset: datasets.Dataset, outputs: list[str]) -> datasets.Dataset:
        """The data with its labels as a saved model numbers them."""
        require(read_labels(dataset) is not None, "The data has no single label per row. Set label_column.")
        return dataset

    # Its outputs

    def suits(self, logits: Tensor, labels: Tensor) -> bool:
        """Whether these are logits and labels that `loss` takes."""
        return logits.is_floating_point() and len(logits) == len(labels)

    def row_outputs(
        self, logits: Any, labels: Any, rows: Iterable[Mapping[str, Any]], encoder: Encoder | None
    ) -> list[Any]:
        """What `score` needs of each row of a batch, if the outputs make no table."""
        return []

    def score(self, found: DomainOutputs, outputs: Outputs, details: Details) -> dict[str, float]:
        """Like `measure`, and it may fill in the `details`. It may overwrite the logits."""
        return {name: float(value) for name, value in self.measure(found.logits, found.labels).items()}

    def mean_loss(self, found: DomainOutputs) -> float:
        return float(found.losses.mean())

    def examples(self, found: DomainOutputs, outputs: Outputs) -> dict[str, Any]:
        """The arguments for an `evaluate` module."""
        described = (self.describe(row, outputs)["prediction"] for row in torch.from_numpy(found.logits))
        return {"predictions": list(described), "references": found.labels[:, 0]}

    def predictions(
        self, logits: Any, rows: Iterable[Mapping[str, Any]], outputs: Outputs, encoder: Encoder
    ) -> list[dict[str, Any]]:
        """For each of a batch's `rows`, which are read only on demand."""
        return [self.describe(each, outputs) for each in (logits if isinstance(logits, Tensor) else logits[0])]

    def nonconformity_scores(self, logits: np.ndarray, labels: np.ndarray) -> np.ndarray | None:
        """How badly each row's label fits its logits, for a task that has prediction sets."""
        return None

    def prediction_set(self, logits: Tensor, cut: float, outputs: Outputs) -> dict[str, Any]:
        """The columns that give one row's labels whose nonconformity score is at most `cut`."""
        raise NotImplementedError

    def set_sizes(self, logits: np.ndarray, cut: float) -> np.ndarray:
        """Of each row's `prediction_set`: its classes, or its width."""
        raise NotImplementedError

    def certainty(self, prediction: Mapping[str, Any], outputs: Outputs) -> float:
        """Orders rows for review: how far the scores in a row's `prediction` are from another decision."""
        raise UsageError(f"A row has no certainty in {self.name}. Leave out least_certain_first.")

    def for_baseline(self, found: DomainOutputs, outputs: Outputs) -> tuple[np.ndarray, np.ndarray] | None:
        """The predictions and labels that `is_guessing` needs, without the memory of the logits."""
        return None

    def is_guessing(self, predictions: np.ndarray, labels: np.ndarray) -> bool:
        """Whether a constant prediction would do as well."""
        return False

    def show(self, modality: Modality, row: Mapping[str, Any], prediction: Any, outputs: Outputs) -> dict[str, Any]:
        """A row for a page. Without a prediction, with its labels as they were read."""
        return modality.show(row)

    def page_wording(self, outputs: Outputs) -> PageWording:
        return PageWording("Largest errors")

    def caption(self, mistake: Mistake) -> dict[str, str]:
        """What a page says of a wrong row."""
        return {"True": mistake.true, "Predicted": mistake.predicted}


def require_pair(task: Task, modality: Modality) -> None:
    names = ", ".join(each.name for each in task.modalities)
    require(modality in task.modalities, f"The task {task.name} takes {names} data, not {modality.name} data.")
