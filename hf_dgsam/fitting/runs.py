"""A fit's runs, as the jobs of a sweep. A finished one is never run again, and a long one resumes."""

import gc
import hashlib
import json
import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TextIO

import numpy as np
from transformers import ProgressCallback

from ..common.printing import logging_to
from ..common.types import Fields
from ..errors import require
from ..metrics.details import restored_scores
from ..reports.store import ADAPTED_OUTPUTS, FILE_NAME, HELD_OUT_OUTPUTS, WORK_FOLDER, Result, read_outputs, read_result
from ..sweeps.jobs import Job, Sweep, file_name
from ..sweeps.launching import run_job, run_locally, run_on_slurm
from ..tasks.classification import Classification
from ..trainer.checkpoints import newest_complete
from ..trainer.runs.experiment import Experiment
from ..trainer.runs.recipe import build_recipe
from .calibration import scores_of
from .devices import AfterEachUpdate, with_batch_for, with_fallbacks
from .problem import Predicted, Problem
from .rules import can_end_at_any_update
from .schedule import Clock, Contender, Costs, Round

RUNS_FOLDER = Path(WORK_FOLDER, "runs")
CHECKPOINT_SECONDS = 300


def digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def file_stamps(model: str) -> list[tuple[str, int, int]]:
    """A folder's name does not say which model it holds."""
    files = (path for path in sorted(Path(model).glob("*.*")) if path.is_file())
    return [(path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in files]


def adapted_scores(result: Result, metric: str) -> dict[str, tuple[str, float | None]]:
    """For each site that a run left out: what `adapt` without labels did, and the score after it."""
    final = result["final"]
    return {
        site: (final["adapt_outcomes"][site], own.get(metric)) for site, own in final.get("test_adapted", {}).items()
    }


@dataclass
class Runs:
    output_dir: Path
    problem: Problem
    data_fields: Fields
    data_digest: str
    clock: Clock
    workers: int
    slurm: Fields | None
    """submitit's settings, if the runs go to a cluster."""
    scored: int | None = None
    """Of each left-out site's rows."""
    trained_on_all: dict[str, Job] = field(default_factory=dict)
    """By contender: a run on all sites that went beside the folds. It still lacks their calibration."""

    def job(self, contender: Contender, split: Fields, seconds: float = 10**9) -> Job:
        sites = len(self.problem.order.keys() - set(split.get("test_domain", ())))
        fields = (contender.fields if contender.is_probe else with_batch_for(contender.fields, sites)) | split
        is_timed = self.clock.limit < math.inf and not contender.is_probe and can_end_at_any_update(fields)
        limit = is_timed and self.clock.limit  # which can cut a run short
        key = digest([fields, self.data_digest, file_stamps(fields["model_name_or_path"]), limit])[:8]
        label = "+".join(split.get("test_domain", ()))[:60] or "all"
        folder = self.output_dir / RUNS_FOLDER / file_name(contender.name) / f"{file_name(label)}-{key}"
        own: Fields = {"output_dir": str(folder), "save_strategy": "no", "disable_tqdm": True}
        if not contender.is_probe:
            own |= {"score_adapted": True} if "test_domain" in split else {}
            own |= {"max_train_seconds": max(0, seconds)} if is_timed else {}
            if (between := math.ceil(CHECKPOINT_SECONDS / contender.costs.update)) < fields["max_steps"]:
                own |= {"save_strategy": "steps", "save_steps": between, "save_total_limit": 1}
        return Job(contender.name, folder, self.data_fields | own | fields)

    def run_here(self, job: Job, keep: Callable[[Experiment], None] | None = None) -> Job:
        """In this process. With `keep`, the model is saved, and that function is called with the finished run."""

        def train(job: Job, log: TextIO) -> None:
            with logging_to(log):
                recipe = build_recipe({"resume_from_checkpoint": "true"} | job.fields)
                experiment = Experiment(recipe, self.problem.dataset)
                experiment.trainer.remove_callback(ProgressCallback)  # the clock's bar takes its place
                experiment.trainer.add_callback(AfterEachUpdate(self.clock.show))
                experiment.run(keep_model=keep is not None)
                if keep is not None:
                    keep(experiment)

        self.clock.show(job.name)
        run_job(job, keep_weights=keep is not None, train=train)
        gc.collect()  # a trainer is in cycles, and holds a model
        return job

    def _splits(self, runs: Round) -> list[Fields]:
        return [self.problem.split_fields(fold, scored=self.scored) for fold in runs if fold is not None]

    def has_finished(self, contender: Contender, runs: Round) -> bool:
        return all(self.job(contender, split).finished for split in self._splits(runs))

    def advance(self, contender: Contender, runs: Round, seconds: float) -> None:
        """See `Advance`."""
        splits = self._splits(runs)

        def job_of(split: Fields) -> Job:
            job = self.job(contender, split, seconds)
            return replace(job, fields=job.fields | {"keep_outputs": True})

        started, is_new = time.monotonic(), not self.has_finished(contender, runs)
        if len(runs) > 1:
            self._side_by_side(contender, list(map(job_of, splits)), seconds if None in runs else None)
        for split in splits:  # one that has failed elsewhere gets the fallbacks here, or shows its error
            job = with_fallbacks(lambda _, own=split: self.run_here(job_of(own)), contender.fields)  # type: ignore[misc]
            result = self._add_outcome(contender, job, split)
        training = (pace := result["seconds_per_update"] or contender.costs.update) * result["updates"]
        took = time.monotonic() - started if is_new else training + contender.costs.fold
        contender.seconds += took
        if is_new:
            final = contender.costs.final * pace / contender.costs.update
            contender.costs = Costs(pace, max(0, took - training), final)

    def _side_by_side(self, contender: Contender, jobs: list[Job], seconds_on_all: float | None) -> None:
        if seconds_on_all is not None:
            job = self.job(contender, self.problem.split_fields(None), seconds_on_all)
            saving = {"save_steps": job.fields["max_steps"]} | job.fields | {"save_strategy": "steps"}
            jobs.append(replace(job, fields=saving))
            self.trained_on_all[contender.name] = jobs[-1]
        sweep = Sweep(self.output_dir / RUNS_FOLDER, [job for job in jobs if not job.finished], True, self.slurm or {})
        self.clock.show(f"{contender.name}, {len(jobs)} runs side by side")
        if self.slurm is None:
            run_locally(sweep, sweep.jobs, True, self.workers, lambda *_: None)
        else:
            run_on_slurm(sweep, sweep.jobs, None, lambda *_: None)

    def resuming_fields(self, contender: Contender) -> Fields:
        """They take up the end of its run on all sites, and make no further update. Empty if there is none."""
        job = self.trained_on_all.get(contender.name)
        if not (job and job.finished and (checkpoint := newest_complete(job.folder, quiet=True)[0])):
            return {}
        updates = read_result(job.folder / FILE_NAME)["updates"]
        return {"max_steps": updates, "save_steps": job.fields["save_steps"], "resume_from_checkpoint": str(checkpoint)}

    def _add_outcome(self, contender: Contender, job: Job, split: Fields) -> Result:
        result, metric = read_result(job.folder / FILE_NAME), self.problem.metric
        final, kind = result["final"], "test" if "test_domain" in split else "validation"
        by_site = final["test"] or result["validation_domains"]
        require(
            by_site, "There are no validation rows to score. Raise validation_fraction, or give more groups or rows."
        )
        contender.scores |= {site: restored_scores(own, result["details"][kind][site]) for site, own in by_site.items()}
        contender.adapted |= adapted_scores(result, metric)
        if self.problem.labels is not None:
            rows = self.problem.split(split)[1]
            contender.predicted |= (found := self._predicted(job.folder / HELD_OUT_OUTPUTS, rows, result["classes"]))
            fewer = {site: own for site, own in found.items() if len(own.rows) < len(rows[site])}
            contender.scores |= scores_of(self.problem, fewer)
            contender.predicted_if_adapted |= self._predicted(job.folder / ADAPTED_OUTPUTS, rows, result["classes"])
        contender.splits.append(split)
        contender.updates.append(result["updates"])
        return result

    def _predicted(self, path: Path, rows: dict[str, np.ndarray], known: list[str] | None) -> Predicted:
        """A run has no output for a class that only its left-out sites have. That gets each row's lowest logit."""
        problem, found = self.problem, Predicted()
        classes = problem.task.labels.classes(problem.dataset)
        for site, (logits, labels) in read_outputs(path).items() if path.is_file() else ():
            own = np.asarray(problem.labels)[rows[site]]
            if classes and known and classes != known:
                places = np.array([known.index(name) if name in known else -1 for name in classes])
                logits = np.column_stack([logits, logits.min(axis=1).clip(max=0)])[:, places]
                own = np.where(own < 0, -1, places[own.astype(int).clip(0)])
            is_alike = len(own) == len(labels) and (
                not isinstance(problem.task, Classification) or np.array_equal(own.clip(-1), labels.clip(-1))
            )
            require(is_alike, f"The run in {path.parent} scored other rows than it was given. Fit into a new folder.")
            is_source = np.isin(rows[site], problem.source_rows)  # a site's given test rows must decide nothing
            if is_source.any():
                found[site] = problem.predicted(site, rows[site][is_source], logits[is_source])
        return found
