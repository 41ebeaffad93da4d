"""A fit's runs, as the jobs of a sweep. A finished one is never run again."""

import gc
import hashlib
import json
import logging
import math
import subprocess
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, redirect_stdout, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, TextIO

import torch
from transformers import ProgressCallback, TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from ...common.files import write_json
from ...common.memory import as_out_of_memory
from ...common.recipe_files import Fields
from ...errors import OUT_OF_MEMORY, NonFiniteError, UsageError, require
from ...metrics.details import restored_scores
from ...metrics.summaries import Scores
from ...results.store import FILE_NAME, read_result
from ..run.experiment import Experiment
from ..run.recipe import build_recipe
from ..sweeps.jobs import Job, file_name
from ..sweeps.launching import LOG_NAME, run_in_slots, run_job, worker_slots
from .clock import Clock, OutOfTime
from .ladder import Candidate
from .problem import VALIDATION_FRACTION, Fold, Problem

SECONDS_FILE = "seconds.json"
UPDATES_TO_JUDGE_PACE = 10
FAILURES = (UsageError, NonFiniteError, torch.OutOfMemoryError)
"""They end one candidate, and not the fit."""


class Deadline(TrainerCallback):
    """Gives a run up as soon as its pace shows that it and `later_runs` like it would leave under `reserve` seconds."""

    def __init__(self, clock: Clock, reserve: float = -math.inf, later_runs: int = 0) -> None:
        self._clock, self._reserve, self._later_runs = clock, reserve, later_runs
        self.ends: list[float] = []
        self.pace = 0.0
        """Seconds for an update, over the last two thirds: the first ones also set the kernels up."""

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any) -> None:
        self._clock.show()
        self.ends.append(self._clock.spent)
        timed = 2 * len(self.ends) // 3
        self.pace = (self.ends[-1] - self.ends[-1 - timed]) / max(1, timed)
        self._check(state, control, self._clock.left - self._reserve)

    def _check(self, state: TrainerState, control: TrainerControl, room: float) -> None:
        pace = self.pace if state.global_step > UPDATES_TO_JUDGE_PACE else 0.0
        if pace * ((1 + self._later_runs) * state.max_steps - state.global_step) > room:
            raise OutOfTime


class EndInTime(Deadline):
    """Ends a run early, and keeps its model, when the time left is what its scoring will take."""

    def __init__(self, clock: Clock, reserve: float, scoring_in_updates: float) -> None:
        """Counted in updates, the scoring's time follows a machine whose pace changes."""
        super().__init__(clock, reserve)
        self._scoring_in_updates = scoring_in_updates

    def _check(self, state: TrainerState, control: TrainerControl, room: float) -> None:
        if state.global_step >= UPDATES_TO_JUDGE_PACE and room < self._scoring_in_updates * self.pace:
            control.should_training_stop = True


def with_batch_for(fields: Fields, domains: int) -> Fields:
    """A batch of the same size, however many domains train."""
    own, drawn = dict(fields), min(domains, fields.get("domains_per_step", domains))
    if total := own.pop("per_device_train_batch_size", None):
        own.setdefault("per_domain_batch_size", max(1, round(total / drawn)))
    return own | ({"domains_per_step": drawn} if "domains_per_step" in own else {})


def rows_per_update(fields: Fields, domains: int) -> int:
    own = with_batch_for(fields, domains)
    rows = own.get("domains_per_step", domains) * own.get("per_domain_batch_size", 16)
    return rows * own.get("gradient_accumulation_steps", 1)


@contextmanager
def logging_to(log: TextIO) -> Iterator[None]:
    """Sends a run's messages to its log, since dozens of runs would repeat them on the terminal."""
    logger = logging.getLogger("hf_dgsam")
    earlier = logger.handlers, logger.propagate
    logger.handlers, logger.propagate = [logging.StreamHandler(log)], False
    try:
        with redirect_stdout(log):
            yield
    finally:
        logger.handlers, logger.propagate = earlier


