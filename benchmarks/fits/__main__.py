"""Run `fit` and its rivals one at a time, keep each result, and print the table. Finished runs are not repeated."""

import argparse
import json
import sys
from itertools import product
from pathlib import Path

from .problems import PROBLEMS
from .running import CONTENDERS, measure
from .tables import draw_estimates, estimate_table, read_results, table


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.fits", description=__doc__)
    parser.add_argument("data_dir", type=Path, help="the folder that the converters of benchmarks/shifts wrote")
    parser.add_argument("--data", nargs="*", choices=PROBLEMS, default=list(PROBLEMS))
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=CONTENDERS)
    parser.add_argument("--minutes", nargs="+", type=float, default=[None], help="default: each data set's own limit")
    parser.add_argument("--autogluon", default=sys.executable, help="the Python of AutoGluon's environment")
    parser.add_argument("--results", type=Path, default=Path("results/fits"))
    parser.add_argument("--runs", type=Path, default=Path("runs/fits"), help="the folder for models and logs")
    parser.add_argument("--plot", type=Path, help="a file for the plot of the estimates")
    given = parser.parse_args()
    given.results.mkdir(parents=True, exist_ok=True)
    for name, contender, minutes in product(given.data, given.contenders, given.minutes):
        minutes = minutes or PROBLEMS[name].minutes
        stem = f"{name}-{contender}-{minutes:g}m"
        if not (path := given.results / f"{stem}.json").exists():
            result = measure(contender, name, minutes, given.data_dir.absolute(), given.runs / stem, given.autogluon)
            path.write_text(json.dumps(result, indent=1) + "\n")
    print(table(results := read_results(given.results)), estimate_table(results), sep="\n\n")
    if given.plot:
        draw_estimates(results, given.plot)


if __name__ == "__main__":
    main()
