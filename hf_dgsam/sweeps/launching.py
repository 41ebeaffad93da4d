"""Running a sweep's jobs, each in its own process, on this machine or through submitit."""

import os
import queue
import shutil
import signal
import subprocess
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, TextIO

import torch

from ..common.files import remove, write_text
from ..common.recipe_files import dump_yaml
from ..errors import UsageError, require
from ..trainer import checkpoints
from ..trainer.output_dir import RunFolder
from .index import write_index
from .jobs import JOB_FILE, MAX_JOBS, Job, Sweep

if TYPE_CHECKING:
    import submitit  # only on use, since its import resets the handlers of `logging`

LAUNCHERS = ("local", "slurm", "submitit-local")
LOG_NAME = "log.txt"
MAX_ARRAY = 1000
"""Slurm's usual MaxArraySize is 1001."""
MAX_REQUEUES = 20
Report = Callable[[Job, str | None], None]
"""Told of each job that has ended, and of why it failed if its log cannot say."""


def run_job(
    job: Job,
    keep_weights: bool,
    environment: dict[str, str] | None = None,
    train: Callable[[Job, TextIO], None] | None = None,
) -> bool:
    """Train or resume a job, and say whether it finished. Without `train` it gets a process."""
    job.folder.mkdir(parents=True, exist_ok=True)
    # A job can outlive a killed sweep. The child inherits the lock's file, so we wait for it and do not join in.
    with (job.folder / LOG_NAME).open("a", encoding="utf-8") as log:
        _lock(log.fileno())
        if not job.finished:
            if checkpoints.newest_complete(job.folder, quiet=True)[0] is None:
                remove(RunFolder(job.folder).earlier_run())  # the folder is this job's alone
            write_text(job.folder / JOB_FILE, dump_yaml(job.fields_to_run()))
            (train or partial(_train_in_new_process, environment or {}))(job, log)
        if job.finished and not keep_weights:
            RunFolder(job.folder).remove_weights()
    return job.finished


def _train_in_new_process(environment: dict[str, str], job: Job, log: TextIO) -> None:
    command = [sys.executable, "-m", "hf_dgsam", "train", str(job.folder / JOB_FILE)]
    command += ["--resume_from_checkpoint", "true", "--disable_tqdm", "true"]
    code = subprocess.run(command, stdout=log, stderr=log, env=os.environ | environment).returncode
    if code in (-signal.SIGINT, 128 + signal.SIGINT):
        raise KeyboardInterrupt


def _lock(descriptor: int) -> None:
    if sys.platform != "win32":
        import fcntl

        with suppress(OSError):  # some file systems have no locks
            fcntl.flock(descriptor, fcntl.LOCK_EX)


