"""Any number of labels for each row."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

import datasets
import numpy as np
import pyarrow as pa
import torch
from torch import Tensor
from torch.nn import functional

from ..common.names import find_name
from ..errors import first_few, require
from ..metrics.details import Details, Mistake
from ..metrics.grouped import share_interval
from ..metrics.table import ACCURACY, AUROC, AVERAGE_PRECISION, ECE, MACRO_F1, MICRO_F1
from ..tables.categories import Encoded
from ..tables.columns import arrow_column, label_column_of, label_feature
from ..tables.provenance import read_provenance
from ..tables.raw import ColumnNames, RawData, ReadingOptions
from ..tables.rows import Rows
from .classes import (
    RowClasses,
    describe_thresholds,
    lists_as_matrix,
    log_odds,
    numbering_in,
    recall_keys,
    with_labels,
    with_ready_labels,
    with_scores,
)
from .curves import (
    MOST_RANKED_PAIRS,
    best_threshold,
    calibration_error,
    constant_ranking,
    largest,
    ranking_scores,
    reliability_bins,
    roc_points,
)
from .label_cells import SEPARATOR
from .label_sets import encode_label_sets, join_flag_columns
from .outputs import DomainOutputs, Outputs, PageWording


class MultiLabel(RowClasses):
    """Any number of labels for each row, with a binary cross-entropy for each label as the loss."""

    name = "multi_label"
    metrics = (ACCURACY, MICRO_F1, MACRO_F1, AUROC, AVERAGE_PRECISION, ECE)
    problem_type = "multi_label_classification"
    has_positive_class = False
    takes_several_columns = True

    def find_labels(self, raw: RawData, names: ColumnNames) -> str | None:
        return join_flag_columns(raw, names.flag_columns) if names.flag_columns else super().find_labels(raw, names)

    def can_encode(self, raw: RawData, column: str) -> bool:
        return True

    def encode(self, raw: RawData, column: str, options: ReadingOptions) -> Encoded:
        return encode_label_sets(raw, column, options.merge_names)

    def row_classes(self, dataset: Rows) -> list[str] | None:
        return getattr(getattr(label_feature(dataset), "feature", None), "names", None)

    def label_matrix(self, dataset: datasets.Dataset) -> np.ndarray | None:
        classes = self.row_classes(dataset)
        return (
            None
            if classes is None
            else lists_as_matrix(arrow_column(dataset, str(label_column_of(dataset))), len(classes))
        )

    def label_bytes(self, dataset: Rows) -> bytes:
        return super().label_bytes(dataset) if (matrix := self.label_matrix(dataset)) is None else matrix.tobytes()

    def label_converter(self, dataset: Rows, outputs: int) -> Callable[[Any], Any] | None:
        return partial(_as_flags, max(outputs, len(classes))) if (classes := self.row_classes(dataset)) else None

    def label_shape(self, outputs: int) -> tuple[int, ...]:
        return (outputs,)

    def is_stored_in(self, config: object) -> bool:
        return getattr(config, "problem_type", None) == self.problem_type

    def for_model(self, dataset: datasets.Dataset, outputs: list[str]) -> datasets.Dataset:
        matrix: Any = self.label_matrix(dataset)
        classes = self.classes(dataset) or []
        lacking = [name for name in outputs if not find_name(name, classes)]
        require(
            not (lacking and read_provenance(dataset).get("classes_are_given")),
            f"The data has no column for {first_few(lacking)}, which the model predicts. Add it to the table and to "
            "any label_column, with 0 in the rows that lack it.",
        )
        present, flags = np.flatnonzero(matrix.any(axis=0)), np.zeros((len(dataset), len(outputs)), dtype=np.float32)
        flags[:, numbering_in(outputs, classes, present)[present]] = matrix[:, present]
        return with_ready_labels(dataset, flags)

    def with_only_classes(self, dataset: datasets.Dataset, is_kept: np.ndarray) -> datasets.Dataset:
        matrix: Any = self.label_matrix(dataset)
        lists = pa.array([np.flatnonzero(row) for row in matrix[:, is_kept]], pa.list_(pa.int64()))
        names = np.array(self.classes(dataset))[is_kept].tolist()
        return with_labels(dataset, lists, datasets.List(datasets.ClassLabel(names=names)))

    def loss(self, logits: Tensor, labels: Tensor) -> Tensor:
        return functional.binary_cross_entropy_with_logits(logits, labels.to(logits.dtype))

    @staticmethod
    def row_losses(logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        losses = functional.binary_cross_entropy_with_logits(logits, labels.to(logits), reduction="none")
        return losses.mean(dim=1), (logits.sigmoid() - labels) / labels.shape[1]

    def suits(self, logits: Tensor, labels: Tensor) -> bool:
        return logits.ndim == 2 and logits.shape == labels.shape

    def score(self, found: DomainOutputs, outputs: Outputs, details: Details) -> dict[str, float]:
        from scipy.special import expit
        from sklearn.metrics import f1_score, multilabel_confusion_matrix

        logits, names, truth = found.logits, outputs.names(found.logits.shape[1]), found.labels > 0.5
        ranking = ranking_scores(zip(truth.T, logits.T, strict=True))
        sample = slice(None, None, 1 + logits.size // MOST_RANKED_PAIRS)
        details.roc = roc_points(truth[sample], logits[sample])
        probabilities = expit(logits, out=logits)
        predicted = _decisions(probabilities, outputs)
        details.reliability = reliability_bins(probabilities.ravel(), truth.ravel())
        right = (predicted == truth).all(axis=1)
        details.intervals["accuracy"] = share_interval(right, found.group_ids)
        details.label_counts = {
            name: tuple(cells.ravel().tolist())
            for name, cells in zip(names, multilabel_confusion_matrix(truth, predicted), strict=True)
        }
        details.recall = {
            name: hit / (hit + missed) for name, (_, _, missed, hit) in details.label_counts.items() if hit + missed
        }
        confidence = (np.abs(probabilities - truth) * (predicted != truth)).max(axis=1)

        def joined(flags: np.ndarray) -> str:
            return SEPARATOR.join(np.array(names)[flags])

        details.mistakes = [
            Mistake(int(found.rows[i]), joined(predicted[i]), joined(truth[i]), float(confidence[i]))
            for i in largest(confidence, ~right)
        ]
        f1 = {
            f"{mean}_f1": float(f1_score(truth, predicted, average=mean, zero_division=np.nan))
            for mean in ("micro", "macro")
        }
        details.constant = _constant_scores(truth)
        scores = {"accuracy": float(right.mean()), **f1, **ranking, "ece": calibration_error(details)}
        return scores | recall_keys(names, outputs, details)

    def examples(self, found: DomainOutputs, outputs: Outputs) -> dict[str, Any]:
        scores = torch.from_numpy(found.logits).sigmoid().numpy()
        flags = {"predictions": _decisions(scores, outputs), "references": found.labels > 0.5}
        return {key: each.astype(int) for key, each in flags.items()} | {"prediction_scores": scores}

    def describe(self, logits: Tensor, outputs: Outputs) -> dict[str, Any]:
        names, scores = outputs.names(len(logits)), logits.sigmoid().tolist()
        prediction = SEPARATOR.join(np.array(names)[_decisions(np.array(scores), outputs)])
        return with_scores(prediction, max(scores), dict(zip(names, scores, strict=True)))

    def class_nonconformity(self, logits: np.ndarray) -> np.ndarray:
        return np.logaddexp(0, -logits.astype(float))

    def nonconformity_scores(self, logits: np.ndarray, labels: np.ndarray) -> np.ndarray:
        """Of the least likely of a row's labels, since a set must hold them all."""
        return self.class_nonconformity(logits.min(axis=1, where=labels > 0.5, initial=np.inf))

    def certainty(self, prediction: Mapping[str, Any], outputs: Outputs) -> float:
        """Of the label whose odds are nearest to its threshold."""
        thresholds = dict.fromkeys(outputs.classes or (), 0.5) | (outputs.thresholds or {})
        return min(abs(log_odds(prediction[f"score_{name}"]) - log_odds(each)) for name, each in thresholds.items())

    def for_baseline(self, found: DomainOutputs, outputs: Outputs) -> tuple[np.ndarray, np.ndarray]:
        return _decisions(torch.from_numpy(found.logits).sigmoid().numpy(), outputs), found.labels > 0.5

    def page_wording(self, outputs: Outputs) -> PageWording:
        stored = [f"Predictions use the model's thresholds: {describe_thresholds(outputs.thresholds or {})}."]
        return PageWording(
            "Most confident mistakes",
            stored * bool(outputs.thresholds),
            roc="ROC, all labels pooled",
            reliability=("Probability given to a label", "Share of such rows that have it"),
        )

    def caption(self, mistake: Mistake) -> dict[str, str]:
        true, predicted = (each.split(SEPARATOR) if each else [] for each in (mistake.true, mistake.predicted))
        parts = {
            "Missed": [name for name in true if name not in predicted],
            "Wrongly given": [name for name in predicted if name not in true],
            "Rightly given": [name for name in predicted if name in true],
        }
        return {kind: first_few(names) for kind, names in parts.items() if names}

    def is_right(self, logits: Tensor, labels: Tensor) -> Tensor:
        return (logits > 0) == (labels > 0.5)

    def has_thresholds(self, outputs: int) -> bool:
        return True

    def choose_thresholds(
        self, logits: Tensor, labels: np.ndarray, weights: np.ndarray, outputs: Outputs
    ) -> dict[str, float]:
        """By each label's F1."""
        columns = zip(outputs.names(logits.shape[1]), logits.sigmoid().numpy().T, labels.T > 0.5, strict=True)
        return {name: best_threshold(scores, truth, weights, by_f1=True) for name, scores, truth in columns}


def _constant_scores(truth: np.ndarray) -> dict[str, float]:
    shares, commonest = np.sort(truth.mean(axis=0))[::-1], Counter(row.tobytes() for row in truth).most_common(1)[0][1]
    scores = {"accuracy": commonest / len(truth)} | constant_ranking(shares)
    if len(present := shares[shares > 0]):  # the best answer for micro-F1 is some number of the commonest labels
        scores["micro_f1"] = float(max(2 * present.cumsum() / (present.sum() + 1 + np.arange(len(present)))))
        scores["macro_f1"] = float(np.mean(2 * present / (1 + present)))
    return scores


def _as_flags(count: int, numbers: Iterable[int]) -> list[float]:
    present = set(map(int, numbers))
    return [float(number in present) for number in range(count)]


def _decisions(probabilities: np.ndarray, outputs: Outputs) -> np.ndarray:
    names = outputs.names(probabilities.shape[-1])
    return probabilities > np.array([(outputs.thresholds or {}).get(name, 0.5) for name in names])