class Runs:
    def __init__(
        self, folder: Path, problem: Problem, data_fields: Fields, digests: Mapping[str, str], clock: Clock
    ) -> None:
        self._folder, self._problem, self._data_fields, self._clock = folder, problem, data_fields, clock
        self._digests, self.slots = digests, worker_slots(None)
        self.smaller_batches: dict[str, Fields] = {}
        """By candidate, the fields that running out of memory has changed."""

    def fold(self, candidate: Candidate, rows: int, scored: int, left_out: Fold) -> Job:
        """`rows` of each domain train, and `scored` of each left-out one are scored."""
        problem = self._problem
        split: Fields = {"test_domain": list(left_out), "skip_domain": [*problem.held_out, *problem.skipped]}
        split |= {"max_held_out_rows": self._cap(scored, left_out), "disable_tqdm": True}
        job = self._job(candidate, rows, split, "+".join(left_out)[:60] or "validation", validates=not left_out)
        return _with_unhashed(job, keep_outputs=True, score_adapted=candidate.is_timed)

    def refit(self, candidate: Candidate, rows: int, scores_held_out: bool) -> Job:
        held_out, skipped = self._problem.held_out, self._problem.skipped
        split = (
            {"test_domain": held_out, "skip_domain": skipped}
            if scores_held_out
            else {"skip_domain": held_out + skipped}
        )
        job = self._job(candidate, rows, split, "refit", validates=False)
        return _with_unhashed(job, score_adapted=candidate.is_timed and scores_held_out and bool(held_out))

    def _cap(self, rows: int, domains: Fold) -> int | None:
        sizes = self._problem.sizes
        return rows if any(sizes[name] > rows for name in domains) else None

    def _job(self, candidate: Candidate, rows: int, split: Fields, label: str, validates: bool) -> Job:
        own: Fields = candidate.fields | {
            "save_strategy": "no",
            "max_rows_per_domain": self._cap(rows, tuple(self._problem.order)),
        }
        own.setdefault("validation_fraction", VALIDATION_FRACTION if validates or needs_validation(candidate) else 0)
        if own["validation_fraction"] and self._problem.task.has_row_classes:
            own.setdefault("stratify", True)
        trained = len(self._problem.order) - len(self._problem.order.keys() & set(split.get("test_domain", ())))
        if candidate.is_timed:
            own = with_batch_for(own, trained)
        elif own.get("domains_per_step", 0) > trained:
            own["domains_per_step"] = trained
        own = {key: value for key, value in (own | split).items() if value not in (None, [])}
        digest = hashlib.sha256(
            json.dumps([own, self._digests[candidate.model], self._problem.groups], sort_keys=True).encode()
        )
        folder = self._folder / file_name(candidate.name) / f"{file_name(label)}-{digest.hexdigest()[:8]}"
        return Job(candidate.name, folder, self._data_fields | own | {"output_dir": str(folder)})

    def run_here(self, job: Job, deadline: Deadline, keep: Callable[[Experiment], None] | None = None) -> None:
        """In this process. With `keep`, the model is saved, and that function is called with the finished run."""

        def train(job: Job, log: TextIO) -> None:
            with logging_to(log):
                experiment = Experiment(build_recipe(job.fields), self._problem.dataset)
                experiment.trainer.remove_callback(ProgressCallback)  # the clock's bar takes its place
                experiment.trainer.add_callback(deadline)
                experiment.run(keep_model=keep is not None)
                if keep is not None:
                    keep(experiment)

        started = time.monotonic()
        self._in_memory(job, lambda job: run_job(job, keep_weights=keep is not None, train=train))
        _note_seconds(job, started)
        gc.collect()  # a trainer is in cycles, and holds a model

    def run_on_each_gpu(self, jobs: list[Job], reserve: float) -> None:
        def run(slot: dict[str, str], job: Job) -> None:
            try:
                finished = run_job(job, False, slot, timeout=self._clock.left - reserve)
            except subprocess.TimeoutExpired:
                raise OutOfTime from None
            log = job.folder / LOG_NAME
            if not finished and OUT_OF_MEMORY.encode() in log.read_bytes().rstrip().rpartition(b"\n")[2]:
                raise torch.OutOfMemoryError(OUT_OF_MEMORY)
            require(finished, f"See {log}.")

        def work(job: Job, slot: dict[str, str]) -> None:
            started = time.monotonic()
            self._in_memory(job, partial(run, slot))
            _note_seconds(job, started)

        gc.collect()
        torch.cuda.empty_cache()  # this process shares a GPU with one of them
        run_in_slots(self.slots, jobs, work)

    def _in_memory(self, job: Job, run: Callable[[Job], object]) -> None:
        """With ever smaller batches, until they fit. The candidate's later runs start from those."""
        while smaller := _halved(fields := job.fields | self.smaller_batches.get(job.name, {})):
            with suppress(torch.OutOfMemoryError), as_out_of_memory():
                run(replace(job, fields=fields))
                return
            self.smaller_batches[job.name] = self.smaller_batches.get(job.name, {}) | smaller
            gc.collect()
        run(replace(job, fields=fields))


def _with_unhashed(job: Job, **flags: bool) -> Job:
    """They stay outside the job's digest, since they change no score."""
    return replace(job, fields=job.fields | {name: True for name, is_set in flags.items() if is_set})


def needs_validation(candidate: Candidate) -> bool:
    """A probe's own validation would split a group. Otherwise every row may as well train."""
    keys = ("calibrate", "choose_thresholds", "min_sensitivity", *(() if candidate.is_timed else ("group_column",)))
    return any(candidate.fields.get(key) for key in keys)


def _halved(fields: Fields) -> Fields:
    """An update keeps its rows, in more micro-batches. Empty if nothing can shrink."""
    scored, trained = fields.get("per_device_eval_batch_size", 8), fields.get("per_domain_batch_size", 16)
    smaller = {"per_device_eval_batch_size": scored // 2} if scored > 1 else {}
    if fields.get("trainable") == "none" or trained == 1:
        return smaller
    parts = next(factor for factor in range(2, trained + 1) if trained % factor == 0)
    accumulated = parts * fields.get("gradient_accumulation_steps", 1)
    return smaller | {"per_domain_batch_size": trained // parts, "gradient_accumulation_steps": accumulated}


def _note_seconds(job: Job, started: float) -> None:
    write_json(job.folder / SECONDS_FILE, round(time.monotonic() - started, 2))


def seconds_of(job: Job) -> float:
    try:
        return float((job.folder / SECONDS_FILE).read_bytes())
    except (OSError, ValueError):
        return 0.0


def scores_of(folder: Path) -> Scores:
    """Of the domains that a run left out or, without any, of its validation rows."""
    result = read_result(folder / FILE_NAME)
    split = "test" if result["final"]["test"] else "validation"
    by_domain = result["final"]["test"] or result["validation_domains"]
    require(
        by_domain, "There are no validation rows to compare by. Raise validation_fraction, or give more groups or rows."
    )
    return {name: restored_scores(values, result["details"][split][name]) for name, values in by_domain.items()}


def adapted_of(folder: Path) -> dict[str, tuple[str, dict[str, float | None]]]:
    """For each domain that a run left out: what `adapt` without labels did, and the scores after it."""
    final = read_result(folder / FILE_NAME)["final"]
    return {name: (final["adapt_outcomes"][name], own) for name, own in final.get("test_adapted", {}).items()}
