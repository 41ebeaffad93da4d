"""`report.html`: one self-contained page of a fit. It is made from `fit.json` alone, and holds no row of the data."""

import csv
import html
import io
from collections.abc import Mapping
from typing import Any

from ..common.formatting import csv_cell, duration
from .fit_answers import fit_answers, terms_of
from .grid import render_template
from .render import Printed


def fit_tables(fit: Mapping[str, Any]) -> list[Printed]:
    """For a report in a file. An answer's words come with its first table."""
    tables = []
    for answer in fit_answers(fit):
        said = [answer.lead, *(f"Warning: {each}" for each in answer.warnings)]
        for place, grid in enumerate(answer.tables):
            tables.append(Printed(grid.title, grid.header, grid.rows, [*said * (place == 0), *grid.notes]))
    return tables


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
    answers, times = fit_answers(fit, most=None), [duration(fit[key]) for key in ("seconds", "time_limit")]
    terms = terms_of(fit, answers)
    return render_template("fit.html", title=f"The fit of {title}", fit=fit, answers=answers, times=times, terms=terms)


def render_fit_fragment(name: str, fit: Mapping[str, Any]) -> str:
    """For a notebook, in a frame of its own, so that the page's styles stay inside it."""
    page = html.escape(render_fit_page(name, fit))
    return f'<iframe srcdoc="{page}" title="The report" sandbox style="width:100%;height:44rem;border:0"></iframe>'
