"""One class for each row."""

import math
import warnings
from statistics import geometric_mean

import datasets
import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ..common.types import Row
from ..data.tables.columns import label_feature, read_labels
from ..errors import require
from ..metrics import table
from ..metrics.details import Details, Mistake
from ..metrics.grouped import ranking_interval, share_interval
from . import curves
from .classes import ClassLabels, RowClasses, log_odds, recall_keys, with_scores
from .labels import LabelSurvey
from .models import ModelKind
from .outputs import DomainOutputs, Outputs
from .page import Page
from .sets import SetsOfClasses

POSITIVE_NAMES = ("1", "+1", "true", "t", "yes", "y", "positive", "pos")
CLEARLY_RARER = 1.5
IMBALANCE = 3
"""The ratio of the largest class to the smallest, in all rows or in a typical domain, from which accuracy misleads."""


class ClassPage(Page):
    def caption(self, mistake: Mistake) -> dict[str, str]:
        return {"True": mistake.true, "Predicted": f"{mistake.predicted} ({mistake.confidence:.0%})"}


class Classification(RowClasses):
    """One class for each row, with cross-entropy as the loss."""

    name = "classification"
    metrics = (
        table.ACCURACY,
        table.BALANCED_ACCURACY,
        table.MACRO_F1,
        table.AUROC,
        table.AVERAGE_PRECISION,
        table.ECE,
        table.SENSITIVITY,
        table.SPECIFICITY,
        table.PRECISION,
    )
    labels = ClassLabels()
    model = ModelKind("single_label_classification")
    page = ClassPage("Most confident mistakes")
    sets = SetsOfClasses()

    def metrics_for(self, classes: list[str]) -> tuple[table.Metric, ...]:
        return tuple(each for each in self.metrics if len(classes) <= 2 or each.name not in table.OPERATING_POINT)

    def metric_for(self, survey: LabelSurvey) -> str:
        sizes = np.array([list(by_domain.values()) for by_domain in survey.counts.values() if any(by_domain.values())])
        require(len(sizes) > 1, "The source domains have a single class. Add rows of another.")
        # The other metrics are undefined in a domain with a single class.
        with_a_choice = [own[own > 0] for own in sizes.T if np.count_nonzero(own) > 1]
        ratios = [own.max() / own.min() for own in (sizes.sum(axis=1), *with_a_choice)]
        if not with_a_choice or max(ratios[0], geometric_mean(ratios[1:])) < IMBALANCE:
            return table.ACCURACY.name
        return (table.AUROC if len(sizes) == 2 else table.BALANCED_ACCURACY).name

    def loss(self, logits: Tensor, labels: Tensor) -> Tensor:
        return functional.cross_entropy(logits, labels)

    @staticmethod
    def row_losses(logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        logs, classes = logits.log_softmax(dim=1), labels.long().reshape(-1, 1)
        return -logs.gather(1, classes)[:, 0], logs.exp().scatter_add_(1, classes, -torch.ones_like(logs[:, :1]))

    def suits(self, logits: Tensor, labels: Tensor) -> bool:
        has_classes = labels.numel() == len(labels) and not labels.is_floating_point()
        return has_classes and logits.ndim == 2 and logits.shape[1] > 1 and super().suits(logits, labels)

    def score(self, found: DomainOutputs, outputs: Outputs, details: Details) -> dict[str, float]:
        logits, rows, truth = found.logits, found.rows, found.labels[:, 0].astype(int)
        names, likeliest = outputs.names(logits.shape[1]), logits.argmax(axis=1)
        # The difference of two logits ranks rows that a probability would round to 1.
        margins = logits[:, outputs.positive] - logits[:, 1 - outputs.positive] if len(names) == 2 else None
        probabilities = _softmax_in_place(logits)
        details.reliability = curves.reliability_bins(probabilities.max(axis=1), likeliest == truth)
        predictions = _decisions(likeliest, probabilities, outputs)
        right, labelled = predictions == truth, truth >= 0
        details.intervals["accuracy"] = share_interval(right, found.group_ids)
        cells, counts = np.unique((truth * len(names) + predictions)[labelled], return_counts=True)
        details.confusion = [
            (*divmod(cell, len(names)), count) for cell, count in zip(cells.tolist(), counts.tolist(), strict=True)
        ]
        present = np.unique(truth[labelled]).tolist()
        details.recall = {names[each]: float(right[truth == each].mean()) for each in present}
        confidence = probabilities[np.arange(len(rows)), predictions]

        def mistakes(among: np.ndarray, most: int = curves.MISTAKES) -> list[Mistake]:
            return [
                Mistake(int(rows[i]), names[predictions[i]], names[truth[i]], float(confidence[i]))
                for i in curves.largest(confidence, among, most)
            ]

        details.mistakes = mistakes(~right & labelled)
        for true, predicted in curves.frequent_confusions(details):
            is_confused = (truth == true) & (predictions == predicted)
            details.confused[true, predicted] = mistakes(is_confused, curves.LISTED_ROWS)

        if margins is None:
            ranking = curves.ranking_scores((truth == each, probabilities[:, each]) for each in present)
            details.constant = curves.constant_ranking(np.bincount(truth[labelled]) / len(truth))
            sample = slice(None, None, 1 + probabilities.size // curves.MOST_RANKED_PAIRS)
            details.roc = curves.roc_points(truth[sample, None] == np.arange(len(names)), probabilities[sample])
        else:
            is_positive = truth == outputs.positive
            ranking = curves.ranking_scores([(is_positive, margins)])
            details.roc = curves.roc_points(is_positive, margins)
            details.constant = curves.constant_ranking(is_positive.mean(keepdims=True))
            if len(present) == 2:
                details.intervals["auroc"] = ranking_interval(ranking["auroc"], is_positive, margins, found.group_ids)
        details.constant |= _constant_scores(np.unique(truth, return_counts=True)[1] / len(truth))
        scores = _counted_scores(predictions, truth) | ranking | {"ece": curves.calibration_error(details)}
        if margins is not None:
            sides = is_positive, labelled & ~is_positive, predictions == outputs.positive
            for name, among in zip(table.OPERATING_POINT, sides, strict=True):
                scores[name] = float(right[among].mean()) if among.any() else math.nan
                details.intervals |= {name: share_interval(right, found.group_ids, among)} if among.any() else {}
        return scores | recall_keys(names, outputs, details)

    def examples(self, found: DomainOutputs, outputs: Outputs) -> Row:
        scores = _softmax_in_place(found.logits.copy())
        return {
            "predictions": _decisions(found.logits.argmax(axis=1), scores, outputs),
            "references": found.labels[:, 0].astype(int),
            "prediction_scores": scores[:, 1] if scores.shape[1] == 2 else scores,
        }

    def describe(self, logits: Tensor, outputs: Outputs) -> Row:
        names, scores = outputs.names(len(logits)), logits.softmax(dim=0).tolist()
        (best,) = _decisions(np.array([int(logits.argmax())]), np.array([scores]), outputs)
        return with_scores(names[best], scores[best], dict(zip(names, scores, strict=True)))

    def certainty(self, prediction: Row, outputs: Outputs) -> float:
        """With a threshold, how far the odds of the predicted class are from it."""
        if not outputs.thresholds:
            return prediction["score"]
        ((name, threshold),) = outputs.thresholds.items()
        return abs(log_odds(prediction[f"score_{name}"]) - log_odds(threshold))

    def decisions(self, logits: np.ndarray, outputs: Outputs) -> np.ndarray:
        probabilities = _softmax_in_place(logits.copy()) if outputs.thresholds else logits
        return _decisions(logits.argmax(axis=1), probabilities, outputs)[:, None]

    def is_right(self, logits: Tensor, labels: Tensor) -> Tensor:
        return logits.argmax(dim=1) == labels[:, 0]

    def has_thresholds(self, outputs: int) -> bool:
        return outputs == 2

    def choose_thresholds(
        self, logits: Tensor, labels: np.ndarray, weights: np.ndarray, outputs: Outputs
    ) -> dict[str, float]:
        """By balanced accuracy."""
        scores, truth = logits.softmax(dim=1)[:, outputs.positive].numpy(), labels[:, 0] == outputs.positive
        return {outputs.names(2)[outputs.positive]: curves.best_threshold(scores, truth, weights, by_f1=False)}


def _softmax_in_place(logits: np.ndarray) -> np.ndarray:
    from scipy.special import softmax

    for piece in np.array_split(logits, 1 + len(logits) // 8192):
        piece[:] = softmax(piece, axis=1)
    return logits


def _decisions(likeliest: np.ndarray, probabilities: np.ndarray, outputs: Outputs) -> np.ndarray:
    if not outputs.thresholds or probabilities.shape[1] != 2:
        return likeliest
    ((name, threshold),) = outputs.thresholds.items()
    place = outputs.names(2).index(name)
    return np.where(probabilities[:, place] > threshold, place, 1 - place)


def _constant_scores(shares: np.ndarray) -> dict[str, float]:
    largest_share, classes = float(shares.max()), len(shares)
    scores = {"accuracy": largest_share, "macro_f1": 2 * largest_share / (1 + largest_share) / classes}
    return scores | ({"balanced_accuracy": 1 / classes} if classes > 1 else {})


def _counted_scores(predictions: np.ndarray, truth: np.ndarray) -> dict[str, float]:
    from sklearn.metrics import f1_score, recall_score

    present = np.unique(truth)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The number of unique classes")  # said of any small domain
        return {
            "accuracy": float(np.mean(predictions == truth)),
            # With one class, a constant prediction would be perfect.
            "balanced_accuracy": float(recall_score(truth, predictions, labels=present, average="macro"))
            if len(present) > 1
            else math.nan,
            "macro_f1": float(f1_score(truth, predictions, average="macro", zero_division=0)),
        }


def rare_class(dataset: object) -> str | None:
    """Of two classes, the one that is positive by default, if that is the first: it is clearly the rarer."""
    classes = getattr(label_feature(dataset), "names", None) if isinstance(dataset, datasets.Dataset) else None
    if not classes or len(classes) != 2 or names_its_positive(classes):
        return None
    labels = np.asarray(read_labels(dataset))
    return classes[0] if (labels == 1).sum() >= CLEARLY_RARER * (labels == 0).sum() > 0 else None


def names_its_positive(classes: list[str]) -> bool:
    """Such as `0` and `1`, or `no` and `yes`."""
    return classes[1].casefold() in POSITIVE_NAMES


def require_clear_positive(dataset: object, given: str | None) -> None:
    """For `min_sensitivity`, which promises to find the positive rows."""
    classes, labels = getattr(label_feature(dataset), "names", None), read_labels(dataset)
    if given is None and classes and len(classes) == 2 and labels is not None and not names_its_positive(classes):
        sizes = sorted((labels == each).sum() for each in (0, 1))
        require(
            sizes[1] >= CLEARLY_RARER * sizes[0],
            f"Neither {classes[0]!r} nor {classes[1]!r} is rare, so min_sensitivity could mean either. "
            "Set positive_class to the one that must be found.",
        )
