"""`report.html`: one self-contained page of a fit. It is made from `fit.json` alone, and holds no row of the data."""

import csv
import html
import io
from collections.abc import Mapping
from typing import Any

from ..common.formatting import csv_cell, duration
from ..metrics.table import metric_named
from .estimate import describe_estimate, estimate_table
from .page import render_template
from .render import Printed
from .score_table import MOST_DOMAINS

MOST_COLUMNS = 8


def leaderboard_table(fit: Mapping[str, Any]) -> tuple[list[str], list[list[str]]]:
    metric, entries = fit["estimate"]["metric"], fit["leaderboard"]
    domains = list(entries[0]["domains"]) if len(entries[0]["domains"]) <= MOST_COLUMNS else []
    rows = [
        [
            entry["name"] + " (chosen)" * (entry["name"] == fit["chosen"]),
            *(metric_named(metric).show(score) for score in (entry["mean"], entry["worst"])),
            *(metric_named(metric).show(entry["domains"][domain]) for domain in domains),
            duration(entry["seconds"]),
            f"{entry['rows_per_second']:,.0f}" if "rows_per_second" in entry else "",
        ]
        for entry in entries
    ]
    return ["Candidate", f"Mean {metric}", "Worst", *domains, "Time", "Rows a second"], rows


def fit_tables(fit: Mapping[str, Any]) -> list[Printed]:
    estimate, show = fit["estimate"], metric_named(fit["estimate"]["metric"]).show
    notes = [*describe_estimate(estimate), *(f"Warning: {each}" for each in fit["notices"])]
    notes += [
        f"On {name}, held out from everything, the model's {estimate['metric']} is {show(score)}."
        for name, score in fit["held_out"].items()
    ]
    return [
        Printed("Leaderboard", *leaderboard_table(fit), fit["findings"]),
        Printed("What to expect in a new domain", *estimate_table(estimate, MOST_DOMAINS), notes),
    ]


def fit_as_csv(fit: Mapping[str, Any]) -> str:
    """One figure per row, unrounded and as a fraction."""
    estimate, text = fit["estimate"], io.StringIO()
    named = [(each["name"], each["domains"]) for each in fit["leaderboard"]]
    named += [("(estimate)", estimate["domains"]), ("(held out)", fit["held_out"])]
    rows = [[estimate["metric"], name, *cell] for name, by_domain in named for cell in by_domain.items()]
    header = ["metric", "candidate", "domain", "value"]
    csv.writer(text, lineterminator="\n").writerows(map(csv_cell, row) for row in (header, *rows))
    return text.getvalue()


def render_fit_page(title: str, fit: Mapping[str, Any]) -> str:
    estimate = fit["estimate"]
    header, rows = estimate_table(estimate, 10 * MOST_DOMAINS)
    spans = [(estimate["domains"][row[0]], estimate["domain_intervals"].get(row[0])) for row in rows[:-1]]
    spans.append((estimate["mean"], estimate["interval"]))
    ends = [end for score, interval in spans for end in (score, *(interval or ())) if end is not None]

    def place(value: float) -> float:
        return round(2 + 96 * (value - min(ends)) / (max(ends) - min(ends) or 1), 1)

    if estimate["interval"]:
        rows[-1][-1] = " to ".join(metric_named(estimate["metric"]).show(end) for end in estimate["interval"])
        rows[-1][0] += ", and the interval for a new domain"
    marks = [
        None if score is None else list(map(place, (score, *(interval or [score] * 2)))) for score, interval in spans
    ]
    return render_template(
        "fit_template.html",
        title=title,
        fit=fit,
        said=list(describe_estimate(estimate)),
        header=header,
        rows=list(zip(rows, marks, strict=True)),
        leaderboard=leaderboard_table(fit),
        held_out={name: metric_named(estimate["metric"]).show(score) for name, score in fit["held_out"].items()},
        times=[duration(fit[key]) for key in ("seconds", "time_limit")],
    )


def render_fit_fragment(name: str, fit: Mapping[str, Any]) -> str:
    """For a notebook, in a frame of its own, so that the page's styles stay inside it."""
    page = html.escape(render_fit_page(name, fit))
    return f'<iframe srcdoc="{page}" title="The report" sandbox style="width:100%;height:44rem;border:0"></iframe>'
