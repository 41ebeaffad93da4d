"""Reading a sweep file, and listing its jobs."""

import hashlib
import json
import re
from dataclasses import dataclass, fields
from functools import cache
from pathlib import Path

import datasets

from ..common.names import match_name
from ..common.options import DataOptions
from ..common.recipe_files import convert_fields, read_mapping, with_added_options
from ..common.types import Fields
from ..data.batching.prepare import base_weights_of
from ..data.contents import digest_of_contents, fingerprint
from ..data.sources import load_data
from ..data.tables.columns import read_domains
from ..errors import UsageError, require, require_known
from ..models.loading import settings_digest
from ..reports.selection import SELECTION_RULES
from ..reports.store import FILE_NAME, read_result
from ..trainer.runs.recipe import build_recipe_for_another_machine, check_fields
from .rows import SEARCH_TYPES, SweepRow, read_rows
from .search import SET_PER_JOB, Trial, with_trial

SPEC_TYPES = {
    "output_dir": str | None,
    "recipe": dict | list[str] | None,
    "methods": dict | list[str] | None,
    "test_domains": list[str],
    "seeds": list[int],
    "selection": str,
    "keep_weights": bool,
    "slurm": dict | None,
    **SEARCH_TYPES,
}
JOB_FILE = "job.yaml"
MAX_JOBS = 50_000


@dataclass(frozen=True)
class Job:
    name: str
    folder: Path
    fields: Fields

    @property
    def finished(self) -> bool:
        return (self.folder / FILE_NAME).is_file()

    def fields_to_run(self) -> Fields:
        """A sweep's jobs are averaged, so all keep the defaults of the release that began it."""
        if not _was_begun_before_linked_splits(self.folder.parent.parent.resolve()):
            return self.fields
        options = with_added_options(self.fields.get("method"), self.fields.get("method_kwargs") or {})
        return {"independent_rows": True, "normalize_by_domain": False, **self.fields, "method_kwargs": options}

    def describe(self) -> str:
        searched = "".join(f" {key}={value}" for key, value in self.fields["sweep_job"]["searched"].items())
        return f"{self.name} held out {'+'.join(self.fields['test_domain'])} seed {self.fields['seed']}{searched}"


@cache
def _was_begun_before_linked_splits(sweep: Path) -> bool:
    return any(b'"independent_rows"' not in path.read_bytes() for path in sweep.glob(f"*/*/{FILE_NAME}"))


@dataclass(frozen=True)
class Sweep:
    output_dir: Path
    jobs: list[Job]
    keep_weights: bool
    slurm: Fields


class JobInputs:
    """The data sets and local models that jobs name, each read once."""

    def __init__(self) -> None:
        self._datasets: dict[str, tuple[datasets.Dataset, str, str | None]] = {}
        self._weights: dict[tuple[str, str, bool], str] = {}

    def data(self, job_fields: Fields) -> tuple[datasets.Dataset, str, str | None]:
        """The data set, its fingerprint, and the digest of its images or texts."""
        given = {each.name: job_fields[each.name] for each in fields(DataOptions) if each.name in job_fields}
        options, column = DataOptions(**check_fields(given)), job_fields.get("domain_column", "domain")
        if (key := repr((options, column))) not in self._datasets:
            data = load_data(options, column)
            self._datasets[key] = data, fingerprint(data, read_domains(data, "domain")), digest_of_contents(data)
        return self._datasets[key]

    def change_since(self, job: Job) -> str | None:
        """What has changed since a finished job ran."""
        result, model = read_result(job.folder / FILE_NAME), job.fields["model_name_or_path"]
        dataset, data, contents = self.data(job.fields)
        if result["data"] != data or (result.get("contents") or contents) != contents:
            return "the data"
        if (settings := settings_digest(model)) and result.get("base_settings", settings) != settings:
            return "the base model"
        key = (model, data, job.fields.get("head_init") == "zero_shot")
        if "base_weights" in result and Path(model).is_dir() and key not in self._weights:
            self._weights[key] = base_weights_of(model, dataset, key[2])
        now = self._weights.get(key)
        return "the base model" if now is not None and now != result.get("base_weights", now) else None


