"""Reading a sweep file, and listing its jobs."""

import hashlib
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np

from ..common.names import match_name
from ..common.recipe_files import Fields, read_mapping, with_parents
from ..data.columns import read_domains
from ..errors import require, unknown
from ..results.selection import SELECTION_RULES
from ..results.store import FILE_NAME
from ..steps import STEP_RULES
from .recipe import build_recipe, check_fields, load_data

KEYS = (
    "output_dir",
    "recipe",
    "methods",
    "test_domains",
    "seeds",
    "grid",
    "random",
    "trials",
    "selection",
    "keep_weights",
    "slurm",
)
SEARCH_KEYS = ("grid", "random", "trials")
SET_PER_JOB = ("test_domain", "seed", "output_dir", "sweep_job")


@dataclass(frozen=True)
class Job:
    name: str
    folder: Path
    fields: Fields

    @property
    def finished(self) -> bool:
        return (self.folder / FILE_NAME).is_file()

    def describe(self) -> str:
        searched = "".join(f" {key}={value}" for key, value in self.fields["sweep_job"]["searched"].items())
        return f"{self.name} held out {'+'.join(self.fields['test_domain'])} seed {self.fields['seed']}{searched}"


@dataclass(frozen=True)
class Sweep:
    output_dir: Path
    jobs: list[Job]
    keep_weights: bool
    slurm: Fields


def read_sweep(path: Path, overrides: Fields) -> Sweep:
    """`overrides` are recipe fields for every job; `output_dir` among them moves the whole sweep."""
    spec, overrides = read_mapping(path), dict(overrides)
    for key in spec:
        if key not in KEYS:
            raise unknown(f"key in {path}:", key, KEYS)
    output_dir = Path(str(overrides.pop("output_dir", None) or spec.get("output_dir") or f"runs/{path.stem}"))
    selection = spec.get("selection", "validation")
    if selection not in SELECTION_RULES:
        raise unknown("selection", selection, SELECTION_RULES)
    seeds = _as_list(spec.get("seeds", [0]))
    require(
        all(type(seed) is int for seed in seeds) and len(set(seeds)) == len(seeds) > 0,
        f"{path}: seeds must be distinct whole numbers.",
    )
    require(isinstance(spec.get("keep_weights", False), bool), f"{path}: keep_weights must be true or false.")
    require(
        not set(overrides) & set(SET_PER_JOB),
        f"A sweep sets {', '.join(SET_PER_JOB[:2])} itself. Use test_domains and seeds in {path}.",
    )

    jobs: list[Job] = []
    domains_of: dict[str, list[str]] = {}
    for name, own in _methods(spec, path).items():
        search = {key: own.pop(key, spec.get(key)) for key in SEARCH_KEYS}
        fields = _common_fields(spec, path) | with_parents(own, path) | overrides
        require(
            "method" in fields,
            f"{path}: {name} is no step rule, so it needs a `method` field that says which to use.",
        )
        fields = check_fields({key: value for key, value in fields.items() if key not in SET_PER_JOB})
        fields["score_checkpoints"] = (
            "all" if selection == "leave_one_out" else fields.get("score_checkpoints", "improved")
        )
        domains = _domains(fields | next(_trials(search, 0, name)), domains_of)
        asked = spec.get("test_domains", "all")
        tested = domains if asked == "all" else [match_name(each, domains, "domain") for each in _as_list(asked)]
        held_out = [(domain,) for domain in tested]
        if selection == "leave_one_out":
            require(len(domains) > 2, "Selection by leave_one_out needs three or more domains. Use validation.")
            held_out += sorted({tuple(sorted((a, b))) for a in tested for b in domains if a != b})  # type: ignore[misc]
        for seed in seeds:
            trials = list(_trials(search, seed, name))
            for trial in trials:
                build_recipe(_merged(fields, trial))  # so that a bad value stops the sweep before it starts
            place = {"name": name, "trials": len(trials), "seeds": seeds, "test_domains": tested}
            jobs += [_job(output_dir, fields, trial, place, seed, list(each)) for each in held_out for trial in trials]
    # Seed by seed, so that an unfinished sweep already compares the methods.
    jobs.sort(key=lambda job: (seeds.index(job.fields["seed"]), job.fields["test_domain"]))
    return Sweep(
        output_dir,
        list({job.folder: job for job in jobs}.values()),
        spec.get("keep_weights", False),
        spec.get("slurm") or {},
    )


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _common_fields(spec: Fields, path: Path) -> Fields:
    recipe = spec.get("recipe") or {}
    return with_parents(recipe if isinstance(recipe, dict) else {"extends": recipe}, path)


