"""The details of a domain's scores: its size, intervals, confusions, curves and worst mistakes."""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np

from ..common.types import Json

Z = 1.959964
"""For 95% intervals."""
RESAMPLES = 400


class Mistake(NamedTuple):
    row: int
    predicted: str
    true: str
    confidence: float
    """Where there is none, the size of the error."""


@dataclass
class Details:
    rows: int
    intervals: dict[str, tuple[float, float]] = field(default_factory=dict)
    recall: dict[str, float] = field(default_factory=dict)
    confusion: list[tuple[int, int, int]] = field(default_factory=list)
    """The cells that are not zero: true class, predicted class, rows."""
    label_counts: dict[str, tuple[int, int, int, int]] = field(default_factory=dict)
    """For each label, or class of pixels: true negatives, false positives, false negatives and true positives."""
    roc: list[tuple[float, float]] = field(default_factory=list)
    reliability: list[tuple[float, float, int]] = field(default_factory=list)
    """Mean confidence, share that is right, and count, for each bin."""
    mistakes: list[Mistake] = field(default_factory=list)
    constant: dict[str, float] = field(default_factory=dict)
    """By metric, the best score of any answer that is the same for all of the domain's rows."""
    outputs: tuple[np.ndarray, np.ndarray] | None = None
    """With `keep_outputs`, each row's logits and labels."""
    group_ids: np.ndarray | None = None
    """Of those rows."""
    groups: int = 0
    """Their number, if the rows come in groups."""
    nonconformity: np.ndarray | None = None
    """Each row's score, to calibrate prediction sets."""
    scatter: list[tuple[float, float]] = field(default_factory=list)
    """A sample of true and predicted values."""
    confused: dict[tuple[int, int], list[Mistake]] = field(default_factory=dict)
    """For the most frequent pairs of true and predicted class, the rows, the worst first."""

    def forget(self, metrics: Iterable[str]) -> None:
        """For metrics that other code has computed under these names."""
        for name in metrics:
            self.intervals.pop(name, None)
            self.constant.pop(name, None)

    def to_store(self) -> Json:
        """Nothing that is about a single row."""
        keys = ("rows", "intervals", "recall", "confusion", "label_counts", "constant", "groups")
        return {key: getattr(self, key) for key in keys if getattr(self, key)}


class DomainScores(dict[str, Any]):
    """One domain's metrics by name, with their `details`."""

    details: Details


def details_of(values: Mapping[str, object]) -> Details | None:
    """None for scores that were read from a file."""
    return getattr(values, "details", None)


def constant_scores(scores: Mapping[str, Mapping[str, object]]) -> dict[str, float]:
    """The mean of `Details.constant` over the domains that define the metric."""
    own = [details.constant for values in scores.values() if (details := details_of(values))]
    names = dict.fromkeys(name for each in own for name in each)
    return {name: fmean(each[name] for each in own if name in each) for name in names}


def size_and_interval(values: Mapping[str, object], metric: str, show: Callable[[float], str]) -> list[str]:
    """Two cells of a table."""
    details = details_of(values)
    interval = details.intervals.get(metric) if details else None
    return [str(details.rows) if details else "", "–".join(map(show, interval or ()))]


def wilson_interval(successes: float, rows: float) -> tuple[float, float]:
    centre, half = successes + Z**2 / 2, Z * math.sqrt(successes * (rows - successes) / rows + Z**2 / 4)
    return max(0.0, (centre - half) / (rows + Z**2)), min(1.0, (centre + half) / (rows + Z**2))


def auroc_interval(area: float, positives: float, negatives: float) -> tuple[float, float]:
    """Hanley and McNeil's variance, in Newcombe's score form, which keeps its width at an area of 1."""
    areas, others = np.linspace(0, 1, 10_001), (positives + negatives) / 2 - 1
    inflation = 1 + others * ((1 - areas) / (2 - areas) + areas / (1 + areas))
    variances = areas * (1 - areas) * inflation / (positives * negatives)
    inside = areas[(area - areas) ** 2 <= Z**2 * variances]
    return (float(inside[0]), float(inside[-1])) if len(inside) else (area, area)


def resampled_interval(
    score: Callable[[np.ndarray], float], rows: int, groups: np.ndarray | None = None
) -> tuple[float, float]:
    """The percentile bootstrap over rows, or over their groups. `score` takes how often each row was drawn."""
    rng = np.random.default_rng(0)
    ids = np.arange(rows) if groups is None else np.unique(groups, return_inverse=True)[1]
    units = ids.max() + 1
    draws = [score(np.bincount(rng.integers(units, size=units), minlength=units)[ids]) for _ in range(RESAMPLES)]
    low, high = np.nanquantile(draws, [0.025, 0.975]).tolist()
    return low, high


def restored_scores(values: Mapping[str, object], details: Json | None) -> DomainScores:
    """From a result file, in which null stands for NaN."""
    scores = DomainScores({name: math.nan if value is None else value for name, value in values.items()})
    scores.details = Details(**(details or {"rows": 0}))
    return scores


def stored_details(scores: Mapping[str, Mapping[str, object]]) -> dict[str, Json]:
    """By domain, for a result file."""
    return {name: details.to_store() for name, values in scores.items() if (details := details_of(values))}
