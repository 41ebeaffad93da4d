"""The study's data sets, arms and runs. README.md gives the reasons."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import combinations
from statistics import fmean
from typing import Any

Fields = dict[str, Any]
Results = dict[str, dict[str, Any]]
"""Finished runs, by their key."""

COMMON = {
    "averaging": "swa",
    "averaging_kwargs": {"start": 0.5},
    "lr_scheduler_type": "constant_with_warmup",
    "warmup_steps": 30,
    "weight_decay": 0.05,
    "domains_per_step": 4,
    "join_domains": True,
}
DGSAM = {"method": "dgsam", "method_kwargs": {"scale": "mean"}}
ARMS = {
    "erm": {"method": "erm"},
    "sam": {"method": "sam"},
    "dgsam": DGSAM,
    "late_dgsam": DGSAM | {"method_start": 0.5},
    "sdt": {"method": "sdt"},
    "paper_sdt": {"method": "sdt", "method_kwargs": {"sampling": "paper"}},
    "auto": DGSAM | {"method_start": 0.5, "rho": "auto"},
    **{kind: {"remedy": kind} for kind in ("adaptive", "norms", "warm_up")},
    "batchnorm_erm": {"method": "erm", "batchnorm": True},
    "by_site_erm": {"method": "erm", "batchnorm": True, "normalize_by_domain": True, "join_domains": False},
    "batchnorm_dgsam": DGSAM | {"batchnorm": True},
}
TITLES = {
    "erm": "ERM",
    "sam": "SAM",
    "dgsam": "DGSAM",
    "late_dgsam": "Late DGSAM",
    "auto": "Late DGSAM, `rho: auto`",
    "sdt": "SDT",
    "paper_sdt": "SDT, `sampling: paper`",
    "longer_erm": "ERM for longer",
    "adaptive": "DGSAM with a radius scaled to each weight",
    "norms": "DGSAM in the normalisation layers alone",
    "warm_up": "DGSAM with a radius that warms up",
    "batchnorm_erm": "ERM with live BatchNorm, pooled",
    "by_site_erm": "ERM normalised by site, against the row above",
    "batchnorm_dgsam": "DGSAM normalised by site, against the row above",
}
FURTHER_TRIALS: dict[str, list[Fields]] = {
    "adaptive": [{"rho": 0.5}, {"rho": 2.0}],
    "norms": [{"rho": 0.2}, {"rho": 1.0}],
    "warm_up": [{"rho": 0.1}, {"rho": 0.4}],
    "batchnorm_erm": [{}],
    "by_site_erm": [{}],
    "batchnorm_dgsam": [{"rho": 0.05}],
}
"""The remedies, and a check of what BatchNorm does to DGSAM."""
MOST_SEEDS = dict.fromkeys(FURTHER_TRIALS, 3) | {"sdt": 2}
FROM_SCRATCH_TRIALS = {
    "erm": [{"weight_decay": 0.05}, {"weight_decay": 0.5}],
    "sam": [{"rho": 0.05}, {"rho": 0.2}],
    "dgsam": [{"rho": 0.05}, {"rho": 0.2}],
    "late_dgsam": [{"rho": 0.1}, {"rho": 0.4}],
    "sdt": [{}],
    "paper_sdt": [{}, {"method_kwargs": {"sampling": "paper", "intervals": 2}}],
    "auto": [{}],
    **FURTHER_TRIALS,
}


def fine_tuning_trials(rate: float, usual_choice: float) -> dict[str, list[Fields]]:
    """SDT at its defaults has only the rate that source validation chose most often for ERM."""
    tuned = {arm: [{"learning_rate": rate}, {"learning_rate": 2 * rate}] for arm in ("erm", "auto", "paper_sdt")}
    return tuned | {"sdt": [{"learning_rate": usual_choice}]}


@dataclass(frozen=True)
class Shift:
    """A data set, and how it is studied. Domains are given by their places in alphabetical order."""

    file: str
    metric: str
    model: str | None
    """A Hub id, or None for a `SignalNetwork`."""
    fields: Fields
    trials: dict[str, list[Fields]]
    folds: list[tuple[int, ...]]
    seeds: int
    longer: float
    """How many times as many updates the longer ERM run makes, against which equal time is judged."""
    inner_folds: list[tuple[int, ...]] = field(default_factory=list)
    """Each holds out a fold and some of its sources, whose scores choose that fold's trial. Else validation does."""
    group_column: str | None = None


