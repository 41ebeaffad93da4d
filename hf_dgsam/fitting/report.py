"""A fit's answers as `report.html`, for the model card, and for a report in a file."""

import csv
import io
from collections.abc import Sequence
from typing import Any

from ..common.formatting import csv_cell, duration, markdown_table, markdown_text
from ..metrics.table import OPERATING_POINT
from ..reports.grid import render_template
from ..reports.render import Printed
from ..reports.terms import terms_in
from .answers import Answer, Fit, fit_answers


def _terms(fit: Fit, answers: Sequence[Answer]) -> dict[str, str]:
    grids = [grid for answer in answers for grid in answer.tables]
    texts = [text for grid in grids for text in (grid.title, *grid.header, *grid.notes)]
    texts += [each["name"] for each in fit["leaderboard"]] + [answer.lead for answer in answers]
    has_point = any(grid.title == "Operating point" for grid in grids)
    return terms_in(texts, [fit["estimate"]["metric"], *OPERATING_POINT * has_point])


def render_fit_page(title: str, fit: Fit, suspects: Sequence[dict[str, Any]] = ()) -> str:
    answers = fit_answers(fit, most=None)
    times = [duration(fit[key]) for key in ("seconds", "time_limit") if fit[key] is not None]
    values = {"fit": fit, "answers": answers, "times": times, "terms": _terms(fit, answers), "suspects": suspects}
    return render_template("fit.html", title=f"The fit of {title}", **values)


def fit_as_markdown(fit: Fit) -> str:
    parts, answers = [], fit_answers(fit)
    for answer in answers:
        parts += [f"## {answer.question}", markdown_text(answer.lead)]
        for grid in answer.tables:
            parts += [f"### {markdown_text(grid.title)}", markdown_table(grid.header, grid.rows)]
            parts.append(" ".join(map(markdown_text, grid.notes)))
        parts += [f"{markdown_text(step.text)}\n\n```bash\n{step.command}\n```" for step in answer.steps]
    terms = (f"**{markdown_text(term)}:** {meaning}" for term, meaning in _terms(fit, answers).items())
    return "\n\n".join(filter(None, [*parts, "## Words", " ".join(terms)]))


def fit_tables(fit: Fit) -> list[Printed]:
    """An answer's words come with the first table that follows them."""
    tables, said = [], list[str]()
    for answer in fit_answers(fit):
        said += filter(None, [answer.lead, *(f"Warning: {each}" for each in answer.warnings)])
        for grid in answer.tables:
            tables.append(Printed(grid.title, grid.header, grid.rows, [*said, *grid.notes]))
            said = []
    return tables


def fit_as_csv(fit: Fit) -> str:
    """One figure per row, unrounded and as a fraction."""
    estimate, text = fit["estimate"], io.StringIO()
    named = [(each["name"], each["domains"]) for each in fit["leaderboard"]]
    named += [("(estimate)", estimate["domains"]), ("(held out)", fit["held_out"])]
    rows = [[estimate["metric"], name, *cell] for name, by_domain in named for cell in by_domain.items()]
    header = ["metric", "candidate", "domain", "value"]
    csv.writer(text, lineterminator="\n").writerows(map(csv_cell, row) for row in (header, *rows))
    return text.getvalue()
