"""The stored results as Markdown tables, and as a plot of the score against the limit."""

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
    updates = summary["estimate"].get("updates")
    length = f"{updates[1]:,} updates" if updates else f"{summary['rows']['refit']:,} rows"
    adapted = (summary.get("adapted") or {}).get("held_out")
    return [
        f"{100 * fmean(adapted.values()):.1f}" if adapted else "",
        percent(summary["estimate"]["mean"]),
        f"{summary['chosen'].partition('/')[2]}, {length}",
    ]


def table(results: list[Result]) -> str:
    header = ["Data", "Contender", "Limit", "Minutes", "Peak GiB", "Held out", "Adapted", "Estimate", "Choice"]
    rows = [
        [
            *(each["data"], TITLES[each["contender"]], f"{each['limit_minutes']:g}", f"{each['minutes']:.1f}"),
            *(f"{each['peak_gib']:.1f}", f"{100 * each['score']:.1f}"),
            *(_about_the_fit(each["fit"]) if "fit" in each else ["", "", ""]),
        ]
        for each in results
    ]
    return markdown_table(header, rows, 2)


def draw_scores(results: list[Result], data: str, path: Path) -> None:
    figure = Figure(figsize=(6, 3.4), layout="constrained")
    axes = figure.subplots()
    own = [each for each in results if each["data"] == data]
    for (contender, title), marker in zip(TITLES.items(), "os^", strict=True):
        if points := [(each["limit_minutes"], 100 * each["score"]) for each in own if each["contender"] == contender]:
            axes.plot(*zip(*points, strict=True), marker=marker, label=title)
    estimates = [(each["limit_minutes"], 100 * each["fit"]["estimate"]["mean"]) for each in own if "fit" in each]
    axes.plot(*zip(*estimates, strict=True), "C0o:", markerfacecolor="white", label="fit's own estimate")
    limits = sorted({each["limit_minutes"] for each in own})
    axes.set(xscale="log", xlabel="Limit in minutes", ylabel=f"Held-out {PROBLEMS[data].metric} × 100", title=data)
    axes.set_xticks(limits, [f"{each:g}" for each in limits])
    axes.minorticks_off()
    axes.legend(frameon=False)
    figure.savefig(path, dpi=100)
