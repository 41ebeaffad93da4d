import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

from hf_dgsam.reports.report import build_report
from hf_dgsam.reports.store import read_results
from hf_dgsam.sweeps import launching as running
from hf_dgsam.sweeps.jobs import read_sweep
from tests.helpers import read_json


def figures(folder, selection="validation"):
    (table,) = build_report(read_results([Path(folder)]), selection, metric="loss")
    return {line.name: line.values for line in table.lines}


@pytest.mark.slow
def test_a_killed_sweep_gives_the_table_of_an_unbroken_one(write_sweep, cli, in_process):
    path = write_sweep(
        methods=["dgsam"], seeds=[0, 1], recipe={"max_steps": 24, "save_steps": 4, "eval_steps": 4, "averaging": "swa"}
    )
    first, second = read_sweep(path, {}).jobs
    running.run_job(first, keep_weights=False)
    finished_at = (first.folder / "results.json").stat().st_mtime_ns
    process = subprocess.Popen([sys.executable, "-m", "hf_dgsam", "sweep", str(path)], start_new_session=True)
    while not (second.folder / "checkpoint-8").exists():
        assert process.poll() is None
        time.sleep(0.005)
    os.killpg(process.pid, signal.SIGKILL)
    process.wait()
    assert not second.finished

    assert "Resuming from" in cli("sweep", path).err
    assert (first.folder / "results.json").stat().st_mtime_ns == finished_at
    cli("sweep", path, "--output_dir", "unbroken")
    assert figures("sweep") == figures("unbroken")
    assert {name: len(values) for name, values in figures("sweep").items()} == {"dgsam": 2, "dgsam + swa": 2}
    assert not list(Path("sweep").rglob("*.safetensors"))


@pytest.mark.slow
def test_submitits_local_executor(write_sweep, cli):
    cli("sweep", write_sweep(keep_weights=True), "--launcher", "submitit-local")
    assert list(figures("sweep")) == ["erm"]
    assert list(Path("sweep/_submitit").iterdir()) and list(Path("sweep").glob("erm/*/model.safetensors"))


def test_a_failed_job_does_not_stop_the_others(write_sweep, cli, in_process):
    out = cli("sweep", write_sweep(methods={"broken": {"method": "erm", "image_size": 33}, "erm": None}), status=1).out
    assert "broken held out photo seed 0: FAILED" in out and list(figures("sweep")) == ["erm"]


def test_leave_one_out_selection_gets_its_extra_runs(write_sweep, cli, in_process):
    path = write_sweep(selection="leave_one_out", recipe={"held_out_rows": "in"})
    assert sorted(job.fields["test_domain"] for job in read_sweep(path, {}).jobs) == [
        ["art_painting", "photo"],
        ["cartoon", "photo"],
        ["photo"],
        ["photo", "sketch"],
    ]
    cli("sweep", path)
    for rule in ("leave_one_out", "oracle"):
        assert list(figures("sweep", rule)["erm"]) == [("photo", 0)]


def test_recording_held_out_scores_changes_no_weight(write_sweep, cli, in_process):
    for when in ("none", "all"):
        cli("sweep", write_sweep(keep_weights=True, output_dir=when, recipe={"score_checkpoints": when}))
    first, second = (next(Path(when).glob("erm/*/model.safetensors")) for when in ("none", "all"))
    assert first.read_bytes() == second.read_bytes()
    assert "test_" not in json.dumps(
        json.loads((second.parent / "checkpoint-4/trainer_state.json").read_text())["log_history"]
    )


def test_a_dry_run_lists_the_grid_and_the_random_trials(write_sweep, cli):
    search = {"random": {"learning_rate": {"log_uniform": [1e-5, 1e-3]}, "head_dropout": [0, 0.5]}, "trials": 3}
    methods = {"erm": None, "mean": {"method": "dgsam", "grid": {"rho": [0.1, 0.2], "method_kwargs.scale": ["mean"]}}}
    path = write_sweep(methods=methods, seeds=[0, 1], test_domains="all", **search)
    assert cli("sweep", path, "--dry_run").out.count("waiting") == (1 + 2) * 3 * 2 * 4
    assert not Path("sweep").exists()
    jobs = read_sweep(path, {}).jobs
    rates = {job.fields["learning_rate"] for job in jobs}
    assert len(rates) == 6 and all(1e-5 <= rate <= 1e-3 for rate in rates) and jobs == read_sweep(path, {}).jobs
    assert {job.fields["method"] for job in jobs if job.name == "erm"} == {"erm"}
    assert not {job.folder for job in jobs} & {job.folder for job in read_sweep(path, {"max_steps": "9"}).jobs}


def test_each_gpu_gets_a_worker(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3,5")
    assert [slot["CUDA_VISIBLE_DEVICES"] for slot in running.worker_slots(None)] == ["3", "5"]


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ({"seed": [1]}, "Did you mean 'seeds'"),
        ({"methods": ["dgsm"]}, "Unknown method"),
        ({"methods": {"mine": {"rho": 0.1}}}, "mine"),
        ({"grid": {"rho": [0.1, -1]}}, "rho must be 0 or more"),
        ({"grid": {"lr": [0.1]}}, "Unknown field 'lr'"),
        ({"grid": {"method": ["erm", "sam"]}}, "under `methods`"),
        ({"test_domains": ["fotos"]}, "Unknown domain"),
        ({"random": {"rho": {"normal": [0, 1]}}, "trials": 2}, "log_uniform"),
    ],
)
def test_a_bad_sweep_is_refused_before_any_job(spec, message, write_sweep, cli):
    assert message in cli("sweep", write_sweep(**spec), status=2).err
    assert not Path("sweep").exists()


def test_a_grid_of_domain_ratios_gives_a_table_for_each(write_sweep, cli, in_process):
    cli("sweep", write_sweep(grid={"domain_ratio": [1, 3]}, recipe={"max_steps": 2}))
    rows = [read_json(path)["rows"] for path in Path("sweep").rglob("results.json")]
    assert sorted(each["train"]["sketch"] + each["validation"]["sketch"] for each in rows) == [5, 15]
    printed = cli("report", "sweep").out
    assert printed.count("domain_ratio") == 2 and "missing" not in printed
