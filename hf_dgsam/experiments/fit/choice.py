"""Choosing among candidates by their scores in each domain, which are noisy."""

import copy
import math
from collections.abc import Callable, Sequence
from functools import cmp_to_key
from statistics import fmean, stdev
from typing import NamedTuple

from ...metrics.summaries import Scores, summarize
from ...metrics.table import metric_named
from ...results.estimate import defined, standard_error
from .ladder import Candidate

ERROR_DECAY = 0.12
"""The error is taken to fall as this power of the updates: by 8% with each doubling."""
NOTICEABLY_SLOWER = 1.25

ScoresOf = Callable[[Candidate], Scores]


class Gain(NamedTuple):
    mean: float
    noise: float

    @property
    def is_clear(self) -> bool:
        return self.mean > self.noise


def mean_of(scores: Scores, metric: str) -> float:
    return summarize(scores)[metric]


def merit(scores: Scores, metric: str) -> float:
    """The mean over domains, with the sign that makes higher better."""
    return metric_named(metric).sign * mean_of(scores, metric) if defined(scores, metric) else -math.inf


def gain(costlier: Candidate, cheaper: Candidate, scores_of: ScoresOf, metric: str) -> Gain:
    """The noise is the standard error between domains, or that from their rows if it is larger.

    Fine-tuning must clear the latter twice: it is tried in many ways, and varies by itself from seed to seed.
    """
    new, old = (defined(scores_of(each), metric) for each in (costlier, cheaper))
    if not (domains := sorted(new.keys() & old.keys())):
        return Gain(math.inf if new else 0.0, 0.0)
    sign = metric_named(metric).sign
    gains = [sign * (new[name][metric] - old[name][metric]) for name in domains]
    between = stdev(gains) / math.sqrt(len(gains)) if len(gains) > 1 else 0.0
    within = math.sqrt(sum(fmean(standard_error(each[name], metric) ** 2 for each in (new, old)) for name in domains))
    return Gain(fmean(gains), max(between, (1 if costlier.is_probe else 2) * within / len(domains)))


def best(candidates: Sequence[Candidate], scores_of: ScoresOf, metric: str) -> Candidate:
    return max(candidates, key=lambda each: merit(scores_of(each), metric))


def projected(scores: Scores, metric: str, growth: float) -> Scores:
    """What to expect of training that is `growth` times as long. It serves the choice, and is never reported."""
    ideal, result = 0 if metric_named(metric).lower_is_better else 1, {}
    for name, values in scores.items():
        result[name] = own = copy.copy(values)
        own[metric] = ideal + (values.get(metric, math.nan) - ideal) * growth**-ERROR_DECAY
    return scores if growth == 1 else result


def choose(
    candidates: Sequence[Candidate],
    scores_of: ScoresOf,
    metric: str,
    row_seconds: Callable[[Candidate], float],
    prefers_training: bool = False,
) -> Candidate:
    """The fastest to serve that no other clearly beats. Of those that are as fast, the first in the ladder, or the
    small model if it `prefers_training`.

    One takes part only if these scores lead to its parent, so that a choice without some domain owes nothing to it.
    """

    def slower(first: Candidate, second: Candidate) -> int:
        own, other = row_seconds(first), row_seconds(second)
        return (own > NOTICEABLY_SLOWER * other) - (other > NOTICEABLY_SLOWER * own)

    def cheapest_unbeaten(pool: list[Candidate]) -> list[Candidate]:
        pool = sorted(pool, key=cmp_to_key(slower))
        return [
            own
            for place, own in enumerate(pool)
            if not any(gain(other, own, scores_of, metric).is_clear for other in pool[place + 1 :])
        ][:1]

    # The probes of one model cost the same, so the best stands for them all.
    models = dict.fromkeys(each.model for each in candidates if each.is_probe)
    probes = [best([c for c in candidates if c.is_probe and c.model == model], scores_of, metric) for model in models]
    probe = cheapest_unbeaten(probes)
    tuned = [each for each in candidates if probe and each.parent == probe[0].name]
    finished = [each for each in candidates if tuned and each.parent == best(tuned, scores_of, metric).name]
    small = cheapest_unbeaten([each for each in candidates if each.is_timed])
    return cheapest_unbeaten([*(small + probe if prefers_training else probe + small), *tuned, *finished])[0]
