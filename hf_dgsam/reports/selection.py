"""DomainBed's three rules for choosing a trial and a checkpoint. They read result files, and never train."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from ..errors import require
from .criterion import Criterion

SELECTION_RULES = {
    "validation": "chosen on source-domain validation",
    "leave_one_out": "chosen by leave-one-domain-out validation",
    "oracle": "ORACLE: chosen on the held-out domain itself, so not a generalization result",
}

Checkpoint = dict[str, Any]


@dataclass(frozen=True)
class Candidate:
    """One run as selection sees it: either its live checkpoints or its finished model."""

    trial: str
    seed: int
    held_out: tuple[str, ...]
    sources: tuple[str, ...]
    checkpoints: list[Checkpoint]
    seconds_per_update: float | None
    criterion: Criterion


Choice = tuple[Candidate, Checkpoint]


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


def _best(choices: list[Choice], score: Callable[[Candidate, Checkpoint], float | None]) -> Choice | None:
    scores = [score(*choice) for choice in choices]
    if None in scores:
        return None
    best = choices[max(range(len(choices)), key=lambda place: scores[place] or 0.0)]  # ties go to the earliest
    return best if best[1].get("test") else None


def _cross_validation(runs: list[Candidate], run: Candidate, checkpoint: Checkpoint) -> float | None:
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
