"""What a fit's finished runs show: each candidate's scores, the choice, and the estimate."""

import copy
import math
from collections.abc import Iterable
from functools import cache
from pathlib import Path
from statistics import fmean

import numpy as np

from ...metrics.summaries import Scores
from ...results.estimate import MUCH_LONGER, Estimate, defined, make_estimate
from ...results.kept_outputs import HELD_OUT_OUTPUTS, OutputsByDomain, read_group_ids, read_outputs
from ..sweeps.jobs import Job
from .choice import ScoresOf, choose, projected
from .ladder import Candidate
from .planning import Planner
from .problem import Fold, joined
from .runs import Runs, adapted_of, scores_of, seconds_of


class Board:
    def __init__(self, planner: Planner, runs: Runs) -> None:
        self._planner, self._runs, self._problem = planner, runs, planner.problem
        self.entries: list[Candidate] = []
        self.has_dropped = False
        """Whether a candidate has lost before all its runs were made."""
        self._job_scores, self._job_adapted = cache(scores_of), cache(adapted_of)

    def jobs(self, candidate: Candidate, folds: Iterable[Fold]) -> dict[Fold, Job]:
        return {fold: self._runs.fold(candidate, *self._planner.samples(candidate, fold), fold) for fold in folds}

    def waiting(self, candidate: Candidate, folds: Iterable[Fold]) -> list[Fold]:
        return [fold for fold, job in self.jobs(candidate, folds).items() if not job.finished]

    def _scores_in(self, candidate: Candidate, folds: Iterable[Fold]) -> Scores:
        jobs = [job for job in self.jobs(candidate, folds).values() if job.finished]
        return {name: values for job in jobs for name, values in self._job_scores(job.folder).items()}

    def scores(self, candidate: Candidate) -> Scores:
        return self._scores_in(candidate, self._problem.choosing_folds)

    def seconds(self, candidate: Candidate) -> float:
        return sum(map(seconds_of, self.jobs(candidate, self._problem.choosing_folds).values()))

    def growth(self, candidate: Candidate) -> float:
        """How many times as long as its compared runs a candidate's final training would be."""
        return self._planner.state.growth if candidate.is_timed else 1.0

    def is_brief(self, candidate: Candidate) -> bool:
        """Such a one wins no tie, however fast it is to serve."""
        return candidate.is_timed and self._planner.state.is_brief

    def projected_scores(self, candidate: Candidate) -> Scores:
        return self._projected(candidate, self._problem.choosing_folds)

    def _projected(self, candidate: Candidate, folds: list[Fold]) -> Scores:
        """A site may or may not be adapted to, so a model that can be counts midway between its two scores."""
        metric, scores = self._problem.metric, self._scores_in(candidate, folds)
        for name, (_, adapted) in self.adapted(candidate, folds).items():
            if (after := adapted.get(metric)) is not None:
                scores[name] = own = copy.copy(scores[name])
                own[metric] = (own[metric] + after) / 2
        return projected(scores, metric, self.growth(candidate))

    def adapted(self, candidate: Candidate, folds: Iterable[Fold]) -> dict[str, tuple[str, dict[str, float | None]]]:
        jobs = [job for job in self.jobs(candidate, folds).values() if job.finished]
        return {name: own for job in jobs for name, own in self._job_adapted(job.folder).items()}

    @property
    def chosen(self) -> Candidate:
        return self._choose(self.projected_scores)

    def _choose(self, scores: ScoresOf) -> Candidate:
        """Short runs cannot show what long training gains, so they do not have to."""

        def cost(candidate: Candidate) -> float:
            return math.inf if self.is_brief(candidate) else self._planner.row_seconds(candidate)

        return choose(self.entries, scores, self._problem.metric, cost, self._planner.state.growth > MUCH_LONGER)

    def _chosen_without(self, fold: Fold) -> Candidate:
        problem = self._problem
        inner = [joined(fold, other) for other in problem.folds if other != fold]

        def scores(candidate: Candidate) -> Scores:
            return {name: values for name, values in self._projected(candidate, inner).items() if name not in fold}

        return self._choose(scores)

    def _choices(self) -> dict[Fold, Candidate] | None:
        """The choice without each fold, if the runs for it have been made."""
        problem, inner = self._problem, self._problem.inner_folds
        if len(self.entries) == 1:
            is_only = problem.chooses_by_leaving_out and not self.has_dropped
            return dict.fromkeys(problem.folds, self.entries[0]) if is_only else None
        if not inner or any(self.waiting(each, inner) for each in self.entries):
            return None
        return {fold: self._chosen_without(fold) for fold in problem.folds}

    def estimate(self) -> Estimate:
        """The chosen candidate's own scores, with the correction for having chosen it."""
        problem, left_out, scores = self._problem, self._was_left_out(), self.estimated_scores()
        choices = self._choices() if left_out else None
        estimate = make_estimate(scores, problem.metric, left_out=left_out, nested=choices is not None)
        if choices is None:
            return estimate | {"chosen_by_domain": None, "nested_mean": None}
        nested = {name: each for fold, own in choices.items() for name, each in self._scores_in(own, [fold]).items()}
        return estimate | {
            "chosen_by_domain": {name: own.name for fold, own in choices.items() for name in fold},
            "nested_mean": fmean(each[problem.metric] for each in defined(nested, problem.metric).values()),
        }

    def left_out_outputs(self, candidate: Candidate, file: str = HELD_OUT_OUTPUTS) -> OutputsByDomain:
        """Empty unless every source domain has them. Runs of an earlier release kept none."""
        return {name: each for path in self._output_files(candidate, file) for name, each in read_outputs(path).items()}

    def left_out_groups(self, candidate: Candidate) -> dict[str, np.ndarray]:
        return {name: each for path in self._output_files(candidate) for name, each in read_group_ids(path).items()}

    def _output_files(self, candidate: Candidate, file: str = HELD_OUT_OUTPUTS) -> list[Path]:
        folds = self._problem.folds if len(self._problem.order) > 1 else []
        paths = [job.folder / file for job in self.jobs(candidate, folds).values()]
        return paths if all(path.is_file() for path in paths) else []

    def estimated_scores(self) -> Scores:
        """The chosen candidate's, in every left-out domain if it has them."""
        return self._scores_in(self.chosen, self._problem.folds) if self._was_left_out() else self.scores(self.chosen)

    def _was_left_out(self) -> bool:
        return len(self._problem.order) > 1 and not self.waiting(self.chosen, self._problem.folds)