def read_sweep(path: Path, flags: Fields) -> Sweep:
    """`flags` are recipe fields for every job; `output_dir` among them moves the whole sweep."""
    spec, flags = read_mapping(path), check_fields(flags)
    for key in spec:
        require_known(f"key in {path}:", key, SPEC_TYPES)
    spec = convert_fields(spec, SPEC_TYPES)
    output_dir = Path(flags.pop("output_dir", None) or spec.get("output_dir") or f"runs/{path.stem}")
    selection = spec.get("selection", "validation")
    require_known("selection", selection, SELECTION_RULES)
    seeds = spec.get("seeds", [0])
    require(
        seeds and len(set(seeds)) == len(seeds) and all(0 <= seed < 2**32 for seed in seeds),
        f"{path}: seeds must be distinct whole numbers, from 0 up.",
    )
    require(
        flags.keys().isdisjoint(SET_PER_JOB),
        f"A sweep sets test_domain and seed itself. Use test_domains and seeds in {path}.",
    )

    rows, inputs, jobs = read_rows(spec, path, flags), JobInputs(), []
    _require_few_enough(sum(row.search.size for row in rows) * len(seeds))
    held_out = {row.name: _held_out_sets(row, spec, inputs) for row in rows}
    _require_few_enough(sum(row.search.size * len(held_out[row.name]) for row in rows) * len(seeds))
    for row in rows:
        scoring = "all" if selection == "leave_one_out" else row.fields.get("score_checkpoints", "improved")
        row_fields = row.fields | {"score_checkpoints": scoring}
        tested = [each[0] for each in held_out[row.name] if len(each) == 1]
        checked = set()
        for seed in seeds:
            trials = row.search.draw(seed, row_fields)
            place = {"name": row.name, "trials": len(trials), "seeds": seeds, "test_domains": tested}
            for trial in trials:
                if repr(trial) not in checked:  # so that a bad value stops the sweep before it starts
                    build_recipe_for_another_machine(with_trial(row_fields, trial.values))
                    checked.add(repr(trial))
                jobs += [_job(output_dir, row_fields, trial, place, seed, each) for each in held_out[row.name]]
    # Seed by seed, so that an unfinished sweep already compares the methods.
    order = {seed: place for place, seed in enumerate(seeds)}
    distinct = {job.folder: job for job in jobs}.values()
    jobs = sorted(distinct, key=lambda job: (order[job.fields["seed"]], job.fields["test_domain"]))
    if changes := [change for job in jobs if job.finished and (change := inputs.change_since(job))]:
        raise UsageError(
            f"{len(changes)} finished jobs in {output_dir} are out of date: {changes[0]} has changed since they ran. "
            "Give a new output_dir, or delete those jobs."
        )
    return Sweep(output_dir, jobs, spec.get("keep_weights", False), spec.get("slurm") or {})


def _require_few_enough(jobs: int) -> None:
    require(jobs <= MAX_JOBS, f"The sweep has {jobs:,} jobs or more, above the limit of {MAX_JOBS:,}. Search less.")


def _held_out_sets(row: SweepRow, spec: Fields, inputs: JobInputs) -> list[list[str]]:
    first = with_trial(row.fields, row.search.draw(0, row.fields)[0].values)
    build_recipe_for_another_machine(first)
    domains, asked = read_domains(inputs.data(first)[0], "domain").names, spec.get("test_domains", ["all"])
    require(asked, "test_domains is empty. Name some, or leave it out.")
    tested = domains if asked == ["all"] else list(dict.fromkeys(match_name(each, domains, "domain") for each in asked))
    if spec.get("selection") != "leave_one_out":
        return [[domain] for domain in tested]
    require(len(domains) > 2, "Selection by leave_one_out needs three or more domains. Use validation.")
    _require_few_enough(len(tested) * len(domains) // 2)
    pairs = sorted({tuple(sorted((a, b))) for a in tested for b in domains if a != b})
    return [*([domain] for domain in tested), *map(list, pairs)]


def _job(output_dir: Path, row_fields: Fields, trial: Trial, place: Fields, seed: int, held_out: list[str]) -> Job:
    own = with_trial(row_fields, trial.values) | {"seed": seed, "test_domain": held_out}
    require("hub_token" not in own, "A sweep writes each job's recipe to a file. Set HF_TOKEN instead of hub_token.")
    # The digest keeps a job with changed settings from being taken for a finished one. It must never change.
    digest = hashlib.sha256(json.dumps([place["name"], own], sort_keys=True).encode()).hexdigest()[:8]
    folder = output_dir / file_name(place["name"]) / f"{file_name('+'.join(held_out))}-seed{seed}-{digest}"
    return Job(place["name"], folder, own | {"output_dir": str(folder), "sweep_job": place | {"searched": trial.shown}})


def file_name(name: str) -> str:
    return re.sub(r"[^\w+\-]", "_", name)[:80]
