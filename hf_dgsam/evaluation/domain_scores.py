"""One domain's metrics and details, from its logits and labels."""

import math
from collections.abc import Iterable

import numpy as np
from scipy.special import expit, softmax
from sklearn.metrics import average_precision_score, f1_score, multilabel_confusion_matrix, roc_auc_score, roc_curve

from .details import Details, DomainScores, Mistake, auroc_interval, mean_interval, wilson_interval
from .metrics import RECALL
from .outputs import Outputs
from .task_metrics import PerDomainMetric

BINS = 15
ROC_POINTS = 60
MOST_RANKED_PAIRS = 2_000_000
"""A pooled ROC curve is drawn from at most this many pairs of row and class."""
MOST_RECALL_KEYS = 20
MISTAKES = 8


def score_domain(task: str, logits: np.ndarray, labels: np.ndarray, rows: np.ndarray, outputs: Outputs) -> DomainScores:
    """`rows` are the places in the data set. The logits are overwritten, so that no second matrix is needed."""
    details = Details(len(rows))
    score = {"classification": _classification, "multi_label": _multi_label, "regression": _regression}[task]
    scores = DomainScores(score(logits, labels, rows, outputs, details))
    for name in [] if task == "regression" else outputs.names(logits.shape[1]):
        if logits.shape[1] <= MOST_RECALL_KEYS or (outputs.chosen_metric or "").endswith(RECALL + name):
            scores[RECALL + name] = details.recall.get(name, math.nan)
    scores.details = details
    return scores


def _regression(
    logits: np.ndarray, labels: np.ndarray, rows: np.ndarray, outputs: Outputs, details: Details
) -> dict[str, float]:
    predictions, targets = logits[:, 0].astype(float), labels[:, 0].astype(float)
    errors = np.abs(predictions - targets)
    if len(rows) > 1:
        details.intervals["mse"] = mean_interval(errors**2)
    details.mistakes = [
        Mistake(int(rows[i]), f"{predictions[i]:.4g}", f"{targets[i]:.4g}", errors[i])
        for i in _largest(errors, errors > 0)
    ]
    return _plain_metrics("regression", predictions, targets)


def _plain_metrics(task: str, predictions: np.ndarray, references: np.ndarray) -> dict[str, float]:
    return PerDomainMetric(task).compute(
        predictions=predictions.tolist(), references=references.tolist(), domains=[""] * len(references)
    )[""]


