"""Running a sweep's jobs, each in its own process, on this machine or through submitit."""

import logging
import os
import queue
import shutil
import signal
import subprocess
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

from ..common.files import remove, write_text
from ..common.recipe_files import dump_yaml
from ..errors import UsageError, require
from ..results.store import FILE_NAME
from ..training import checkpoints
from ..training.output_dir import earlier_run, remove_earlier_run
from .jobs import Job, Sweep

logger = logging.getLogger(__name__)

LOG_NAME = "log.txt"


def run_job(job: Job, keep_weights: bool, environment: dict[str, str] | None = None) -> bool:
    """Train or resume one job, and say whether it finished."""
    job.folder.mkdir(parents=True, exist_ok=True)
    # A job can outlive a killed sweep. The child inherits the lock's file, so we wait for it and do not join in.
    with (job.folder / LOG_NAME).open("a") as log:
        _lock(log.fileno())
        if not job.finished:
            if checkpoints.newest_complete(job.folder, quiet=True)[0] is None:
                remove_earlier_run(job.folder)
            write_text(job.folder / "job.yaml", dump_yaml(job.fields))
            command = [sys.executable, "-m", "hf_dgsam", "train", str(job.folder / "job.yaml")]
            command += ["--resume_from_checkpoint", "true", "--disable_tqdm", "true"]
            code = subprocess.run(command, stdout=log, stderr=log, env=os.environ | (environment or {})).returncode
            if code in (-signal.SIGINT, 128 + signal.SIGINT):
                raise KeyboardInterrupt
        if job.finished and not keep_weights:
            _remove_weights(job.folder)
    return job.finished


def _lock(descriptor: int) -> None:
    if sys.platform != "win32":
        import fcntl

        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        except OSError:
            logger.debug("This file system has no locks.")


def _remove_weights(folder: Path) -> None:
    heavy = [*earlier_run(folder), *folder.glob("_*incomplete-checkpoint-*")]
    remove(path for path in heavy if path.name not in (FILE_NAME, "all_results.json"))


def _slots(workers: int | None) -> list[dict[str, str]]:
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


def run_locally(sweep: Sweep, jobs: list[Job], workers: int | None, report: Callable[[Job], None]) -> None:
    free: queue.SimpleQueue[dict[str, str]] = queue.SimpleQueue()
    for slot in _slots(workers):
        free.put(slot)

    def work(job: Job) -> None:
        slot = free.get()
        try:
            run_job(job, sweep.keep_weights, slot)
        finally:
            free.put(slot)
        report(job)

    pool = ThreadPoolExecutor(free.qsize())
    try:
        list(pool.map(work, jobs))
    finally:
        pool.shutdown(cancel_futures=True)


def run_with_submitit(
    sweep: Sweep, jobs: list[Job], cluster: str, workers: int | None, report: Callable[[Job], None]
) -> None:
    import submitit

    require(
        cluster != "slurm" or shutil.which("sbatch"),
        "There is no sbatch here. Run on a Slurm login node, or drop --launcher.",
    )
    executor = submitit.AutoExecutor(sweep.output_dir / "_submitit", cluster=cluster)
    try:
        executor.update_parameters(**{"timeout_min": 24 * 60, **sweep.slurm})
    except (NameError, AssertionError, ValueError) as error:
        raise UsageError(f"submitit refused the `slurm` settings: {error}") from error
    # Its local executor starts everything it is given at once.
    size = len(jobs) if cluster == "slurm" else workers or 1
    for start in range(0, len(jobs), size):
        batch = jobs[start : start + size]
        for job, submitted in zip(
            batch, executor.map_array(run_job, batch, [sweep.keep_weights] * len(batch)), strict=True
        ):
            submitted.wait()
            report(job)


def run_sweep(sweep: Sweep, launcher: str, workers: int | None, report: Callable[[Job], None]) -> list[Job]:
    """Run the jobs that are not finished, and return those that failed."""
    require(workers is None or workers > 0, "workers must be 1 or more.")
    for job in sweep.jobs:
        if job.finished and not sweep.keep_weights:
            _remove_weights(job.folder)
    if waiting := [job for job in sweep.jobs if not job.finished]:
        if launcher == "local":
            run_locally(sweep, waiting, workers, report)
        else:
            run_with_submitit(sweep, waiting, "slurm" if launcher == "slurm" else "local", workers, report)
    return [job for job in waiting if not job.finished]
