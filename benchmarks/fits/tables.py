"""The stored results as Markdown tables, and as a plot of each estimate beside the held-out scores."""

import json
from pathlib import Path
from statistics import fmean
from typing import Any

from matplotlib.figure import Figure

from hf_dgsam.common.formatting import markdown_table, percent

from .problems import PROBLEMS

Result = dict[str, Any]
TITLES = {"fit": "fit", "plain": "Plain script", "autogluon": "AutoGluon"}


def read_results(folder: Path) -> list[Result]:
    results = [json.loads(path.read_bytes()) for path in folder.glob("*.json")]
    places = list(PROBLEMS), list(TITLES)
    return sorted(
        results,
        key=lambda each: (places[0].index(each["data"]), places[1].index(each["contender"]), each["limit_minutes"]),
    )


def _about_the_fit(summary: Result) -> list[str]:
    length = f"{summary['updates']:,} updates" if summary["updates"] else f"{summary['rows']['refit']:,} rows"
    return [percent(summary["estimate"]["mean"]), f"{summary['chosen'].partition('/')[2]}, {length}"]


def table(results: list[Result]) -> str:
    header = ["Data", "Contender", "Limit", "Minutes", "Peak GiB", "Held out", "Estimate", "Choice"]
    rows = [
        [
            *(each["data"], TITLES[each["contender"]], f"{each['limit_minutes']:g}", f"{each['minutes']:.1f}"),
            *(f"{each['peak_gib']:.1f}", f"{100 * each['score']:.1f}"),
            *(_about_the_fit(each["fit"]) if "fit" in each else ["", ""]),
        ]
        for each in results
    ]
    return markdown_table(header, rows, 2)


def _fits_by_data(results: list[Result]) -> dict[str, list[Result]]:
    """Those with an estimate, at the data's own limit, on two cores."""
    found: dict[str, list[Result]] = {}
    for each in results:
        is_usual = each["limit_minutes"] == PROBLEMS[each["data"]].minutes and each["cores"] == 2
        if is_usual and "coverage" in each and each["fit"]["estimate"]["mean"] is not None:
            found.setdefault(each["data"].partition("-")[0], []).append(each)
    return found


def estimate_table(results: list[Result]) -> str:
    rows = []
    for data, fits in _fits_by_data(results).items():
        sites = [(each["fit"]["estimate"], score) for each in fits for score in each["held_out"].values()]
        inside = sum(own["interval"][0] <= score <= own["interval"][1] for own, score in sites)
        means = fmean(own["mean"] for own, _ in sites), fmean(score for _, score in sites)
        coverage = fmean(share for each in fits for share in each["coverage"].values())
        figures = [*map(percent, means), f"{100 * (means[0] - means[1]):+.1f}", f"{inside} of {len(sites)}"]
        rows.append([data, str(len(fits)), *figures, percent(coverage)])
    return markdown_table(
        ["Data", "Fits", "Estimate", "Held out", "Error", "Sites in the range", "90% sets cover"], rows
    )


def draw_estimates(results: list[Result], path: Path) -> None:
    by_data = _fits_by_data(results)
    figure = Figure(figsize=(10, 3.2), layout="constrained")
    for axes, (data, fits) in zip(figure.subplots(1, len(by_data), squeeze=False)[0], by_data.items(), strict=True):
        for place, each in enumerate(fits):
            estimate, scores = each["fit"]["estimate"], [100 * score for score in each["held_out"].values()]
            axes.vlines(place, *(100 * end for end in estimate["interval"]), color="0.85", linewidth=16, label="Range")
            axes.plot(place, 100 * estimate["mean"], "k_", markersize=16, label="Estimate")
            axes.plot([place] * len(scores), scores, "C0o", markersize=4, label="Held-out site")
        axes.set(title=data, ylabel=PROBLEMS[fits[0]["data"]].metric.replace("_", " "), xlim=(-0.6, len(fits) - 0.4))
        axes.set_xticks(
            range(len(fits)), [each["data"].split("-")[1].partition("_")[0] for each in fits], fontsize="small"
        )
    handles, labels = axes.get_legend_handles_labels()
    figure.legend(handles[:3], labels[:3], loc="outside lower center", ncols=3, frameon=False)
    figure.savefig(path, dpi=100)
