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

from .problems import PROBLEMS

CONTENDERS = ("fit", "plain", "autogluon")


def command_for(contender: str, name: str, data_dir: Path, seconds: float, folder: Path, autogluon: str) -> list[Any]:
    if contender != "fit":
        python, module = (autogluon, "with_autogluon") if contender == "autogluon" else (sys.executable, "plain")
        return [python, "-m", f"benchmarks.fits.{module}", name, data_dir, seconds, folder]
    problem = PROBLEMS[name]
    flags = ["--metric", problem.metric, "--time_limit", seconds, "--test_domain", *problem.held_out]
    return [sys.executable, "-m", "hf_dgsam", "fit", data_dir / problem.source, "--output_dir", folder, *flags]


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
        **({"fit": stored} if contender == "fit" else {}),
    }