_PAIRS = [(0, 1), (2, 3), (4, 5), (6, 7)]
SHIFTS = {
    "dsads": Shift(
        "dsads.parquet",
        "accuracy",
        None,
        {"max_steps": 600, "learning_rate": 3e-3, "per_domain_batch_size": 16},
        FROM_SCRATCH_TRIALS,
        _PAIRS,
        seeds=6,
        longer=2,
        inner_folds=[first + second for first, second in combinations(_PAIRS, 2)],
    ),
    "fsdd": Shift(
        "fsdd.parquet",
        "accuracy",
        None,
        {"max_steps": 1200, "learning_rate": 3e-3, "per_domain_batch_size": 16},
        FROM_SCRATCH_TRIALS,
        _PAIRS[:3],
        seeds=6,
        longer=2,
        inner_folds=[(0, 1, 2), (0, 1, 5), (1, 2, 3), (2, 3, 4), (3, 4, 5), (0, 4, 5)],
    ),
    "ami_br": Shift(
        "ami_br.csv",
        "auroc",
        "timm/test_resnet.r160_in1k",
        {"max_steps": 900, "per_domain_batch_size": 8, "image_size": 64, "class_balanced": True}
        | {"random_turns": True, "random_crop": False, "random_color": False, "freeze_batchnorm": True},
        fine_tuning_trials(1.5e-4, 3e-4),
        [(0, 3), (1, 4), (2, 5)],
        seeds=2,
        longer=1.6,
        group_column="slide",
    ),
    "crisislex": Shift(
        "crisislex.csv",
        "accuracy",
        "google/bert_uncased_L-2_H-128_A-2",
        {"max_steps": 600, "per_domain_batch_size": 8, "max_length": 40},
        fine_tuning_trials(5e-4, 5e-4),
        [tuple(range(first, 26, 3)) for first in range(3)],
        seeds=2,
        longer=1.6,
    ),
}


@dataclass(frozen=True)
class Run:
    data: str
    arm: str
    trial: Fields
    held_out: tuple[int, ...]
    seed: int

    @property
    def key(self) -> str:
        return json.dumps([self.data, self.arm, self.trial, self.held_out, self.seed], sort_keys=True)

    @property
    def fields(self) -> Fields:
        return COMMON | SHIFTS[self.data].fields | ARMS[self.arm] | self.trial


def tuning_runs(data: str, arm: str, trial: Fields, fold: tuple[int, ...]) -> list[Run]:
    if len(SHIFTS[data].trials[arm]) == 1:
        return []
    inner = [held_out for held_out in SHIFTS[data].inner_folds if set(fold) < set(held_out)]
    return [Run(data, arm, trial, held_out, 0) for held_out in inner or [fold]]


def source_score(result: dict[str, Any], fold: tuple[int, ...]) -> float:
    """A tuning run's score, from no row of the fold's own domains."""
    left_out = zip(result["held_out"], result["test"].values(), strict=True)
    return fmean([score for place, score in left_out if place not in fold] or [result["validation"]])


def chosen_trial(data: str, arm: str, fold: tuple[int, ...], results: Results) -> Fields | None:
    """None until all of its tuning runs have finished. A tie goes to the first trial."""
    trials = SHIFTS[data].trials[arm]
    runs = [tuning_runs(data, arm, trial, fold) for trial in trials]
    if not all(run.key in results for own in runs for run in own):
        return None
    scores = [sum(source_score(results[run.key], fold) for run in own) for own in runs]
    return trials[scores.index(max(scores))]


def final_run(data: str, arm: str, fold: tuple[int, ...], seed: int, results: Results) -> Run | None:
    """The arm `longer_erm` is ERM's chosen trial with more updates."""
    shift, is_longer = SHIFTS[data], arm == "longer_erm"
    arm = "erm" if is_longer else arm
    if (trial := chosen_trial(data, arm, fold, results)) is None:
        return None
    length = {"max_steps": round(shift.longer * shift.fields["max_steps"])} if is_longer else {}
    return Run(data, arm, trial | length, fold, seed)


def planned_runs(results: Results) -> Iterator[Run]:
    """Those whose settings are known by now. Seed by seed, so that an unfinished study already compares the arms."""
    for data, shift in SHIFTS.items():
        for arm, trials in shift.trials.items():
            for fold in shift.folds:
                yield from (run for trial in trials for run in tuning_runs(data, arm, trial, fold))
    for seed in range(max(shift.seeds for shift in SHIFTS.values())):
        for data, shift in SHIFTS.items():
            for fold in shift.folds if seed < shift.seeds else []:
                arms = [arm for arm in (*shift.trials, "longer_erm") if seed < MOST_SEEDS.get(arm, shift.seeds)]
                yield from filter(None, (final_run(data, arm, fold, seed, results) for arm in arms))
