"""Trying the candidates, cheapest first, while enough time is left for the refit."""

import math
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cache

from ...common.formatting import duration
from ...errors import require
from ...metrics.summaries import Scores
from ...metrics.table import metric_named
from ...results.estimate import Estimate, defined, make_estimate
from ..sweeps.jobs import Job
from .choice import best, choose, mean_of
from .clock import OutOfTime
from .ladder import Candidate
from .planning import Planner
from .problem import Fold, joined
from .runs import FAILURES, Deadline, Runs, scores_of, seconds_of

MARGIN = 1.15
"""On the forecast of a refit."""
MORE_ROWS_SHARE = 0.25
"""Of the time, the most that is kept back so that the refit gets more rows than the comparison."""
EXTRACTION_STEPS = 60
"""To a time limit. Each is saved, and the clock is read after it."""
MOST_PER_STEP = 8192
PROCESS_START_SECONDS = 15


class Search:
    def __init__(self, planner: Planner, runs: Runs, save: Callable[[], None]) -> None:
        """`save` stores the state, and is called after each piece of work."""
        self.planner, self.runs, self._save = planner, runs, save
        self.problem, self.clock, self.state = planner.problem, planner.clock, planner.state
        self.board: list[Candidate] = []
        self.missed: list[Candidate] = []
        self._job_scores = cache(scores_of)

    # What is known so far

    def _jobs(self, candidate: Candidate, folds: Iterable[Fold]) -> dict[Fold, Job]:
        return {fold: self.runs.fold(candidate, self.state.rows, fold) for fold in folds}

    def _waiting(self, candidate: Candidate, folds: Iterable[Fold]) -> list[Fold]:
        return [fold for fold, job in self._jobs(candidate, folds).items() if not job.finished]

    def _scores_in(self, candidate: Candidate, folds: Iterable[Fold]) -> Scores:
        jobs = self._jobs(candidate, folds).values()
        return {name: values for job in jobs for name, values in self._job_scores(job.folder).items()}

    def scores(self, candidate: Candidate) -> Scores:
        return self._scores_in(candidate, self.problem.choosing_folds)

    def seconds(self, candidate: Candidate) -> float:
        return sum(map(seconds_of, self._jobs(candidate, self.problem.choosing_folds).values()))

    @property
    def chosen(self) -> Candidate:
        return choose(self.board, self.scores, self.problem.metric)

    def estimate(self) -> Estimate:
        problem, chosen = self.problem, self.chosen
        if len(problem.order) == 1 or self._waiting(chosen, problem.folds):
            return make_estimate(self.scores(chosen), problem.metric, left_out=False, nested=False)
        nested = problem.chooses_by_leaving_out and (
            len(self.board) == 1 or not any(self._waiting(each, problem.inner_folds) for each in self.board)
        )
        scores: Scores = {}
        for fold in problem.folds:
            scores |= self._scores_in(self._chosen_without(fold) if nested and self.board[1:] else chosen, [fold])
        return make_estimate(scores, problem.metric, left_out=True, nested=nested)

    def _chosen_without(self, fold: Fold) -> Candidate:
        inner = [joined(fold, other) for other in self.problem.folds if other != fold]

        def scores(candidate: Candidate) -> Scores:
            return {name: values for name, values in self._scores_in(candidate, inner).items() if name not in fold}

        return choose(self.board, scores, self.problem.metric)

    # The time

    def _forecast(self, candidate: Candidate, folds: Iterable[Fold]) -> float:
        waiting = self._waiting(candidate, folds)
        seconds = self.planner.seconds(candidate, self.state.rows, waiting)
        if waiting and self._runs_side_by_side(candidate):
            return math.ceil(len(waiting) / len(self.runs.slots)) * (seconds / len(waiting) + PROCESS_START_SECONDS)
        return seconds

    def _runs_side_by_side(self, candidate: Candidate) -> bool:
        return len(self.runs.slots) > 1 and not candidate.is_probe and not candidate.fields.get("use_cpu")

    def _refit_seconds(self, candidate: Candidate, rows: int) -> float:
        two_domains = self._forecast(candidate, self.problem.folds) if len(self.problem.order) == 2 else 0
        return MARGIN * (self.planner.seconds(candidate, rows, [()]) + two_domains)

    def _reserve(self, candidate: Candidate) -> float:
        """What must be left after a candidate's runs, whether it wins or not."""
        return max(self._refit_seconds(each, self.state.rows) for each in (candidate, self.chosen))

    def _for_more_rows(self, candidate: Candidate) -> float:
        unused = self.problem.rows(self.problem.largest) - self.problem.rows(self.state.rows)
        return min(MARGIN * self.planner.costs.extraction(candidate.model, unused), MORE_ROWS_SHARE * self.clock.limit)

    # The work

    def _run(self, candidate: Candidate, folds: Iterable[Fold], reserve: float) -> None:
        jobs = self._jobs(candidate, self._waiting(candidate, folds))
        if jobs and self._runs_side_by_side(candidate):
            self.runs.run_on_each_gpu(list(jobs.values()), reserve)
            self._save()
            return
        for number, (fold, job) in enumerate(jobs.items(), start=1):
            if self._forecast(candidate, jobs) > self.clock.left - reserve:
                raise OutOfTime
            self.clock.show(candidate.name)
            self.runs.run_here(job, Deadline(self.clock, reserve, len(jobs) - number))
            self.planner.costs.learn(candidate, *self.problem.shape(self.state.rows, fold), seconds_of(job))
            self._save()

    def _try(self, candidate: Candidate) -> None:
        """The first candidate runs whatever the time, or there would be no model."""
        folds, metric = self.problem.choosing_folds, self.problem.metric
        reserve = self._reserve(candidate) if self.board else -math.inf
        room = self.clock.left - reserve - (0 if candidate.is_probe else self._for_more_rows(candidate))
        try:
            if self._waiting(candidate, folds) and self._forecast(candidate, folds) > room:
                raise OutOfTime
            self._run(candidate, folds, reserve)
            require(defined(self.scores(candidate), metric), f"{metric} is undefined in every domain. Choose another.")
        except OutOfTime:
            needs = self._forecast(candidate, folds) + self._refit_seconds(candidate, self.state.rows)
            self.planner.not_tried[candidate.name] = (
                f"It was not reached in the time, and needs about {duration(needs)}."
            )
            self.missed.append(candidate)
        except FAILURES as error:
            self.give_up(candidate, error)
        else:
            self.board.append(candidate)
            self.state.has_tuned |= not candidate.is_probe
            self.clock.say(
                f"{candidate.name}: {metric} {metric_named(metric).show(mean_of(self.scores(candidate), metric))}"
            )

    def give_up(self, candidate: Candidate, error: Exception) -> None:
        self.board = [each for each in self.board if each.name != candidate.name]
        self.planner.not_tried[candidate.name] = f"It failed. {error}"
        self.clock.say(f"{candidate.name} failed. {error}")

    def require_a_candidate(self) -> None:
        causes = " ".join(dict.fromkeys(self.planner.not_tried.values()))
        require(any(each.is_probe for each in self.board), f"No candidate could be trained. {causes}")

    def _extract(self, model: str, start: int, stop: int, reserve_at: Callable[[int], float]) -> int:
        """Fill the cache as a sample grows from `start` to `stop` of each domain. Returns how far the time allowed."""
        problem, clock, backbone = self.problem, self.clock, None
        per_row = self.planner.costs.extraction(model, 1)
        while start < stop:
            growing = sum(len(rows) > start for rows in problem.order.values())
            step = clock.limit / EXTRACTION_STEPS / (per_row * growing)
            end = min(stop, max(self.planner.fewest, start + max(1, min(int(step), MOST_PER_STEP // growing))))
            rows = problem.sample(start, end)
            if start >= self.planner.fewest and per_row * len(rows) + reserve_at(end) > clock.left:
                break
            clock.show(f"features of {self.planner.ladder.label(model)}, {problem.rows(end):,} rows")
            backbone = backbone or self.planner.backbone(model)
            backbone.extract(rows)
            start = end
            self._save()
        return start

    def try_probes(self, model: str) -> None:
        probes, state, folds = self.planner.probes_of(model), self.state, self.problem.choosing_folds
        if all(self._waiting(probe, folds) == folds for probe in probes):

            def reserve_at(rows: int) -> float:
                return self.planner.seconds(probes[0], rows, folds) + self._refit_seconds(probes[0], rows)

            try:
                reached = self._extract(model, 0, state.rows, reserve_at)
            except FAILURES as error:
                self.planner.not_tried[self.planner.ladder.label(model)] = f"It failed. {error}"
                return
            if reached < state.rows and self.board:
                self.planner.not_tried[self.planner.ladder.label(model)] = "The time ran out on its features."
                return
            state.rows = reached
        for probe in probes:
            self._try(probe)

    def try_tuning(self) -> None:
        ladder, metric = self.planner.ladder, self.problem.metric
        probe = self.chosen
        for candidate in ladder.tuning_from(probe, self.planner.costs.speeds[probe.model].blocks):
            self._try(self.planner.completed(candidate))
        if tuned := [each for each in self.board if not each.is_probe]:
            for candidate in ladder.finishing_of(best(tuned, self.scores, metric)):
                self._try(candidate)

    def repeat_the_choice(self) -> None:
        """Make the runs from which the choice can be made without each domain, if all of them fit into the time."""
        if not (self.problem.chooses_by_leaving_out and self.board[1:]):
            return
        folds, reserve = self.problem.inner_folds, self._reserve(self.chosen)
        if 0 < sum(self._forecast(each, folds) for each in self.board) <= self.clock.left - reserve:
            self.clock.say("Repeating the choice without each domain.")
            with suppress(OutOfTime, *FAILURES):
                for candidate in self.board:
                    self._run(candidate, folds, reserve)

    def score_two_domains(self) -> None:
        """Two are too few to choose by, but each can still be scored by a run on the other."""
        if len(self.problem.order) == 2:
            with suppress(OutOfTime, *FAILURES):
                self._run(self.chosen, self.problem.folds, self.planner.seconds(self.chosen, self.state.rows, [()]))

    def rows_for_refit(self) -> int:
        """As many as the time left allows."""
        chosen = self.chosen
        start = max(self.state.rows, self.state.refitted.get(chosen.name, 0))
        load = self.planner.costs.speeds[chosen.model].load
        return self._extract(
            chosen.model, start, self.problem.largest, lambda rows: load + self._refit_seconds(chosen, rows)
        )
