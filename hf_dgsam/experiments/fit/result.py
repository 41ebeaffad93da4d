"""What `fit` returns."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import pandas as pd

from ...data.sources import Source
from ...errors import require
from ...results.estimate import Estimate
from ...results.fit_page import render_fit_fragment
from ..saved.predictor import Predictor
from .delivery import Summary, read_summary


@dataclass(frozen=True)
class FitResult:
    """What `fit` found, as in `fit.json`. In a notebook it shows itself as the report.

    Attributes:
        leaderboard: Each candidate's `name`, `mean`, `worst`, `domains`, `seconds`, `rows_per_second` and `recipe`.
        chosen: The name of the one that was refitted.
        estimate: The chosen candidate's scores in left-out domains: `metric`, `domains`, `mean`, `worst`, `interval`.
        summary: All of `fit.json`.
        hub_model_id: Where it was pushed, if it was.
        output_dir: Where the model is.
    """

    leaderboard: list[dict[str, Any]]
    chosen: str
    estimate: Estimate
    summary: Summary
    hub_model_id: str | None
    output_dir: Path = Path()

    def predict(self, data: Source, **options: Any) -> pd.DataFrame:
        """As `Predictor.predict`, with the fitted model."""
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
        return render_fit_fragment(self.output_dir.name, self.summary)
