"""The forms in which a fit is shown: what `fit` returns, `report.html`, the model card, and a report in a file."""

import html
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import pandas as pd

from ..common.formatting import duration, markdown_text
from ..common.types import Json, Row
from ..errors import require
from ..metrics.table import OPERATING_POINT
from ..reports.estimate import Estimate
from ..reports.grid import Grid
from ..reports.html_pages import render_template, terms_in
from ..serving.predictor import Predictor
from .answers import Answer, fit_answers, verdict_of
from .summary import read_summary


@dataclass(frozen=True)
class FitResult:
    """What `fit` found, as in `fit.json`. In a notebook it shows itself as the report.

    Attributes:
        leaderboard: Each contender's `name`, `mean`, `worst`, `domains`, `seconds`, `rows_per_second` and `recipe`.
        chosen: The name of the one that was delivered.
        estimate: Its scores at left-out sites: `metric`, `domains`, `mean`, `worst` and `interval`. `mean` is None if
            there was no time for a true one.
        summary: All of `fit.json`.
        hub_model_id: Where it was pushed, if it was.
        output_dir: Where the model is.
    """

    leaderboard: list[Json]
    chosen: str
    estimate: Estimate
    summary: Json
    hub_model_id: str | None
    output_dir: Path = Path()

    @property
    def held_out(self) -> dict[str, float | None]:
        """The delivered model's score at each `test_domain`."""
        return dict(self.summary["held_out"])

    @property
    def verdict(self) -> str:
        """The figure with its range, and whether it beats the baselines, as in the terminal and on the page."""
        return verdict_of(self.summary)

    def predict(self, data: Any, **options: Any) -> pd.DataFrame:
        """As `Predictor.predict`, with the fitted model.

        Args:
            data: Inputs, a table or a folder.
            **options: Such as `coverage`.

        Returns:
            A row for each input.
        """
        return self._predictor.predict(data, **options)

    @cached_property
    def _predictor(self) -> Predictor:
        now = read_summary(self.output_dir) or {}
        require(
            all(now.get(key) == self.summary[key] for key in ("request", "refit")),
            f"{self.output_dir} no longer holds this fit's model. For what it holds now, use Predictor.",
        )
        return Predictor.from_pretrained(self.output_dir)

    def _repr_html_(self) -> str:
        """In a frame of its own, so that the page's styles stay inside it."""
        page = html.escape(render_fit_page(self.output_dir.name, self.summary))
        return f'<iframe srcdoc="{page}" title="The report" sandbox style="width:100%;height:44rem;border:0"></iframe>'


def _terms(fit: Json, answers: Sequence[Answer]) -> dict[str, str]:
    grids = [grid for answer in answers for grid in answer.tables]
    texts = [text for grid in grids for text in (grid.title, *grid.header, *grid.notes)]
    texts += [each["name"] for each in fit["leaderboard"]] + [answer.lead for answer in answers]
    has_point = any(grid.title == "Operating point" for grid in grids)
    return terms_in(texts, [fit["estimate"]["metric"], *OPERATING_POINT * has_point])


def render_fit_page(title: str, fit: Json, suspects: Sequence[Row] = ()) -> str:
    answers = fit_answers(fit, most=None)
    times = [duration(fit[key]) for key in ("seconds", "time_limit") if fit[key] is not None]
    values = {"fit": fit, "answers": answers, "times": times, "terms": _terms(fit, answers), "suspects": suspects}
    return render_template("fit.html", title=f"The fit of {title}", **values)


def fit_as_markdown(fit: Json) -> str:
    parts, answers = [], fit_answers(fit)
    for answer in answers:
        parts += [f"## {answer.question}", markdown_text(answer.lead)]
        for grid in answer.tables:
            parts.append(f"### {grid.markdown().rstrip()}")
        parts += [f"{markdown_text(step.text)}\n\n```bash\n{step.command}\n```" for step in answer.steps]
    terms = (f"**{markdown_text(term)}:** {meaning}" for term, meaning in _terms(fit, answers).items())
    return "\n\n".join(filter(None, [*parts, "## Words", " ".join(terms)]))


def fit_tables(fit: Json) -> list[Grid]:
    """An answer's words come with the first table that follows them, or else with the last."""
    tables, said = [], list[str]()
    for answer in fit_answers(fit):
        said += filter(None, [answer.lead, *(f"Warning: {each}" for each in answer.warnings)])
        for grid in answer.tables:
            tables.append(replace(grid, notes=[*said, *grid.notes]))
            said = []
    return [*tables[:-1], replace(tables[-1], notes=[*tables[-1].notes, *said])]


def fit_csv_rows(fit: Json) -> Iterator[Sequence[object]]:
    """The header, and then one figure per row, unrounded and as a fraction."""
    yield ["metric", "candidate", "domain", "value"]
    named = [(each["name"], each["domains"]) for each in fit["leaderboard"]]
    for name, by_domain in [*named, ("(estimate)", fit["estimate"]["domains"]), ("(held out)", fit["held_out"])]:
        yield from ([fit["estimate"]["metric"], name, *cell] for cell in by_domain.items())
