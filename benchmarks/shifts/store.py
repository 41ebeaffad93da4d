"""The result files: one for each data set, with a line of JSON for each run."""

import json
from pathlib import Path
from typing import Any

from .plan import Results, Run

DEFAULT_FOLDER = Path(__file__).parents[2] / "results" / "shifts"


def read_results(folder: Path) -> Results:
    lines = (line for path in sorted(folder.glob("*.jsonl")) for line in path.read_text().splitlines())
    return {
        Run(each["data"], each["arm"], each["trial"], each["held_out"], each["seed"]).key: each
        for each in map(json.loads, lines)
    }


def add_result(folder: Path, run: Run, measured: dict[str, Any]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / f"{run.data}.jsonl").open("a") as file:
        file.write(json.dumps(vars(run) | measured) + "\n")
