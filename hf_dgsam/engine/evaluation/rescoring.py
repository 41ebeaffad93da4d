"""Scoring outputs that are already at hand, and the difference between two models' scores on the same rows."""

import math
from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

import numpy as np

from ...metrics.details import DomainScores
from ...metrics.table import Metric, Scale
from ...tasks.base import Task
from ...tasks.outputs import DomainOutputs, Outputs

MOST_BLOCKS = 40
Side = tuple[DomainOutputs, Outputs]


def from_tables(logits: np.ndarray, labels: np.ndarray, group_ids: np.ndarray | None = None) -> DomainOutputs:
    return DomainOutputs("", np.arange(len(logits)), np.zeros(len(logits)), logits, labels, [], group_ids)


def part_of(found: DomainOutputs, places: np.ndarray) -> DomainOutputs:
    """A copy."""
    rows, losses, logits, labels = (table[places] for table in (found.rows, found.losses, found.logits, found.labels))
    items = [found.items[place] for place in places] if found.items else []
    group_ids = None if found.group_ids is None else found.group_ids[places]
    return DomainOutputs(found.name, rows, losses, logits, labels, items, group_ids)


def rescore(task: Task, found: DomainOutputs, outputs: Outputs) -> DomainScores:
    """It leaves the logits as they are."""
    details = found.new_details()
    values = DomainScores(task.score(found._replace(logits=found.logits.copy()), outputs, details))
    values.details = details
    return values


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


def paired_difference(task: Task, metric: Metric, first: Side, second: Side) -> Difference:
    """By the jackknife, which leaves out a block of rows or groups at a time. Both have their rows in one order."""

    def scores(is_kept: np.ndarray) -> list[float]:
        places = np.flatnonzero(is_kept)
        return [rescore(task, part_of(found, places), own).get(metric.name, math.nan) for found, own in (first, second)]

    groups = first[0].group_ids
    ids = np.arange(len(first[0].rows)) if groups is None else np.unique(groups, return_inverse=True)[1]
    blocks = np.random.default_rng(0).permutation(ids.max() + 1)[ids] % MOST_BLOCKS
    count, (before, after) = int(blocks.max()) + 1, scores(blocks >= 0)
    without = np.diff([scores(blocks != block) for block in range(count)] if count > 1 else [0, math.nan])
    variance = float((count - 1) * without.var())
    # As if each model had won half a row more, after Agresti and Min: a few rows that all agree prove little.
    variance += 1 / len(blocks) ** 2 if metric.scale is Scale.SHARE else 0
    return Difference(before, after, math.inf if math.isnan(variance) else variance, count - 1)


def mean_difference(parts: Sequence[Difference]) -> Difference:
    """Over these very domains, with Satterthwaite's degrees of freedom."""
    total = sum(each.variance for each in parts)
    spread = sum(each.variance**2 / max(1, each.degrees_of_freedom) for each in parts)
    first, second = (fmean(each[side] for each in parts) for side in (0, 1))
    return Difference(first, second, total / len(parts) ** 2, total**2 / spread if spread else 1)