def _methods(spec: Fields, path: Path) -> dict[str, Fields]:
    methods: Any = spec.get("methods")
    if isinstance(methods, list | str):
        methods = {str(name): {"method": name} for name in _as_list(methods)}
    require(
        methods and isinstance(methods, dict) and all(isinstance(own, dict | None) for own in methods.values()),
        f"{path} needs `methods`: a list of step rules, or a mapping from a name to recipe fields.",
    )
    # A row called `erm` must not quietly train the default method.
    return {
        str(name): ({"method": name} if name in STEP_RULES or not own else {}) | (own or {})
        for name, own in methods.items()
    }


def _domains(fields: Fields, known: dict[str, list[str]]) -> list[str]:
    recipe = build_recipe({key: value for key, value in fields.items() if "." not in key})
    key = repr((recipe.options.dataset_name, recipe.options.data_dir, recipe.config.domain_column))
    if key not in known:
        known[key] = read_domains(load_data(recipe.options, recipe.config.domain_column), "domain").names
    return known[key]


def _trials(search: Fields, seed: int, name: str) -> Iterator[Fields]:
    """Every point of the grid, times the random draws. As in DomainBed, draws differ by seed but not by domain."""
    grid, space, count = search["grid"] or {}, search["random"] or {}, search["trials"]
    require(isinstance(grid, dict) and isinstance(space, dict), f"{name}: grid and random must map fields to values.")
    require(
        all(isinstance(values, list) and values for values in grid.values()),
        f"{name}: each grid entry must be a list of values.",
    )
    require(
        (type(count) is int and count > 0) if space else True,
        f"{name}: a random search needs `trials`, a number above 0.",
    )
    require(
        not {*grid, *space} & set(SET_PER_JOB), f"{name}: use seeds and test_domains instead of searching over them."
    )
    require(
        not {*grid, *space} & {"method", "objective", "averaging"},
        f"{name}: a method, objective or averaging is a row of the table, not a setting. List each under `methods`.",
    )
    seen = []
    for values, draw in product(product(*grid.values()), range(count if space else 1)):
        drawn = {key: _draw(key, rule, seed, draw) for key, rule in space.items()}
        if (trial := dict(zip(grid, values, strict=True)) | drawn) not in seen:
            seen.append(trial)
            yield trial


def _draw(key: str, rule: Any, seed: int, draw: int) -> Any:
    rng = np.random.default_rng([seed, draw, *key.encode()])
    if isinstance(rule, list) and rule:
        return rule[rng.integers(len(rule))]
    kind, bounds = next(iter(rule.items())) if isinstance(rule, dict) and len(rule) == 1 else (None, None)
    require(
        kind in ("uniform", "log_uniform")
        and isinstance(bounds, list)
        and len(bounds) == 2
        and all(isinstance(bound, int | float) and (kind == "uniform" or bound > 0) for bound in bounds),
        f"random.{key} must be a list of choices, {{uniform: [low, high]}} or {{log_uniform: [low, high]}}.",
    )
    low, high = sorted(bounds or [])
    value = rng.uniform(low, high) if kind == "uniform" else np.exp(rng.uniform(np.log(low), np.log(high)))
    return round(value) if type(low) is type(high) is int and high > 1 else float(f"{value:.4g}")


def _merged(fields: Fields, trial: Fields) -> Fields:
    """A key such as `objective_kwargs.gamma` sets one entry of a mapping."""
    merged = dict(fields)
    for key, value in trial.items():
        outer, _, inner = key.partition(".")
        merged[outer] = {**(merged.get(outer) or {}), inner: value} if inner else value
    return merged


def _job(
    output_dir: Path,
    fields: Fields,
    trial: Fields,
    place: Fields,
    seed: int,
    held_out: list[str],
) -> Job:
    fields = _merged(fields, trial) | {"seed": seed, "test_domain": held_out}
    # The digest keeps a job with changed settings from being taken for a finished one.
    identity = {key: value for key, value in fields.items() if key != "hub_token"}
    digest = hashlib.sha256(json.dumps([place["name"], identity], sort_keys=True).encode()).hexdigest()[:8]
    folder = output_dir / _file_name(place["name"]) / f"{_file_name('+'.join(held_out))}-seed{seed}-{digest}"
    require("hub_token" not in fields, "A sweep writes each job's recipe to a file. Set HF_TOKEN instead of hub_token.")
    return Job(place["name"], folder, fields | {"output_dir": str(folder), "sweep_job": place | {"searched": trial}})


def _file_name(name: str) -> str:
    return re.sub(r"[^\w+\-]", "_", name)[:80]
