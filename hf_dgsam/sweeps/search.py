"""A sweep row's trials: every point of its grid, times its random draws."""

import math
from dataclasses import dataclass, field
from itertools import product
from typing import NamedTuple, get_args

import numpy as np

from ..common.types import Fields
from ..errors import require
from ..registry import REGISTRIES, options_of
from ..trainer.runs.recipe import FIELD_TYPES, REPLACED_BY, without_replaced

SET_PER_JOB = ("test_domain", "seed", "output_dir", "sweep_job")


class Trial(NamedTuple):
    values: Fields
    """What it sets."""
    shown: Fields
    """Every searched key, with None where the trial leaves the default."""


@dataclass(frozen=True)
class Search:
    row: str
    grid: Fields = field(default_factory=dict)
    random: Fields = field(default_factory=dict)
    trials: int = 0
    first_trial_at_defaults: bool = False

    def __post_init__(self) -> None:
        keys = {*self.grid, *self.random}
        problems = {
            "each grid entry must be a list of values": not all(isinstance(v, list) and v for v in self.grid.values()),
            "grid and random must map fields to values": not all(isinstance(key, str) for key in keys),
            "a random search needs `trials`, a number above 0": self.draws < 1,
            "a field is in both grid and random. Search it in one": self.grid.keys() & self.random.keys(),
            "use seeds and test_domains instead of searching over them": keys & set(SET_PER_JOB),
            "a method, objective or averaging is a row, not a setting. List each under `methods`": keys & {*REGISTRIES},
        }
        for problem, applies in problems.items():
            require(not applies, f"{self.row}: {problem}.")

    @property
    def draws(self) -> int:
        """For each point of the grid."""
        return self.trials if self.random else 1

    @property
    def size(self) -> int:
        return math.prod(map(len, self.grid.values())) * self.draws

    def clashes_with(self, fields: Fields) -> list[str]:
        """The searched keys to which `fields` give a value."""
        given = {*fields, *(REPLACED_BY[key] for key in fields if key in REPLACED_BY)}
        given |= {f"{key}.{inner}" for key, value in fields.items() if isinstance(value, dict) for inner in value}
        return [key for key in (*self.grid, *self.random) if key in given]

    def draw(self, seed: int, fields: Fields) -> list[Trial]:
        """As in DomainBed, draws differ by seed but not by held-out domain."""
        trials = {}
        for point, number in product(product(*self.grid.values()), range(self.draws)):
            values = shown = dict(zip(self.grid, point, strict=True))
            if number == 0 and self.first_trial_at_defaults:
                shown = values | {key: fields.get(key) for key in self.random}
            else:
                drawn = {key: _draw(key, rule, seed, number, fields) for key, rule in self.random.items()}
                values = shown = values | drawn
            trials[repr(shown)] = Trial(values, shown)
        return list(trials.values())


def _draw(key: str, rule: object, seed: int, number: int, fields: Fields) -> object:
    rng = np.random.default_rng([seed, number, *key.encode()])
    if isinstance(rule, list) and rule:
        return rule[rng.integers(len(rule))]
    kind, bounds = next(iter(rule.items())) if isinstance(rule, dict) and len(rule) == 1 else (None, None)
    require(
        kind in ("uniform", "log_uniform")
        and isinstance(bounds, list)
        and len(bounds) == 2
        and all(type(each) in (int, float) and abs(each) < 1e18 and (kind == "uniform" or each > 0) for each in bounds),
        f"random.{key} must be a list of choices, {{uniform: [low, high]}} or {{log_uniform: [low, high]}}.",
    )
    low, high = sorted(bounds or [])
    value = rng.uniform(low, high) if kind == "uniform" else np.exp(rng.uniform(np.log(low), np.log(high)))
    return round(value) if _takes_whole_numbers(key, fields, low, high) else float(f"{value:.4g}")


def _takes_whole_numbers(key: str, fields: Fields, low: float, high: float) -> bool:
    outer, _, inner = key.partition(".")
    kind = outer.removesuffix("_kwargs")
    annotation = options_of(kind, fields.get(kind)).get(inner) if inner and kind in REGISTRIES else FIELD_TYPES.get(key)
    # These are counts of updates or, below 1, fractions of the run; and of some options the type is unknown.
    if annotation is None or (key.endswith(("_steps", ".start")) and float in (annotation, *get_args(annotation))):
        return type(low) is type(high) is int and high > 1
    return float not in (annotation, *get_args(annotation))


def with_trial(fields: Fields, trial: Fields) -> Fields:
    """A key such as `objective_kwargs.gamma` sets one entry of a mapping."""
    merged = without_replaced(fields, trial)
    for key, value in trial.items():
        outer, _, inner = key.partition(".")
        require(not inner or isinstance(merged.get(outer), dict | None), f"Cannot search {key}: {outer} is no mapping.")
        merged[outer] = {**(merged.get(outer) or {}), inner: value} if inner else value
    return merged
