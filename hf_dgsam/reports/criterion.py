"""The validation score by which a checkpoint or a trial is chosen."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from ..errors import require
from ..metrics.summaries import Scores, flatten, summarize
from ..metrics.table import default_metric, metric_named

LEAST_GAIN = 0.02
"""The share by which the validation loss must have fallen to count as improving."""


@dataclass(frozen=True)
class Criterion:
    """`metric_for_best_model` without its prefix. Unset, it is accuracy, micro-F1 or the error, by the task."""

    metric: str | None = None
    greater_is_better: bool | None = None

    @classmethod
    def of(cls, recipe: Mapping[str, Any]) -> "Criterion":
        metric = recipe.get("metric_for_best_model")
        return cls(metric.removeprefix("eval_"), recipe.get("greater_is_better")) if metric else cls()

    def values_in(self, scores: Scores) -> dict[str, float]:
        """What a result must record beside the means, such as the worst domain's value or one domain's."""
        value = flatten(scores, "eval").get(f"eval_{self.metric}")
        return {} if self.metric is None or value is None else {self.metric: value}

    def score(self, validation: Mapping[str, Any]) -> float:
        """Higher is better."""
        metric = self.metric or default_metric(validation)
        require(
            metric in validation or not validation,
            f"These runs were to be chosen by {metric}, which they did not record. "
            "Train them again in a new output_dir.",
        )
        if (value := validation.get(metric)) is None or math.isnan(value):
            return -math.inf
        return (
            -value
            if (metric_named(metric).lower_is_better if self.greater_is_better is None else not self.greater_is_better)
            else value
        )

    def is_still_improving(self, curve: Mapping[int, Mapping[str, Any]]) -> bool:
        """Whether the last validation beats all those of the run's first three quarters, in this score and in loss.

        `curve` has the validation scores by update. The loss alone goes on falling when every row is right.
        """
        last = curve[max(curve)] if curve else {}
        earlier = [values for step, values in curve.items() if 0 < step <= 0.75 * max(curve)]
        if not earlier or not all({self.metric or "loss", "loss"} <= each.keys() for each in (last, *earlier)):
            return False
        by_loss = Criterion("loss").score
        return all(
            self.score(last) > self.score(each) and by_loss(last) > by_loss(each) + LEAST_GAIN * abs(by_loss(each))
            for each in earlier
        )

    def score_of_domains(self, by_domain: Scores) -> float:
        """The same over other domains than those that validated. One domain's own key then stands for its metric."""
        summary = summarize(by_domain)
        if self.metric is None or self.metric in summary:
            return self.score(summary)
        base = max((name for name in summary if self.metric.endswith(f"_{name}")), key=len, default=self.metric)
        return replace(self, metric=base).score(summary)