def _classification(
    logits: np.ndarray, labels: np.ndarray, rows: np.ndarray, outputs: Outputs, details: Details
) -> dict[str, float]:
    names, truth, predictions = outputs.names(logits.shape[1]), labels[:, 0].astype(int), logits.argmax(axis=1)
    # The difference of two logits ranks rows that a probability would round to 1.
    margins = logits[:, outputs.positive] - logits[:, 1 - outputs.positive] if len(names) == 2 else None
    probabilities = logits
    for piece in np.array_split(probabilities, 1 + len(probabilities) // 8192):
        piece[:] = softmax(piece, axis=1)
    details.reliability = _reliability(probabilities.max(axis=1), predictions == truth)
    if outputs.thresholds and len(names) == 2:
        ((name, threshold),) = outputs.thresholds.items()
        predictions = np.where(
            probabilities[:, names.index(name)] > threshold, names.index(name), 1 - names.index(name)
        )
    right, labelled = predictions == truth, truth >= 0
    details.intervals["accuracy"] = wilson_interval(int(right.sum()), len(rows))
    cells, counts = np.unique((truth * len(names) + predictions)[labelled], return_counts=True)
    details.confusion = [
        (*divmod(cell, len(names)), count) for cell, count in zip(cells.tolist(), counts.tolist(), strict=True)
    ]
    present = np.unique(truth[labelled]).tolist()
    details.recall = {names[each]: float(right[truth == each].mean()) for each in present}
    confidence = probabilities[np.arange(len(rows)), predictions]
    details.mistakes = [
        Mistake(int(rows[i]), names[predictions[i]], names[truth[i]], float(confidence[i]))
        for i in _largest(confidence, ~right & labelled)
    ]

    if margins is None:
        ranking = _ranking((truth == each, probabilities[:, each]) for each in present)
        sample = slice(None, None, 1 + probabilities.size // MOST_RANKED_PAIRS)
        details.roc = _roc(truth[sample, None] == np.arange(len(names)), probabilities[sample])
    else:
        is_positive = truth == outputs.positive
        ranking, details.roc = _ranking([(is_positive, margins)]), _roc(is_positive, margins)
        if len(present) == 2:
            details.intervals["auroc"] = auroc_interval(
                ranking["auroc"], int(is_positive.sum()), int((~is_positive).sum())
            )
    return _plain_metrics("classification", predictions, truth) | ranking | {"ece": _calibration_error(details)}


def _multi_label(
    logits: np.ndarray, labels: np.ndarray, rows: np.ndarray, outputs: Outputs, details: Details
) -> dict[str, float]:
    names, truth = outputs.names(logits.shape[1]), labels > 0.5
    ranking = _ranking(zip(truth.T, logits.T, strict=True))
    sample = slice(None, None, 1 + logits.size // MOST_RANKED_PAIRS)
    details.roc = _roc(truth[sample], logits[sample])
    probabilities = expit(logits, out=logits)
    predicted = probabilities > np.array([(outputs.thresholds or {}).get(name, 0.5) for name in names])
    details.reliability = _reliability(probabilities.ravel(), truth.ravel())
    right = (predicted == truth).all(axis=1)
    details.intervals["accuracy"] = wilson_interval(int(right.sum()), len(rows))
    details.label_counts = {
        name: tuple(cells.ravel().tolist())
        for name, cells in zip(names, multilabel_confusion_matrix(truth, predicted), strict=True)
    }
    details.recall = {
        name: hit / (hit + missed) for name, (_, _, missed, hit) in details.label_counts.items() if hit + missed
    }
    confidence = (np.abs(probabilities - truth) * (predicted != truth)).max(axis=1)

    def joined(flags: np.ndarray) -> str:
        return "|".join(np.array(names)[flags]) or "(none)"

    details.mistakes = [
        Mistake(int(rows[i]), joined(predicted[i]), joined(truth[i]), float(confidence[i]))
        for i in _largest(confidence, ~right)
    ]
    f1 = {
        f"{mean}_f1": float(f1_score(truth, predicted, average=mean, zero_division=np.nan))
        for mean in ("micro", "macro")
    }
    return {"accuracy": float(right.mean()), **f1, **ranking, "ece": _calibration_error(details)}


def _ranking(by_class: Iterable[tuple[np.ndarray, np.ndarray]]) -> dict[str, float]:
    """Each class against the rest, averaged over the classes that have rows on both sides."""
    pairs = [_areas(truth, scores) for truth, scores in by_class if truth.any() and not truth.all()]
    auroc, precision = np.mean(pairs, axis=0).tolist() if pairs else (math.nan, math.nan)
    return {"auroc": auroc, "average_precision": precision}


def _areas(truth: np.ndarray, scores: np.ndarray) -> tuple[float, float]:
    """Negatives between the same two positives become one weighted row, which is exact and spares slow sorts."""
    cuts, positives = np.unique(scores[truth], return_counts=True)
    negatives = np.sort(scores[~truth])
    edges = np.stack([np.searchsorted(negatives, cuts, side) for side in ("left", "right")], axis=1)
    between_or_tied = np.diff(edges.ravel(), prepend=0, append=len(negatives))
    ranks = np.concatenate([np.arange(len(between_or_tied)), 2 * np.arange(len(cuts)) + 1])
    is_positive, weights = np.arange(len(ranks)) >= len(between_or_tied), np.concatenate([between_or_tied, positives])
    rows, weights = (is_positive[weights > 0], ranks[weights > 0]), weights[weights > 0]
    return roc_auc_score(*rows, sample_weight=weights), average_precision_score(*rows, sample_weight=weights)


def _roc(truth: np.ndarray, scores: np.ndarray) -> list[tuple[float, float]]:
    if truth.all() or not truth.any():
        return []
    false, true, _ = roc_curve(truth.ravel(), scores.ravel())
    kept = np.unique(np.searchsorted(false + true, np.linspace(0, 2, ROC_POINTS)).clip(max=len(true) - 1))
    return list(zip(false[kept].tolist(), true[kept].tolist(), strict=True))


def _reliability(confidence: np.ndarray, happened: np.ndarray) -> list[tuple[float, float, int]]:
    counts, sums, hits = (
        np.histogram(confidence, BINS, (0, 1), weights=each)[0]
        for each in (None, confidence.astype(float), happened.astype(float))
    )
    return [
        (float(total / count), float(hit / count), int(count))
        for count, total, hit in zip(counts, sums, hits, strict=True)
        if count
    ]


def _calibration_error(details: Details) -> float:
    gaps = sum(abs(confidence - share) * count for confidence, share, count in details.reliability)
    return gaps / sum(count for _, _, count in details.reliability)


def _largest(values: np.ndarray, allowed: np.ndarray) -> list[int]:
    places = np.flatnonzero(allowed)
    return places[np.argsort(-values[places], kind="stable")[:MISTAKES]].tolist()
