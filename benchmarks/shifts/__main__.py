"""Run the study, or continue it. Several copies of this command share the work."""

import argparse
import hashlib
from contextlib import suppress
from pathlib import Path

from filelock import FileLock, Timeout

from .plan import SHIFTS, planned_runs
from .store import DEFAULT_FOLDER, add_result, read_results
from .training import train_and_score


def run_next(data_dir: Path, folder: Path, wanted: list[str]) -> bool:
    """False if no run is free to be made."""
    results = read_results(folder)
    for run in planned_runs(results):
        if run.key in results or run.data not in wanted:
            continue
        lock = FileLock(data_dir / "locks" / hashlib.sha256(run.key.encode()).hexdigest(), timeout=0)
        with suppress(Timeout), lock:
            if run.key not in read_results(folder):
                print(run.key, flush=True)
                add_result(folder, run, train_and_score(run, data_dir))
            return True
    return False


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.shifts", description=__doc__)
    parser.add_argument("data_dir", type=Path, help="the folder into which the four scripts wrote the data")
    parser.add_argument("--results", type=Path, default=DEFAULT_FOLDER)
    parser.add_argument("--only", nargs="+", choices=SHIFTS, default=list(SHIFTS))
    options = parser.parse_args(arguments)
    for data in options.only:
        if not (path := options.data_dir / SHIFTS[data].file).is_file():
            parser.error(f"{path} is missing. Write it with `python -m benchmarks.shifts.{data}`.")
    while run_next(options.data_dir, options.results, options.only):
        pass


if __name__ == "__main__":
    main()
