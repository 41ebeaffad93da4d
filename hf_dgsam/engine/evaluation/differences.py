"""The difference between two models' scores on the same rows, with its uncertainty."""

import math
from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

import numpy as np

from ...metrics.table import Metric, Scale
from ...tasks.base import Task
from ...tasks.outputs import DomainOutputs, Outputs
from .rescoring import part_of, rescore

MOST_BLOCKS = 40
Side = tuple[DomainOutputs, Outputs]


class Difference(NamedTuple):
    first: float
    second: float
    variance: float
    """Of `second - first`. Infinite if the rows are too few to tell."""
    degrees_of_freedom: float

    @property
    def value(self) -> float:
        return self.second - self.first

    @property
    def interval(self) -> tuple[float, float] | None:
        """Student's, at 95%."""
        from scipy import stats

        if not math.isfinite(self.variance):
            return None
        half = float(stats.t.ppf(0.975, self.degrees_of_freedom)) * math.sqrt(self.variance)
        return self.value - half, self.value + half


def deal(count: int, groups: np.ndarray | None, most: int) -> np.ndarray:
    """Each row's number among at most `most` blocks of whole groups."""
    ids = np.arange(count) if groups is None else np.unique(groups, return_inverse=True)[1]
    return np.random.default_rng(0).permutation(ids.max() + 1)[ids] % most


def paired_difference(task: Task, metric: Metric, first: Side, second: Side) -> Difference:
    """By the jackknife, which leaves out a block of rows or groups at a time. Both have their rows in one order."""

    def scores(is_kept: np.ndarray) -> list[float]:
        places = np.flatnonzero(is_kept)
        return [rescore(task, part_of(found, places), own).get(metric.name, math.nan) for found, own in (first, second)]

    blocks = deal(len(first[0].rows), first[0].group_ids, MOST_BLOCKS)
    count, (before, after) = int(blocks.max()) + 1, scores(blocks >= 0)
    without = np.diff([scores(blocks != block) for block in range(count)] if count > 1 else [0, math.nan])
    variance = float((count - 1) * without.var())
    # As if each model had won half a row more, after Agresti and Min: a few rows that all agree prove little.
    variance += (metric.scale is Scale.SHARE) / len(blocks) ** 2
    return Difference(before, after, math.inf if math.isnan(variance) else variance, count - 1)


def mean_difference(parts: Sequence[Difference]) -> Difference:
    """Over these very domains, with Satterthwaite's degrees of freedom."""
    total = sum(each.variance for each in parts)
    spread = sum(each.variance**2 / max(1, each.degrees_of_freedom) for each in parts)
    first, second = (fmean(each[side] for each in parts) for side in (0, 1))
    return Difference(first, second, total / len(parts) ** 2, total**2 / spread if spread else 1)
