"""Print the study's tables from its result files, and draw its plots."""

import argparse
from collections.abc import Iterable, Sequence
from pathlib import Path
from statistics import geometric_mean

from .plan import FURTHER_TRIALS, SHIFTS, TITLES, Results, tuning_runs
from .plots import draw_curves, draw_differences
from .store import DEFAULT_FOLDER, read_results
from .verdict import Comparison, at_equal_time, baseline_of, compare, over_data_sets

MAIN_ARMS = [arm for arm in TITLES if arm != "erm" and arm not in FURTHER_TRIALS]
FROM_SCRATCH = [data for data, shift in SHIFTS.items() if shift.inner_folds]


def _markdown(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [header, ["---", *["---:"] * (len(header) - 1)], *rows]
    return "\n".join(f"| {' | '.join(map(str, cells))} |" for cells in lines)


def _planned(data: str, arm: str, results: Results) -> Comparison | None:
    is_planned = arm in (*SHIFTS[data].trials, "longer_erm")
    return compare(data, arm, results, baseline_of(arm)) if is_planned else None


def _differences(comparisons: Sequence[Comparison | None]) -> list[object]:
    """One for each data set, and their mean if none is missing."""
    means = [each.mean for each in comparisons if each]
    return [*(each.mean if each else "" for each in comparisons), over_data_sets(means) if all(comparisons) else ""]


def overview(results: Results) -> str:
    own = [compare(data, "erm", results) for data in SHIFTS]
    rows: list[Sequence[object]] = [["ERM's score", *(f"{each.scores.mean():.1f}" if each else "" for each in own), ""]]
    rows += [[TITLES[arm], *_differences([_planned(data, arm, results) for data in SHIFTS])] for arm in MAIN_ARMS]
    return _markdown(["All with SWA", *(f"`{data}`" for data in SHIFTS), "Mean"], rows)


def details(results: Results) -> str:
    rows = []
    for data in SHIFTS:
        for arm in MAIN_ARMS:
            if each := _planned(data, arm, results):
                timed = None if arm == "longer_erm" else at_equal_time(data, arm, results)
                worst = "{:+.1f} ({:+.1f} to {:+.1f})".format(*each.worst).replace("-", "−")
                cells = [f"{each.cost:.2f}", timed.mean if timed else "", worst, each.mean_by_run, len(each.scores)]
                rows.append([f"`{data}`: {TITLES[arm]}", *cells])
    return _markdown(["", "Time ÷ ERM's", "At equal time", "Worst domain", "Run as the unit", "Seeds"], rows)


def remedies(results: Results) -> str:
    rows = [
        [TITLES[arm], *_differences([_planned(data, arm, results) for data in FROM_SCRATCH])] for arm in FURTHER_TRIALS
    ]
    return _markdown(["Against ERM", *(f"`{data}`" for data in FROM_SCRATCH), "Mean"], rows)


def _measured(data: str, arm: str, trial: dict[str, float], name: str, results: Results) -> list[float]:
    runs = {run.key for fold in SHIFTS[data].folds for run in tuning_runs(data, arm, trial, fold)}
    return [results[key]["sharpness"][name] for key in sorted(runs)]


def sharpness(results: Results) -> str:
    """Geometric means over the tuning runs, of the mean over source domains."""
    rows = []
    for data in FROM_SCRATCH:
        trials = SHIFTS[data].trials
        for trial in trials["dgsam"]:
            cells = []
            for name in ("zeroth_order", "top_eigenvalue"):
                erm = _measured(data, "erm", trials["erm"][0], name, results)
                sam, dgsam = (_measured(data, arm, trial, name, results) for arm in ("sam", "dgsam"))
                cells += [f"{geometric_mean(each) / geometric_mean(erm):.2f}" for each in (sam, dgsam)]
                cells.append(f"{sum(ours < theirs for ours, theirs in zip(dgsam, sam, strict=True))} of {len(sam)}")
            rows.append([f"`{data}`, ρ = {trial['rho']}", *cells])
    others = ["DGSAM", "DGSAM is flatter"]
    return _markdown(["÷ ERM's", "Zeroth-order: SAM", *others, "Top eigenvalue: SAM", *others], rows)


def all_tables(results: Results) -> list[str]:
    return [table(results) for table in (overview, details, remedies, sharpness)]


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.shifts.tables", description=__doc__)
    parser.add_argument("--results", type=Path, default=DEFAULT_FOLDER)
    parser.add_argument("--plots", type=Path, metavar="FOLDER", help="where to write shifts.png and curves.png")
    options = parser.parse_args(arguments)
    if not (results := read_results(options.results)):
        parser.error(f"{options.results} holds no results. Make them with `python -m benchmarks.shifts`.")
    print("\n\n".join(all_tables(results)))
    if options.plots:
        options.plots.mkdir(parents=True, exist_ok=True)
        gains = {data: {arm: _planned(data, arm, results) for arm in MAIN_ARMS} for data in SHIFTS}
        draw_differences(gains, options.plots / "shifts.png")
        draw_curves(results, options.plots / "curves.png")


if __name__ == "__main__":
    main()
