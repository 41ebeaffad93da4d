"""`RunRecord`: what happened in a run. The model card, the upload and the result files are made from it alone."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from ..common.files import without_local_paths
from ..common.options import has_trait
from ..common.settings import VERBATIM
from ..metrics.summaries import Scores, flatten
from ..tasks import CLASSIFICATION, REGRESSION
from ..tasks.outputs import Outputs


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
    task: str
    modality: str | None
    is_adapter: bool
    base_model: str | None
    base_weights: str | None
    dataset_source: str | None
    dataset_id: str | None
    warnings: list[str]
    """Reasons to doubt the scores."""
    chosen: dict[str, float]
    """The numbers that the run worked out for itself: `probe_penalty`, `temperature` and an automatic `rho`."""
    stated_direction: dict[str, bool]
    thresholds: dict[str, float] | None = None
    ingredients: int = 0
    """The number of runs in a soup."""
    channels: int | None = None
    """Of a model that takes arrays, and not RGB images."""
    fit: dict[str, Any] | None = None
    """Of a model from `fit`: the content of `fit.json`."""
    license: dict[str, str] = field(default_factory=dict)
    """The base model's `license` and, with it, `license_name` and `license_link`."""
    positive_class: str | None = None

    @classmethod
    def from_stored(cls, values: Mapping[str, Any]) -> "RunRecord":
        values = {key: value for key, value in values.items() if key not in ("estimate", "findings")}  # always empty
        if "task" not in values:  # as a fit of an earlier release wrote it, of images or text
            values["task"] = (REGRESSION if values.pop("regression") else CLASSIFICATION).name
            values["modality"] = (values["pipeline_tag"] or "").partition("-")[0] or None
        return cls(**values)

    def outputs(self) -> Outputs:
        return Outputs(self.labels, self.positive_class, self.thresholds)

    def flat_scores(self) -> dict[str, Any]:
        return {
            key: value
            for prefix, scores in self.scores.items()
            for key, value in flatten(scores, prefix, self.stated_direction).items()
        }


def public_recipe(recipe: Mapping[str, Any]) -> dict[str, Any]:
    """Every local path is cut down to its last part. Names stay whole, even if they look like paths."""
    public = {key: value if has_trait(key, VERBATIM) else without_local_paths(value) for key, value in recipe.items()}
    if place := recipe.get("sweep_job"):
        public["sweep_job"] = place | {"searched": public_recipe(place.get("searched", {}))}
    return public
