"""`RunRecord`: what happened in a run. The model card, the upload and the result files are made from it alone."""

from dataclasses import dataclass
from typing import Any

from ..evaluation.metrics import Scores, flatten


@dataclass(frozen=True)
class RunRecord:
    recipe: dict[str, Any]
    """Everything the user set, and every choice that was left to us."""
    made_by_recipe: bool
    scores: dict[str, Scores]
    """By prefix: `eval`, `test` and `live_eval`."""
    source_rows: dict[str, int]
    held_out: list[str]
    updates: int
    devices: int
    weights: str
    """Which weights the finished model holds, in words."""
    averaging: dict[str, Any] | None
    citations: list[str]
    labels: list[str] | None
    pipeline_tag: str | None
    regression: bool
    is_adapter: bool
    base_model: str | None
    base_weights: str | None
    dataset_source: str | None
    dataset_id: str | None
    license: str | None = None

    def flat_scores(self) -> dict[str, Any]:
        return {key: value for prefix, scores in self.scores.items() for key, value in flatten(scores, prefix).items()}
