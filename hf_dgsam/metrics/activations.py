"""What a model's BatchNorm layers see of the source sites, and whether a new site's rows differ from that."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from .distance import common_classes, rounded, steady_scale

FAR = 0.6
"""The distance from which a site gains by its own statistics."""
MOST_DEEP_CHANNELS, MOST_DIRECTIONS = 512, 4


class Activations(NamedTuple):
    """Of some rows. The first two are [rows, channels of all layers], of each layer's input once it is normalised."""

    means: np.ndarray
    squares: np.ndarray
    logits: np.ndarray | None
    """Unless a row has many, as for masks and boxes."""

    def moments(self, rows: np.ndarray | slice = slice(None)) -> tuple[np.ndarray, np.ndarray]:
        mean = self.means[rows].mean(axis=0)
        return mean, (self.squares[rows].mean(axis=0) - mean**2).clip(min=0)


@dataclass(frozen=True)
class BatchNormProfile:
    mean: list[float]
    variance: list[float]
    """Of each channel, in an average source site."""
    class_means: list[list[float]]
    scale: list[float]
    """Both of the `deep_channels`."""
    rows: int
    directions: list[list[float]]
    """The combinations of the logits that vary most in a source site, each scaled to a variance of 1."""

    @classmethod
    def of(cls, seen: Activations, sites: np.ndarray, classes: np.ndarray, softmax: bool) -> "BatchNormProfile":
        by_site = [sites == each for each in np.unique(sites)]
        mean, variance = np.mean([seen.moments(rows) for rows in by_site], axis=0)
        deep, common = seen.means[:, deep_channels(len(mean))], common_classes(classes)
        by_class = {each: deep[classes == each].mean(axis=0) for each in np.unique(classes)}
        means = [by_class[each] for each in common] or [deep.mean(axis=0)]
        within = deep - np.stack([by_class[each] for each in classes])
        directions = [] if seen.logits is None else _directions(seen.logits, by_site, softmax)
        scale = rounded(steady_scale(within if common else deep))
        return cls(rounded(mean), rounded(variance), list(map(rounded, means)), scale, len(deep), directions)

    def distance(self, mean: np.ndarray, rows: int) -> float:
        """Of a site's mean activations from the nearest mix of the sources' classes, in a class's own spread."""
        from scipy.optimize import nnls

        classes, site = np.array(self.class_means) / self.scale, mean[deep_channels(len(mean))] / self.scale
        sum_to_one = 1e3
        residual = nnls(np.vstack([classes.T, np.full(len(classes), sum_to_one)]), np.append(site, sum_to_one))[1]
        return math.sqrt(max(0.0, residual**2 / len(site) - 1 / rows - 1 / self.rows))

    def diversity(self, logits: np.ndarray) -> float:
        """How much the logits vary, where a source site's give 1. Unlike their mean, a shift of site leaves it be."""
        from scipy.special import digamma

        projected, rows = logits @ np.array(self.directions).T, len(logits)
        variances = np.linalg.eigvalsh(np.atleast_2d(np.cov(projected.T))).clip(min=1e-12)
        bias = digamma((rows - 1 - np.arange(len(variances))) / 2) - math.log((rows - 1) / 2)  # of few rows
        return float(np.exp(np.mean(np.log(variances) - bias)))


def deep_channels(channels: int) -> np.ndarray:
    """A sample of the later half, whose features are closest to the classes."""
    return np.unique(np.linspace(channels // 2, channels - 1, MOST_DEEP_CHANNELS, dtype=int))


def _directions(logits: np.ndarray, by_site: list[np.ndarray], softmax: bool) -> list[list[float]]:
    logits = logits - softmax * logits.mean(axis=1, keepdims=True)  # which a softmax ignores
    centred = np.concatenate([logits[rows] - logits[rows].mean(axis=0) for rows in by_site])
    _, sizes, basis = np.linalg.svd(centred / math.sqrt(len(centred) - len(by_site)), full_matrices=False)
    kept = np.flatnonzero(sizes > 1e-3 * sizes[0])[:MOST_DIRECTIONS]
    return [rounded(basis[each] / sizes[each]) for each in kept]
