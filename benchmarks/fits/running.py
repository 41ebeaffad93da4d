"""One contender on one data set, in a new process with an empty cache."""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import fmean
from typing import Any

from hf_dgsam.reports.reference import read_reference
from hf_dgsam.reports.store import HELD_OUT_OUTPUTS, read_outputs
from hf_dgsam.tasks import CLASSIFICATION

from .problems import PROBLEMS

CONTENDERS = ("fit", "plain", "autogluon")


def command_for(contender: str, name: str, data_dir: Path, seconds: float, folder: Path, autogluon: str) -> list[Any]:
    if contender != "fit":
        python, module = (autogluon, "with_autogluon") if contender == "autogluon" else (sys.executable, "plain")
        return [python, "-m", f"benchmarks.fits.{module}", name, data_dir, seconds, folder]
    problem = PROBLEMS[name]
    flags = ["--metric", problem.metric, "--time_limit", seconds, "--keep_outputs", "--test_domain", *problem.held_out]
    return [sys.executable, "-m", "hf_dgsam", "fit", data_dir / problem.source, "--output_dir", folder, *flags]


def coverage_of_sets(folder: Path) -> dict[str, float] | None:
    """At each held-out site, of the 90% sets that `predict` would give."""
    if not (reference := read_reference(folder)) or not reference.cuts:
        return None
    cut, outputs = reference.cut_for(0.9, at_source_sites=False), read_outputs(folder / HELD_OUT_OUTPUTS)
    return {
        site: float((CLASSIFICATION.sets.nonconformity_scores(*own) <= cut).mean()) for site, own in outputs.items()
    }


def measure(contender: str, name: str, minutes: float, data_dir: Path, folder: Path, autogluon: str) -> dict[str, Any]:
    folder.mkdir(parents=True)
    command = list(map(str, command_for(contender, name, data_dir, 60 * minutes, folder, autogluon)))
    with tempfile.TemporaryDirectory() as cache, (log := folder.with_name(f"{folder.name}.log")).open("w") as output:
        started = time.monotonic()
        process = subprocess.Popen(command, stdout=output, stderr=output, env=os.environ | {"HF_DGSAM_CACHE": cache})
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.monotonic() - started
    if status:
        raise SystemExit(f"{contender} failed on {name}. See {log}.")
    stored = json.loads((folder / ("fit.json" if contender == "fit" else "held_out.json")).read_bytes())
    held_out = stored["held_out"] if contender == "fit" else stored
    return {
        "data": name,
        "contender": contender,
        "limit_minutes": minutes,
        "minutes": round(seconds / 60, 2),
        "peak_gib": round(usage.ru_maxrss / 2**20, 2),
        "cores": len(os.sched_getaffinity(0)),
        "score": fmean(held_out.values()),
        "held_out": held_out,
        **({"coverage": coverage_of_sets(folder), "fit": stored} if contender == "fit" else {}),
    }
