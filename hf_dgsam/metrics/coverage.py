"""The cut that a wanted share of new values stays within, from values of several domains that count alike."""

import math
from collections.abc import Sequence

import numpy as np


def covering_cuts(by_domain: Sequence[np.ndarray], shares: Sequence[float]) -> list[float]:
    """For each share, the split-conformal quantile. It is infinite where the values are too few to give one.

    With one domain of n values, it is the ceil((n + 1) * share)-th smallest. With several, n is Kish's effective size.
    """
    if not (parts := [each for each in by_domain if len(each)]):
        return [math.inf] * len(shares)
    values = np.concatenate(parts)
    weights = np.concatenate([np.full(len(each), 1 / len(each) / len(parts)) for each in parts])
    return weighted_cuts(values, weights, shares)


def weighted_cuts(values: np.ndarray, weights: np.ndarray, shares: Sequence[float]) -> list[float]:
    weights, order = weights / weights.sum(), values.argsort()
    places = np.searchsorted(weights[order].cumsum(), np.array(shares) * (1 + weights @ weights) - 1e-9)
    return np.append(values[order], math.inf)[places].tolist()
