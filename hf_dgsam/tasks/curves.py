"""Ranking scores, ROC and reliability curves, and thresholds."""

import math
from collections.abc import Iterable

import numpy as np

from ..metrics.details import Details

BINS = 15
ROC_POINTS = 60
MOST_RANKED_PAIRS = 2_000_000
"""A pooled ROC curve is drawn from at most this many pairs of row and class."""
MISTAKES = 8


def ranking_scores(by_class: Iterable[tuple[np.ndarray, np.ndarray]]) -> dict[str, float]:
    """Each class against the rest, averaged over the classes that have rows on both sides."""
    pairs = [_areas(truth, scores) for truth, scores in by_class if truth.any() and not truth.all()]
    auroc, precision = np.mean(pairs, axis=0).tolist() if pairs else (math.nan, math.nan)
    return {"auroc": auroc, "average_precision": precision}


def _areas(truth: np.ndarray, scores: np.ndarray) -> tuple[float, float]:
    """Negatives between the same two positives become one weighted row, which is exact and spares slow sorts."""
    from sklearn.metrics import average_precision_score, roc_auc_score

    cuts, positives = np.unique(scores[truth], return_counts=True)
    negatives = np.sort(scores[~truth])
    edges = np.stack([np.searchsorted(negatives, cuts, side) for side in ("left", "right")], axis=1)
    between_or_tied = np.diff(edges.ravel(), prepend=0, append=len(negatives))
    ranks = np.concatenate([np.arange(len(between_or_tied)), 2 * np.arange(len(cuts)) + 1])
    is_positive, weights = np.arange(len(ranks)) >= len(between_or_tied), np.concatenate([between_or_tied, positives])
    rows, weights = (is_positive[weights > 0], ranks[weights > 0]), weights[weights > 0]
    return roc_auc_score(*rows, sample_weight=weights), average_precision_score(*rows, sample_weight=weights)


def roc_points(truth: np.ndarray, scores: np.ndarray) -> list[tuple[float, float]]:
    from sklearn.metrics import roc_curve

    if truth.all() or not truth.any():
        return []
    false, true, _ = roc_curve(truth.ravel(), scores.ravel())
    kept = np.unique(np.searchsorted(false + true, np.linspace(0, 2, ROC_POINTS)).clip(max=len(true) - 1))
    return list(zip(false[kept].tolist(), true[kept].tolist(), strict=True))


def reliability_bins(confidence: np.ndarray, happened: np.ndarray) -> list[tuple[float, float, int]]:
    counts, sums, hits = (
        np.histogram(confidence, BINS, (0, 1), weights=each)[0]
        for each in (None, confidence.astype(float), happened.astype(float))
    )
    return [
        (float(total / count), float(hit / count), int(count))
        for count, total, hit in zip(counts, sums, hits, strict=True)
        if count
    ]


def calibration_error(details: Details) -> float:
    gaps = sum(abs(confidence - share) * count for confidence, share, count in details.reliability)
    return gaps / sum(count for _, _, count in details.reliability)


def largest(values: np.ndarray, allowed: np.ndarray) -> list[int]:
    places = np.flatnonzero(allowed)
    return places[np.argsort(-values[places], kind="stable")[:MISTAKES]].tolist()


def best_threshold(scores: np.ndarray, truth: np.ndarray, weights: np.ndarray, by_f1: bool) -> float:
    from sklearn.metrics import roc_curve

    if truth.all() or not truth.any():
        return 0.5
    false, true, cuts = (each[1:] for each in roc_curve(truth, scores, sample_weight=weights, drop_intermediate=False))
    positives, negatives = weights[truth].sum(), weights[~truth].sum()
    merits = 2 * true * positives / (true * positives + false * negatives + positives) if by_f1 else true - false
    best = int(merits.argmax())
    return float(cuts[best] + (cuts[best + 1] if best + 1 < len(cuts) else 0)) / 2  # midway to the next row below
