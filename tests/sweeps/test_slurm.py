"""What is asked of Slurm, as seen by a mock `sbatch` that fails every job."""

import os
import pickle
import re
import threading
from pathlib import Path
from types import SimpleNamespace

import pytest
import submitit

from hf_dgsam.sweeps import launching as running

SBATCH = """#!/bin/sh
for script; do :; done
number=$(ls submitted | wc -l)
cp "$script" submitted/$number.sh
echo "Submitted batch job 7$number"
"""


@pytest.fixture
def submit(write_sweep, cli, monkeypatch):
    for folder in ("bin", "submitted"):
        Path(folder).mkdir()
    for name in ("sbatch", "srun"):
        Path("bin", name).write_text(SBATCH)
        Path("bin", name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{Path('bin').resolve()}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setattr(submitit.Job, "wait", lambda job: None)
    monkeypatch.setattr(submitit.Job, "exception", lambda job: RuntimeError("the node ran out of memory"))

    def run(*flags, **spec):
        out = cli("sweep", write_sweep(recipe={"use_cpu": False}, **spec), "--launcher", "slurm", *flags, status=1).out
        return out, [path.read_text() for path in sorted(Path("submitted").iterdir())]

    return run


def test_defaults_parallelism_and_the_jobs_own_error(submit):
    out, (script,) = submit("--workers", 2, seeds=[0, 1, 2])
    assert all(word in script for word in ("--gpus-per-node=1", "--cpus-per-task=8", "--mem=32GB", "--array=0-2%2"))
    assert "FAILED: the node ran out of memory" in out and "log.txt" not in out


def test_the_users_resources_replace_the_defaults(submit):
    _, (script,) = submit(slurm={"slurm_gres": "gpu:a100:1", "slurm_mem_per_cpu": "4G"})
    assert "--gres=gpu:a100:1" in script and "--gpus-per-node" not in script and "--mem=" not in script


def test_arrays_are_split_below_slurms_limit(submit, monkeypatch):
    assert running.MAX_ARRAY < 1001
    monkeypatch.setattr(running, "MAX_ARRAY", 10)
    _, scripts = submit(seeds=[0, 1, 2], test_domains="all")
    assert [re.search(r"--array=0-(\d+)", script)[1] for script in scripts] == ["9", "1"]


def test_a_job_asks_to_be_queued_again_at_the_time_limit(submit):
    submit()
    submission = pickle.loads(next(Path("sweep/_submitit").glob("*_submitted.pkl")).read_bytes())
    again = submission.function.checkpoint(*submission.args)
    assert again.args == submission.args and type(again.function) is type(submission.function)


def test_submitits_local_workers_get_a_gpu_each(write_sweep, cli, monkeypatch):
    both_running, seen = threading.Barrier(2, timeout=10), []

    def run_at_once(executor, function, job, keep_weights, environment):
        seen.append(environment["CUDA_VISIBLE_DEVICES"])
        both_running.wait()
        return SimpleNamespace(exception=lambda: None)

    monkeypatch.setattr(running.torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(submitit.AutoExecutor, "submit", run_at_once)
    cli("sweep", write_sweep(seeds=[0, 1]), "--launcher", "submitit-local", status=1)
    assert sorted(seen) == ["0", "1"]
