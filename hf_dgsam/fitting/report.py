"""A fit's answers as `report.html`, for the model card, and for a report in a file."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from ..common.formatting import duration, markdown_text
from ..common.types import Row
from ..metrics.table import OPERATING_POINT
from ..reports.grid import Grid
from ..reports.html_pages import render_template, terms_in
from .answers import Answer, Fit, fit_answers


def _terms(fit: Fit, answers: Sequence[Answer]) -> dict[str, str]:
    grids = [grid for answer in answers for grid in answer.tables]
    texts = [text for grid in grids for text in (grid.title, *grid.header, *grid.notes)]
    texts += [each["name"] for each in fit["leaderboard"]] + [answer.lead for answer in answers]
    has_point = any(grid.title == "Operating point" for grid in grids)
    return terms_in(texts, [fit["estimate"]["metric"], *OPERATING_POINT * has_point])


def render_fit_page(title: str, fit: Fit, suspects: Sequence[Row] = ()) -> str:
    answers = fit_answers(fit, most=None)
    times = [duration(fit[key]) for key in ("seconds", "time_limit") if fit[key] is not None]
    values = {"fit": fit, "answers": answers, "times": times, "terms": _terms(fit, answers), "suspects": suspects}
    return render_template("fit.html", title=f"The fit of {title}", **values)


def fit_as_markdown(fit: Fit) -> str:
    parts, answers = [], fit_answers(fit)
    for answer in answers:
        parts += [f"## {answer.question}", markdown_text(answer.lead)]
        for grid in answer.tables:
            parts.append(f"### {grid.markdown().rstrip()}")
        parts += [f"{markdown_text(step.text)}\n\n```bash\n{step.command}\n```" for step in answer.steps]
    terms = (f"**{markdown_text(term)}:** {meaning}" for term, meaning in _terms(fit, answers).items())
    return "\n\n".join(filter(None, [*parts, "## Words", " ".join(terms)]))


def fit_tables(fit: Fit) -> list[Grid]:
    """An answer's words come with the first table that follows them."""
    tables, said = [], list[str]()
    for answer in fit_answers(fit):
        said += filter(None, [answer.lead, *(f"Warning: {each}" for each in answer.warnings)])
        for grid in answer.tables:
            tables.append(replace(grid, notes=[*said, *grid.notes]))
            said = []
    return tables


def fit_csv_rows(fit: Fit) -> Iterator[Sequence[object]]:
    """The header, and then one figure per row, unrounded and as a fraction."""
    yield ["metric", "candidate", "domain", "value"]
    named = [(each["name"], each["domains"]) for each in fit["leaderboard"]]
    for name, by_domain in [*named, ("(estimate)", fit["estimate"]["domains"]), ("(held out)", fit["held_out"])]:
        yield from ([fit["estimate"]["metric"], name, *cell] for cell in by_domain.items())