def worker_slots(workers: int | None) -> list[dict[str, str]]:
    """The environment of each job that runs at one time: a GPU each, in turn, and a share of the cores."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    count = torch.cuda.device_count()
    gpus = visible.split(",")[:count] if visible else [str(index) for index in range(count)]
    workers = workers or len(gpus) or 1
    threads = os.environ.get("OMP_NUM_THREADS") or str(max(1, torch.get_num_threads() // workers))
    return [
        {"OMP_NUM_THREADS": threads, **({"CUDA_VISIBLE_DEVICES": gpus[index % len(gpus)]} if gpus else {})}
        for index in range(workers)
    ]


class ResumableJob:
    """What submitit runs. At the time limit, or when preempted, it is queued again and resumes from its checkpoint."""

    def __call__(self, job: Job, keep_weights: bool, environment: dict[str, str] | None = None) -> bool:
        if "SLURM_JOB_ID" in os.environ:
            # Preemption starts with SIGTERM for every process. A job that ended at that would count as failed, and
            # not be queued again. Unlike submitit's handler, ignoring it passes to the training process.
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
        return run_job(job, keep_weights, environment)

    def checkpoint(self, *arguments: object) -> object:
        from submitit.helpers import DelayedSubmission

        return DelayedSubmission(self, *arguments)


def _executor(sweep: Sweep, cluster: str, **defaults: object) -> "submitit.AutoExecutor":
    import submitit

    executor = submitit.AutoExecutor(sweep.output_dir / "_submitit", cluster, slurm_max_num_timeout=MAX_REQUEUES)
    try:
        executor.update_parameters(**{"timeout_min": 24 * 60, **defaults, **sweep.slurm})
    except (NameError, AssertionError, ValueError, TypeError) as error:
        raise UsageError(f"submitit refused the `slurm` settings: {error}") from error
    return executor


def _failure_of(submitted: "submitit.Job[bool]") -> str | None:
    """Waits for the job."""
    error = submitted.exception()
    return None if error is None else str(error).strip()


def run_locally(sweep: Sweep, jobs: list[Job], through_submitit: bool, workers: int | None, report: Report) -> None:
    """Each job gets a slot to itself. After an error, those that have not started are dropped."""
    executor = _executor(sweep, "local") if through_submitit else None
    free: queue.SimpleQueue[dict[str, str]] = queue.SimpleQueue()
    for each in worker_slots(workers):
        free.put(each)

    def run_in_a_slot(job: Job) -> None:
        slot, failure = free.get(), None
        try:
            if executor is None:
                run_job(job, sweep.keep_weights, slot)
            else:  # the slot's GPU takes the place of those that submitit shows
                failure = _failure_of(executor.submit(ResumableJob(), job, sweep.keep_weights, slot))
        finally:
            free.put(slot)
        report(job, failure)

    pool = ThreadPoolExecutor(free.qsize())
    try:
        list(pool.map(run_in_a_slot, jobs))
    finally:
        pool.shutdown(cancel_futures=True)


def run_on_slurm(sweep: Sweep, jobs: list[Job], workers: int | None, report: Report) -> None:
    require(shutil.which("sbatch"), "There is no sbatch here. Run on a Slurm login node, or drop --launcher.")
    executor = _executor(sweep, "slurm", **_slurm_defaults(sweep, jobs, workers))
    arrays = [jobs[start : start + MAX_ARRAY] for start in range(0, len(jobs), MAX_ARRAY)]
    submissions = (executor.map_array(ResumableJob(), array, [sweep.keep_weights] * len(array)) for array in arrays)
    # A limit on parallel jobs holds within an array, so under one the arrays go in one after another.
    for array, submitted in zip(arrays, submissions if workers else list(submissions), strict=True):
        for job, each in zip(array, submitted, strict=True):
            report(job, _failure_of(each))


def _slurm_defaults(sweep: Sweep, jobs: list[Job], workers: int | None) -> dict[str, int]:
    """Each gives way to any setting of the user's about the same resource."""
    loaders = max(int(job.fields.get("dataloader_num_workers", 0)) for job in jobs)
    defaults: dict[tuple[str, ...], dict[str, int]] = {
        ("gpus", "gres"): {} if all(job.fields.get("use_cpu") for job in jobs) else {"gpus_per_node": 1},
        ("cpus",): {"cpus_per_task": max(8, loaders + 1)},
        ("mem",): {"mem_gb": 32},
        ("parallelism",): {"slurm_array_parallelism": workers} if workers else {},
    }
    given = " ".join([*sweep.slurm, *(sweep.slurm.get("slurm_additional_parameters") or ())])
    require(not (workers and "parallelism" in given), "--workers and slurm_array_parallelism say the same. Give one.")
    kept = [each for words, each in defaults.items() if not any(word in given for word in words)]
    return {key: value for each in kept for key, value in each.items()}


def run_sweep(sweep: Sweep, launcher: str, workers: int | None, report: Report) -> list[Job]:
    """Run the jobs that are not finished, and return those that failed."""
    require(workers is None or 0 < workers <= MAX_JOBS, f"workers must be 1 or more, and at most {MAX_JOBS:,}.")
    write_index(sweep)
    for job in sweep.jobs:
        if job.finished and not sweep.keep_weights:
            RunFolder(job.folder).remove_weights()
    waiting = [job for job in sweep.jobs if not job.finished]
    if waiting and launcher == "slurm":
        run_on_slurm(sweep, waiting, workers, report)
    elif waiting:
        run_locally(sweep, waiting, launcher == "submitit-local", workers, report)
    return [job for job in waiting if not job.finished]
