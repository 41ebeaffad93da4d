"""What `fit` returns."""

import html
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import pandas as pd

from ..common.types import Json
from ..errors import require
from ..reports.estimate import Estimate
from ..serving.predictor import Predictor
from .answers import verdict_of
from .report import render_fit_page
from .summary import Summary, read_summary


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
    summary: Summary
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
