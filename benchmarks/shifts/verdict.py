"""Each arm's difference from ERM, paired by domain and seed. All figures are in points."""

import math
from dataclasses import dataclass
from statistics import fmean, median
from typing import Any, NamedTuple

import numpy as np
from scipy import stats

from .plan import SHIFTS, Results, final_run

RESAMPLES = 4000


class Difference(NamedTuple):
    mean: float
    error: float
    """The standard error."""
    freedom: float

    @property
    def half_width(self) -> float:
        """Of Student's 95% interval."""
        return float(stats.t.ppf(0.975, self.freedom)) * self.error

    def __str__(self) -> str:
        return f"{self.mean:+.1f} ± {self.half_width:.1f}".replace("-", "−")


def over_units(values: np.ndarray) -> Difference:
    return Difference(float(values.mean()), float(stats.sem(values)), len(values) - 1)


def over_data_sets(parts: list[Difference]) -> Difference:
    """Their unweighted mean, with Welch's degrees of freedom. It speaks of these data sets, and not of others."""
    variance = sum(each.error**2 for each in parts)
    freedom = variance**2 / sum(each.error**4 / each.freedom for each in parts)
    return Difference(fmean(each.mean for each in parts), math.sqrt(variance) / len(parts), freedom)


def finished_seeds(data: str, arm: str, results: Results) -> dict[int, list[dict[str, Any]]]:
    """For each seed whose folds have all finished, their results."""
    shift = SHIFTS[data]
    runs = {seed: [final_run(data, arm, fold, seed, results) for fold in shift.folds] for seed in range(shift.seeds)}
    return {
        seed: [results[run.key] for run in own if run]
        for seed, own in runs.items()
        if all(run and run.key in results for run in own)
    }


@dataclass(frozen=True)
class Comparison:
    """Two arms' scores, as seeds by domains."""

    scores: np.ndarray
    baseline: np.ndarray
    folds: np.ndarray
    """Each domain's."""
    cost: float
    """The ratio of their processor times."""

    @property
    def mean(self) -> Difference:
        return over_units((self.scores - self.baseline).mean(axis=0))

    @property
    def mean_by_run(self) -> Difference:
        """With the run as the unit, since the domains of a fold share their model's luck."""
        gains = self.scores - self.baseline
        return over_units(np.ravel([gains[:, self.folds == fold].mean(axis=1) for fold in np.unique(self.folds)]))

    @property
    def worst(self) -> tuple[float, float, float]:
        """The gain in each seed's worst domain, with a 95% interval from resampling the domains and the seeds."""
        rng, (seeds, domains) = np.random.default_rng(0), self.scores.shape

        def gain(cells: Any) -> float:
            return float((self.scores[cells].min(axis=1) - self.baseline[cells].min(axis=1)).mean())

        drawn = [np.ix_(rng.integers(seeds, size=seeds), rng.integers(domains, size=domains)) for _ in range(RESAMPLES)]
        low, high = np.percentile(list(map(gain, drawn)), [2.5, 97.5])
        return gain(...), low, high


def baseline_of(arm: str) -> str:
    return {"by_site_erm": "batchnorm_erm", "batchnorm_dgsam": "by_site_erm"}.get(arm, "erm")


def compare(data: str, arm: str, results: Results, baseline: str = "erm", seeds: Any = None) -> Comparison | None:
    """Over the seeds that both have finished. None if there is none."""
    ours, theirs = (finished_seeds(data, each, results) for each in (arm, baseline))
    if not (shared := sorted(ours.keys() & theirs.keys() & (seeds or ours.keys()))):
        return None
    scores, base = (
        100 * np.array([[score for run in own[seed] for score in run["test"].values()] for seed in shared])
        for own in (ours, theirs)
    )
    folds = np.repeat(range(len(SHIFTS[data].folds)), list(map(len, SHIFTS[data].folds)))
    pairs = [pair for seed in shared for pair in zip(ours[seed], theirs[seed], strict=True)]
    return Comparison(scores, base, folds, median(first["seconds"] / second["seconds"] for first, second in pairs))


def at_equal_time(data: str, arm: str, results: Results) -> Comparison | None:
    """Against ERM's score at the arm's cost, on the line between ERM's two lengths. A cheaper arm meets the shorter."""
    seeds = finished_seeds(data, arm, results).keys() & finished_seeds(data, "longer_erm", results).keys()
    own, longer = (compare(data, each, results, seeds=seeds) for each in (arm, "longer_erm"))
    if not (seeds and own and longer):
        return None
    share = np.clip((own.cost - 1) / (SHIFTS[data].longer - 1), 0, 1)
    return Comparison(own.scores, own.baseline + share * (longer.scores - own.baseline), own.folds, own.cost)
