"""`RunRecord`: what happened in a run. The model card, the upload and the result files are made from it alone."""

from dataclasses import dataclass, field

from ..common.files import without_local_paths
from ..common.options import has_trait
from ..common.settings import VERBATIM
from ..common.types import Fields, Json
from ..metrics.summaries import Scores, flatten
from ..tasks import CLASSIFICATION, REGRESSION
from ..tasks.outputs import Outputs


@dataclass(frozen=True, kw_only=True)
class RunRecord:
    recipe: Fields
    """Everything the user set, and every choice that was left to us."""
    made_by_recipe: bool = False
    scores: dict[str, Scores] = field(default_factory=dict)
    """By prefix: `eval`, `test` and `live_eval`."""
    source_rows: dict[str, int]
    held_out: list[str]
    updates: int
    devices: int
    weights: str
    """Which weights the finished model holds, in words."""
    averaging: Json | None = None
    citations: list[str]
    labels: list[str] | None
    pipeline_tag: str | None
    task: str
    modality: str | None
    is_adapter: bool = False
    base_model: str | None
    base_weights: str | None
    dataset_source: str | None
    dataset_id: str | None
    warnings: list[str]
    """Reasons to doubt the scores."""
    chosen: dict[str, float] = field(default_factory=dict)
    """The numbers that the run worked out for itself: `probe_penalty`, `temperature` and an automatic `rho`."""
    stated_direction: dict[str, bool] = field(default_factory=dict)
    thresholds: dict[str, float] | None = None
    ingredients: int = 0
    """The number of runs in a soup."""
    channels: int | None = None
    """Of a model that takes arrays, and not RGB images."""
    fit: Json | None = None
    """Of a model from `fit`: the content of `fit.json`."""
    license: dict[str, str] = field(default_factory=dict)
    """The base model's `license` and, with it, `license_name` and `license_link`."""
    positive_class: str | None = None

    @classmethod
    def from_stored(cls, values: Json) -> "RunRecord":
        values = {key: value for key, value in values.items() if key not in ("estimate", "findings")}  # always empty
        if "task" not in values:  # as a fit of an earlier release wrote it, of images or text
            values["task"] = (REGRESSION if values.pop("regression") else CLASSIFICATION).name
            values["modality"] = (values["pipeline_tag"] or "").partition("-")[0] or None
        return cls(**values)

    def outputs(self) -> Outputs:
        return Outputs(self.labels, self.positive_class, self.thresholds)

    def flat_scores(self) -> Json:
        by_prefix = (flatten(scores, prefix, self.stated_direction) for prefix, scores in self.scores.items())
        return {key: value for flat in by_prefix for key, value in flat.items()}


def public_recipe(recipe: Fields) -> Fields:
    """Every local path is cut down to its last part. Names stay whole, even if they look like paths."""
    public = {key: value if has_trait(key, VERBATIM) else without_local_paths(value) for key, value in recipe.items()}
    if place := recipe.get("sweep_job"):
        public["sweep_job"] = place | {"searched": public_recipe(place.get("searched", {}))}
    return public
