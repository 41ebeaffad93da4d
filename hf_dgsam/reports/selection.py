"""Choosing a checkpoint or a trial: by which score, and by which of DomainBed's three rules. Nothing here trains."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from statistics import fmean

from ..common.types import Fields, Json
from ..errors import require
from ..metrics.summaries import Scores, flatten, summarize
from ..metrics.table import default_metric, metric_named

SELECTION_RULES = {
    "validation": "chosen on source-domain validation",
    "leave_one_out": "chosen by leave-one-domain-out validation",
    "oracle": "ORACLE: chosen on the held-out domain itself, so not a generalization result",
}
LEAST_GAIN = 0.02
"""The share by which the validation loss must have fallen to count as improving."""


@dataclass(frozen=True)
class Criterion:
    """`metric_for_best_model` without its prefix. Unset, it is accuracy, micro-F1 or the error, by the task."""

    metric: str | None = None
    greater_is_better: bool | None = None

    @classmethod
    def of(cls, recipe: Fields) -> "Criterion":
        metric = recipe.get("metric_for_best_model")
        return cls(metric.removeprefix("eval_"), recipe.get("greater_is_better")) if metric else cls()

    def values_in(self, scores: Scores) -> dict[str, float]:
        """What a result must record beside the means, such as the worst domain's value or one domain's."""
        value = flatten(scores, "eval").get(f"eval_{self.metric}")
        return {} if self.metric is None or value is None else {self.metric: value}

    def score(self, validation: Mapping[str, float]) -> float:
        """Higher is better."""
        metric = self.metric or default_metric(validation)
        require(
            metric in validation or not validation,
            f"These runs were to be chosen by {metric}, which they did not record. "
            "Train them again in a new output_dir.",
        )
        if (value := validation.get(metric)) is None or math.isnan(value):
            return -math.inf
        if self.greater_is_better is None:
            return metric_named(metric).sign * value
        return value if self.greater_is_better else -value

    def is_still_improving(self, curve: Mapping[int, Mapping[str, float]]) -> bool:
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


@dataclass(frozen=True)
class Candidate:
    """One run as selection sees it: either its live checkpoints or its finished model."""

    trial: str
    seed: int
    held_out: tuple[str, ...]
    sources: tuple[str, ...]
    checkpoints: list[Json]
    seconds_per_update: float | None
    criterion: Criterion


Choice = tuple[Candidate, Json]
"""A run, and one of its checkpoints."""


def select(rule: str, runs: list[Candidate], held_out: tuple[str, ...], trials: int) -> Choice | None:
    """The choice among one seed's runs, or None while a run that it depends on is missing."""
    own = sorted((run for run in runs if run.held_out == held_out), key=lambda run: run.trial)
    if len(own) < max(trials, len({run.trial for run in runs})):
        return None
    if rule == "oracle":
        finals = [(run, run.checkpoints[-1]) for run in own]
        return _best(finals, lambda run, final: run.criterion.score_of_domains(final.get("oracle") or final["test"]))
    choices = [(run, checkpoint) for run in own for checkpoint in run.checkpoints]
    if rule == "leave_one_out":
        return _best(choices, lambda run, checkpoint: _cross_validation(runs, run, checkpoint))
    require(
        len(choices) == 1 or all(checkpoint["validation"] for _, checkpoint in choices),
        "Some runs have no validation score to be chosen by. Give each its own name, or keep some validation rows.",
    )
    return _best(choices, lambda run, checkpoint: run.criterion.score(checkpoint["validation"] or {}))


def _best(choices: list[Choice], score: Callable[[Candidate, Json], float | None]) -> Choice | None:
    scores = [score(*choice) for choice in choices]
    if None in scores:
        return None
    best = choices[max(range(len(choices)), key=lambda place: scores[place] or 0.0)]  # ties go to the earliest
    return best if best[1].get("test") else None


def _cross_validation(runs: list[Candidate], run: Candidate, checkpoint: Json) -> float | None:
    """Each source domain's score at this step, in the run that held it out as well."""
    scores = []
    for source in run.sources:
        helper = next((r for r in runs if r.trial == run.trial and set(r.held_out) == {*run.held_out, source}), None)
        if helper is None:
            return None
        twin = next((each for each in helper.checkpoints if each.get("step") == checkpoint.get("step")), None)
        if twin is None:
            return -math.inf  # that run stopped earlier
        if not twin.get("test"):
            return None
        scores.append(run.criterion.score_of_domains({source: twin["test"][source]}))
    return min(scores) if (run.criterion.metric or "").startswith("worst_") else fmean(scores)
