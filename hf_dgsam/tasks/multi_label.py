"""Any number of labels for each row."""

from collections import Counter

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ..common.types import Row
from ..errors import first_few
from ..metrics.details import Details, Mistake
from ..metrics.grouped import share_interval
from ..metrics.table import ACCURACY, AUROC, AVERAGE_PRECISION, ECE, MACRO_F1, MICRO_F1
from . import curves
from .classes import RowClasses, log_odds, recall_keys, with_scores
from .label_cells import SEPARATOR
from .label_sets import LabelSets
from .models import ModelKind
from .outputs import DomainOutputs, Outputs
from .page import Page
from .sets import SetsOfLabels


class MultiLabelModel(ModelKind):
    def is_stored_in(self, config: object) -> bool:
        return getattr(config, "problem_type", None) == self.problem_type


class MultiLabelPage(Page):
    def caption(self, mistake: Mistake) -> dict[str, str]:
        true, predicted = (each.split(SEPARATOR) if each else [] for each in (mistake.true, mistake.predicted))
        parts = {
            "Missed": [name for name in true if name not in predicted],
            "Wrongly given": [name for name in predicted if name not in true],
            "Rightly given": [name for name in predicted if name in true],
        }
        return {kind: first_few(names) for kind, names in parts.items() if names}


class MultiLabel(RowClasses):
    """Any number of labels for each row, with a binary cross-entropy for each label as the loss."""

    name = "multi_label"
    metrics = (ACCURACY, MICRO_F1, MACRO_F1, AUROC, AVERAGE_PRECISION, ECE)
    labels = LabelSets()
    model = MultiLabelModel("multi_label_classification")
    page = MultiLabelPage(
        "Most confident mistakes",
        pooled="labels",
        reliability=("Probability given to a label", "Share of such rows that have it"),
    )
    sets = SetsOfLabels()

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
        ranking = curves.ranking_scores(zip(truth.T, logits.T, strict=True))
        sample = slice(None, None, 1 + logits.size // curves.MOST_RANKED_PAIRS)
        details.roc = curves.roc_points(truth[sample], logits[sample])
        probabilities = expit(logits, out=logits)
        predicted = _decisions(probabilities, outputs)
        details.reliability = curves.reliability_bins(probabilities.ravel(), truth.ravel())
        right = (predicted == truth).all(axis=1)
        details.intervals["accuracy"] = share_interval(right, found.group_ids)
        details.label_counts = {
            name: tuple(cells.ravel().tolist())
            for name, cells in zip(names, multilabel_confusion_matrix(truth, predicted), strict=True)
        }
        details.recall = curves.recall_of_labels(details)
        confidence = (np.abs(probabilities - truth) * (predicted != truth)).max(axis=1)

        def joined(flags: np.ndarray) -> str:
            return SEPARATOR.join(np.array(names)[flags])

        details.mistakes = [
            Mistake(int(found.rows[i]), joined(predicted[i]), joined(truth[i]), float(confidence[i]))
            for i in curves.largest(confidence, ~right)
        ]
        f1 = {
            f"{mean}_f1": float(f1_score(truth, predicted, average=mean, zero_division=np.nan))
            for mean in ("micro", "macro")
        }
        details.constant = _constant_scores(truth)
        scores = {"accuracy": float(right.mean()), **f1, **ranking, "ece": curves.calibration_error(details)}
        return scores | recall_keys(names, outputs, details)

    def examples(self, found: DomainOutputs, outputs: Outputs) -> Row:
        scores = torch.from_numpy(found.logits).sigmoid().numpy()
        flags = {"predictions": _decisions(scores, outputs), "references": found.labels > 0.5}
        return {key: each.astype(int) for key, each in flags.items()} | {"prediction_scores": scores}

    def describe(self, logits: Tensor, outputs: Outputs) -> Row:
        names, scores = outputs.names(len(logits)), logits.sigmoid().tolist()
        prediction = SEPARATOR.join(np.array(names)[_decisions(np.array(scores), outputs)])
        return with_scores(prediction, max(scores), dict(zip(names, scores, strict=True)))

    def certainty(self, prediction: Row, outputs: Outputs) -> float:
        """Of the label whose odds are nearest to its threshold."""
        thresholds = dict.fromkeys(outputs.classes or (), 0.5) | (outputs.thresholds or {})
        return min(abs(log_odds(prediction[f"score_{name}"]) - log_odds(each)) for name, each in thresholds.items())

    def decisions(self, logits: np.ndarray, outputs: Outputs) -> np.ndarray:
        return _decisions(torch.from_numpy(logits).sigmoid().numpy(), outputs)

    def is_right(self, logits: Tensor, labels: Tensor) -> Tensor:
        return (logits > 0) == (labels > 0.5)

    def has_thresholds(self, outputs: int) -> bool:
        return True

    def choose_thresholds(
        self, logits: Tensor, labels: np.ndarray, weights: np.ndarray, outputs: Outputs
    ) -> dict[str, float]:
        """By each label's F1."""
        columns = zip(outputs.names(logits.shape[1]), logits.sigmoid().numpy().T, labels.T > 0.5, strict=True)
        return {name: curves.best_threshold(scores, truth, weights, by_f1=True) for name, scores, truth in columns}


def _constant_scores(truth: np.ndarray) -> dict[str, float]:
    shares, commonest = np.sort(truth.mean(axis=0))[::-1], Counter(row.tobytes() for row in truth).most_common(1)[0][1]
    scores = {"accuracy": commonest / len(truth)} | curves.constant_ranking(shares)
    if len(present := shares[shares > 0]):  # the best answer for micro-F1 is some number of the commonest labels
        scores["micro_f1"] = float(max(2 * present.cumsum() / (present.sum() + 1 + np.arange(len(present)))))
        scores["macro_f1"] = float(np.mean(2 * present / (1 + present)))
    return scores


def _decisions(probabilities: np.ndarray, outputs: Outputs) -> np.ndarray:
    names = outputs.names(probabilities.shape[-1])
    return probabilities > np.array([(outputs.thresholds or {}).get(name, 0.5) for name in names])
