"""Intervals for rows that come in groups, such as the scans of one patient, and so are not independent."""

import math

import numpy as np

from .details import Z, auroc_interval, wilson_interval


def effective_share(residuals: np.ndarray, groups: np.ndarray | None) -> float:
    """What a row is worth, from 0 to 1, in a mean whose rows deviate by `residuals`. After Korn and Graubard."""
    from scipy import stats

    if groups is None:
        return 1.0
    sums = np.bincount(np.unique(groups, return_inverse=True)[1], residuals)
    rows, count = len(residuals), len(sums)
    if count == 1 or count == rows or np.allclose(residuals, 0):  # nothing shows how alike a group's rows are
        return count / rows
    independent, grouped = residuals @ residuals * rows / (rows - 1), sums @ sums * count / (count - 1)
    for_few_groups = (stats.t.ppf(0.975, rows - 1) / stats.t.ppf(0.975, count - 1)) ** 2
    return float(max(count / rows, independent / max(independent, grouped) * for_few_groups))


def share_interval(
    hits: np.ndarray, groups: np.ndarray | None, among: np.ndarray | slice = slice(None)
) -> tuple[float, float]:
    """Wilson's, for the share of hits `among` some of the rows."""
    own = hits[among]
    worth = effective_share(own - own.mean(), None if groups is None else groups[among])
    return wilson_interval(worth * int(own.sum()), worth * len(own))


def ranking_interval(
    area: float, is_positive: np.ndarray, scores: np.ndarray, groups: np.ndarray | None
) -> tuple[float, float]:
    """For an AUROC. A row's residual is its part in the area, as in DeLong's variance."""
    residuals = np.zeros(len(scores))
    for side, sign in ((is_positive, 1), (~is_positive, -1)) if groups is not None else ():
        own, others = sign * scores[side], np.sort(sign * scores[~side])
        beaten = (np.searchsorted(others, own, "left") + np.searchsorted(others, own, "right")) / (2 * len(others))
        residuals[side] = (beaten - beaten.mean()) / len(own)
    worth = effective_share(residuals * len(scores), groups)
    return auroc_interval(area, *(max(1.0, worth * int(side.sum())) for side in (is_positive, ~is_positive)))


def error_interval(errors: np.ndarray, groups: np.ndarray | None) -> tuple[float, float]:
    """Normal, for a mean of values that are not negative."""
    mean = float(errors.mean())
    half = Z * float(errors.std(ddof=1)) / math.sqrt(len(errors) * effective_share(errors - mean, groups))
    return max(0.0, mean - half), mean + half
