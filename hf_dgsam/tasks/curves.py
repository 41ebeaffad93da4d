"""Ranking scores, ROC and reliability curves, and thresholds."""

import math
from collections.abc import Iterable

import numpy as np

from ..metrics.details import Details

BINS = 15
ROC_POINTS = 60
MOST_RANKED_PAIRS = 2_000_000
"""A pooled ROC curve is drawn from at most this many pairs of row and class."""
MISTAKES, CONFUSIONS, LISTED_ROWS, SCATTERED_ROWS = 8, 6, 100, 400


def ranking_scores(by_class: Iterable[tuple[np.ndarray, np.ndarray]]) -> dict[str, float]:
    """Each class against the rest, averaged over the classes that have rows on both sides."""
    pairs = [_areas(truth, scores) for truth, scores in by_class if truth.any() and not truth.all()]
    auroc, precision = np.mean(pairs, axis=0).tolist() if pairs else (math.nan, math.nan)
    return {"auroc": auroc, "average_precision": precision}


def _areas(truth: np.ndarray, scores: np.ndarray) -> tuple[float, float]:
    """Under the ROC and the precision-recall curve, as in scikit-learn, whose checks take too long for many classes."""
    cuts, tied = np.unique(scores[truth], return_counts=True)
    negatives = np.sort(scores[~truth])
    below, not_above = (np.searchsorted(negatives, cuts, side) for side in ("left", "right"))
    found = np.cumsum(tied[::-1])[::-1]
    precisions = found / (found + len(negatives) - below)
    return float(tied @ (below + not_above) / (2 * tied.sum() * len(negatives))), float(tied @ precisions / tied.sum())


def constant_ranking(shares: np.ndarray) -> dict[str, float]:
    """`ranking_scores` for equal scores, from the share of the rows that has each class."""
    ranked = shares[(shares > 0) & (shares < 1)]
    return {"auroc": 0.5, "average_precision": float(ranked.mean())} if len(ranked) else {}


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


def recall_of_labels(details: Details) -> dict[str, float]:
    return {name: hit / (hit + missed) for name, (_, _, missed, hit) in details.label_counts.items() if hit + missed}


def largest(values: np.ndarray, allowed: np.ndarray, most: int = MISTAKES) -> list[int]:
    places = np.flatnonzero(allowed)
    return places[np.argsort(-values[places], kind="stable")[:most]].tolist()


def frequent_confusions(details: Details) -> list[tuple[int, int]]:
    """Pairs of true and predicted class."""
    wrong = sorted((cell for cell in details.confusion if cell[0] != cell[1]), key=lambda cell: -cell[2])
    return [(true, predicted) for true, predicted, _ in wrong[:CONFUSIONS]]


def best_threshold(scores: np.ndarray, truth: np.ndarray, weights: np.ndarray, by_f1: bool) -> float:
    from sklearn.metrics import roc_curve

    if truth.all() or not truth.any():
        return 0.5
    false, true, cuts = (each[1:] for each in roc_curve(truth, scores, sample_weight=weights, drop_intermediate=False))
    positives, negatives = weights[truth].sum(), weights[~truth].sum()
    merits = 2 * true * positives / (true * positives + false * negatives + positives) if by_f1 else true - false
    best = int(merits.argmax())
    return float(cuts[best] + (cuts[best + 1] if best + 1 < len(cuts) else 0)) / 2  # midway to the next row below
