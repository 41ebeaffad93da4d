"""Dividing a fit's time among its runs. It is given a clock and a function that makes runs, and knows no model.

A recipe gets a run for each fold and one on all sites, of equal length. So the folds speak for the delivered model.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Literal, NamedTuple

from ..common.types import Fields
from ..metrics.summaries import Scores
from ..reports.estimate import COMPARABLE_LENGTH, lead_over, make_estimate
from .clock import Clock
from .problem import Fold, Predicted

FEWEST_UPDATES, AMPLE_UPDATES = 100, 750
"""Of a run that has learnt something, and of one beyond which time is better spent on more folds or a larger model."""
FAR_BEHIND = 3
"""Times the noise."""
LONGEST_FINAL = 1.25
"""Times the folds' length."""

Outcome = Literal["finished", "behind", "slowed"]
Round = list[Fold | None]
"""Runs that go side by side. None is the one on all sites."""


class Costs(NamedTuple):
    """Seconds for an update, and for all the rest of a fold's run and of the final one."""

    update: float
    fold: float
    final: float

    def of(self, rounds: Sequence[Round], updates: float) -> float:
        return sum(self.fold for each in rounds if each != [None]) + self.final + len(rounds) * updates * self.update

    def updates_within(self, seconds: float, rounds: Sequence[Round]) -> float:
        return (seconds - self.of(rounds, 0)) / (max(1, len(rounds)) * self.update)


@dataclass
class Contender:
    name: str
    fields: Fields
    costs: Costs
    rows_per_second: float = 0.0
    scores: Scores = field(default_factory=dict)
    """At the sites that have been left out so far, as are the next three."""
    predicted: Predicted = field(default_factory=dict)
    adapted: dict[str, tuple[str, float | None]] = field(default_factory=dict)
    """What `adapt` without labels did, and the score after it."""
    predicted_if_adapted: Predicted = field(default_factory=dict)
    splits: list[Fields] = field(default_factory=list)
    updates: list[int] = field(default_factory=list)
    """Like `splits`, of each run."""
    seconds: float = 0.0

    @property
    def is_probe(self) -> bool:
        return self.fields.get("trainable") == "none"

    def merits(self, metric: str) -> dict[str, float]:
        """A site may or may not be adapted to, so a model that can be counts midway between its two scores."""
        after = {site: score for site, (_, score) in self.adapted.items() if score is not None}
        return {site: (own[metric] + after.get(site, own[metric])) / 2 for site, own in self.scores.items()}

    def lead_over(self, other: "Contender", metric: str) -> tuple[float, float]:
        """And its noise."""
        own = make_estimate(self.scores, metric, left_out=False) | {"domains": self.merits(metric)}
        return lead_over(own, other.merits(metric))


Advance = Callable[[Contender, Round, float], None]
"""Makes a round's runs, which train for at most so many seconds. It adds their outcome, and corrects the costs."""


def in_rounds(folds: Sequence[Fold], workers: int) -> list[Round]:
    runs: Round = [*folds, None]
    return [runs[start : start + workers] for start in range(0, len(runs), workers)]


def choose_fold_count(counts: range, length_with: Callable[[int], float], full_length: int) -> int:
    """The most folds that leave runs ample length, or else the fewest. 0 if even those would be too short."""
    if ample := [count for count in counts if length_with(count) >= min(AMPLE_UPDATES, full_length)]:
        return ample[-1]
    best = max(counts, key=lambda count: (round(length_with(count)), count))  # on many devices, more may cost nothing
    return best if length_with(best) >= min(FEWEST_UPDATES, full_length) else 0


def run_rounds(
    contender: Contender,
    rounds: list[Round],
    clock: Clock,
    advance: Advance,
    has_finished: Callable[[Contender, Round], bool],
    rival: Contender | None,
    metric: str,
) -> Outcome:
    """Make all the runs but a last one on all sites alone, each in an equal share of the time."""
    for number, runs in enumerate(each for each in rounds if each != [None]):
        updates = contender.costs.updates_within(clock.left, rounds[number:])
        if contender.updates:
            if rival is not None and (found := rival.lead_over(contender, metric))[0] > FAR_BEHIND * found[1] > 0:
                return "behind"
            to_come = [updates] * sum(each is not None for later in rounds[number:] for each in later)
            are_too_short = updates * COMPARABLE_LENGTH < fmean([*contender.updates, *to_come])
            if are_too_short and not has_finished(contender, runs):
                return "slowed"
        advance(contender, runs, max(updates, 1) * contender.costs.update)
    return "finished"


def final_length(contender: Contender, clock: Clock, most: int) -> tuple[int, float]:
    """The most updates of the run on all sites, and its seconds of training. To equal the folds, it may end late."""
    costs = contender.costs
    seconds = max(clock.left - costs.final, costs.update)
    if not contender.updates:
        return most, seconds
    folds = fmean(contender.updates)
    return min(most, round(LONGEST_FINAL * folds)), max(seconds, min(folds * costs.update, seconds + clock.grace))
