"""Trying the candidates, while enough time is left for the final training."""

import math
from collections.abc import Callable, Iterable
from contextlib import suppress

from ...common.formatting import duration
from ...errors import require
from ...metrics.table import metric_named
from ...results.estimate import defined
from .board import Board
from .choice import best, choose, gain, mean_of
from .clock import OutOfTime
from .ladder import Candidate
from .planning import Planner
from .problem import FEWEST_ROWS, USEFUL_ROWS, Fold
from .runs import FAILURES, Deadline, Runs, seconds_of

MARGIN = 1.15
"""On the forecast of a refit."""
MORE_ROWS_SHARE = 0.25
"""Of the time, the most that is kept back so that the refit gets more rows than the comparison."""
LEAST_REFIT_SHARE = 0.04
EXTRACTION_STEPS = 60
"""To a time limit. Each is saved, and the clock is read after it."""
MOST_PER_STEP = 8192
PROCESS_START_SECONDS = 15
FAR_BEHIND = 3
"""Times the noise."""


class Lost(Exception):
    """A candidate is so far behind that its other runs would change nothing."""


class Search:
    def __init__(self, planner: Planner, runs: Runs, save: Callable[[], None]) -> None:
        """`save` stores the state, and is called after each piece of work."""
        self.planner, self.runs, self._save = planner, runs, save
        self.problem, self.clock, self.state = planner.problem, planner.clock, planner.state
        self.board = Board(planner, runs)
        self.missed: list[Candidate] = []
        self._untried_small = planner.small and planner.timed.trial(planner.small)

    # The time

    def _forecast(self, candidate: Candidate, folds: Iterable[Fold]) -> float:
        waiting = self.board.waiting(candidate, folds)
        seconds = self.planner.seconds(candidate, self.state.rows, waiting)
        if waiting and self._runs_side_by_side(candidate):
            return math.ceil(len(waiting) / len(self.runs.slots)) * (seconds / len(waiting) + PROCESS_START_SECONDS)
        return seconds

    def _runs_side_by_side(self, candidate: Candidate) -> bool:
        return len(self.runs.slots) > 1 and not candidate.is_probe and not candidate.fields.get("use_cpu")

    def _final_seconds(self, candidate: Candidate, rows: int) -> float:
        """All that remains to be done once a candidate is chosen."""
        planner = self.planner
        two_domains = self._forecast(candidate, self.problem.folds) if len(self.problem.order) == 2 else 0
        training = self.state.final_seconds if candidate.is_timed else MARGIN * planner.seconds(candidate, rows, [()])
        return training + MARGIN * two_domains + planner.final_scoring(candidate)

    def _reserve(self, candidate: Candidate) -> float:
        """What must be left after a candidate's runs, whether it wins or not."""
        small = self._untried_small
        rivals = filter(None, (candidate, self.board.chosen, small))
        coming = self._forecast(small, self.problem.choosing_folds) if small else 0
        return coming + max(self._final_seconds(each, self.state.rows) for each in rivals)

    def _for_a_better_final(self, candidate: Candidate) -> float:
        """What the final training could use beyond its reserve: for more rows, or for more updates."""
        if candidate.is_timed:
            timed = self.planner.timed
            return max(
                0.0, timed.paces[candidate.name].update * timed.most_updates(candidate) - self.state.final_seconds
            )
        unused = self.problem.rows(self.problem.largest) - self.problem.rows(self.state.rows)
        return min(MARGIN * self.planner.costs.extraction(candidate.model, unused), MORE_ROWS_SHARE * self.clock.limit)

    # The work

    def _run(self, candidate: Candidate, folds: Iterable[Fold], reserve: float, may_lose: bool = False) -> None:
        jobs = self.board.jobs(candidate, self.board.waiting(candidate, folds))
        if jobs and self._runs_side_by_side(candidate):
            self.runs.run_on_each_gpu(list(jobs.values()), reserve)
            self._save()
            return
        for number, (fold, job) in enumerate(jobs.items(), start=1):
            if may_lose:
                self._require_a_chance(candidate)
            if self._forecast(candidate, jobs) > self.clock.left - reserve:
                raise OutOfTime
            self.clock.show(candidate.name)
            self.runs.run_here(job, deadline := Deadline(self.clock, reserve, len(jobs) - number))
            if not candidate.is_timed:
                self.planner.costs.learn(candidate, *self.problem.shape(self.state.rows, fold), seconds_of(job))
            elif deadline.pace:
                timed, rows = self.planner.timed, self.problem.rows(self.state.scored, fold or None)
                rows_run = timed.scoring(candidate, rows) / timed.paces[candidate.name].row
                timed.learn(candidate, deadline.pace, (self.clock.spent - deadline.ends[-1]) / rows_run)
            self._save()

    def _require_a_chance(self, candidate: Candidate) -> None:
        board, metric, leader = self.board, self.problem.metric, self.board.chosen
        scored = min(self.planner.samples(each, ())[1] for each in (leader, candidate))
        if self.problem.rows(scored) < USEFUL_ROWS[0]:
            return
        behind = gain(leader, candidate, board.projected_scores, metric)
        if defined(scores := board.scores(candidate), metric) and behind.mean > FAR_BEHIND * behind.noise > 0:
            score = metric_named(metric).show(mean_of(scores, metric))
            raise Lost(f"It was dropped early: its {metric} of {score} was far behind that of {leader.name}.")

    def _try(self, candidate: Candidate) -> None:
        """The first candidate runs whatever the time, or there would be no model. So does the small model."""
        folds, metric, board = self.problem.choosing_folds, self.problem.metric, self.board
        reserve = self._reserve(candidate) if board.entries and candidate.stage != "training" else -math.inf
        room = self.clock.left - reserve - (self._for_a_better_final(candidate) if candidate.is_tuned else 0)
        try:
            if board.waiting(candidate, folds) and self._forecast(candidate, folds) > room:
                raise OutOfTime
            self._run(candidate, folds, reserve, may_lose=bool(board.entries) and not candidate.is_probe)
            require(defined(board.scores(candidate), metric), f"{metric} is undefined in every domain. Choose another.")
        except OutOfTime:
            self._miss(candidate, self._forecast(candidate, folds))
        except Lost as cause:
            self.planner.not_tried[candidate.name] = str(cause)
            self.missed.append(candidate)
            board.has_dropped = True
            self.clock.say(f"{candidate.name}: {cause}")
        except FAILURES as error:
            self.give_up(candidate, error)
        else:
            board.entries.append(candidate)
            self.state.has_tuned |= candidate.is_tuned
            self.clock.say(
                f"{candidate.name}: {metric} {metric_named(metric).show(mean_of(board.scores(candidate), metric))}"
            )

    def _miss(self, candidate: Candidate, seconds: float) -> None:
        needs = duration(seconds + (0 if candidate.is_timed else self._final_seconds(candidate, self.state.rows)))
        self.planner.not_tried[candidate.name] = f"It was not reached in the time, and needs about {needs}."
        self.missed.append(candidate)

    def give_up(self, candidate: Candidate, error: Exception) -> None:
        self.board.entries = [each for each in self.board.entries if each.name != candidate.name]
        self.planner.not_tried[candidate.name] = f"It failed. {error}"
        self.clock.say(f"{candidate.name} failed. {error}")

    def require_a_candidate(self) -> None:
        causes = " ".join(dict.fromkeys(self.planner.not_tried.values()))
        require(any(not each.is_tuned for each in self.board.entries), f"No candidate could be trained. {causes}")

    def _extract(self, model: str, start: int, stop: int, reserve_at: Callable[[int], float]) -> int:
        """Fill the cache as a sample grows from `start` to `stop` of each domain. Returns how far the time allowed."""
        problem, clock, backbone = self.problem, self.clock, None
        per_row, fewest = self.planner.costs.extraction(model, 1), problem.size_with(FEWEST_ROWS)
        while start < stop:
            growing = sum(len(rows) > start for rows in problem.order.values())
            step = clock.limit / EXTRACTION_STEPS / (per_row * growing)
            end = min(stop, max(fewest, start + max(1, min(int(step), MOST_PER_STEP // growing))))
            rows = problem.sample(start, end)
            if start >= fewest and per_row * len(rows) + reserve_at(end) > clock.left:
                break
            clock.show(f"features of {self.planner.ladder.label(model)}, {problem.rows(end):,} rows")
            backbone = backbone or self.planner.backbone(model)
            backbone.extract(rows)
            start = end
            self._save()
        return start

    def try_probes(self, model: str) -> None:
        probes, state, folds = self.planner.probes_of(model), self.state, self.problem.choosing_folds
        if all(self.board.waiting(probe, folds) == folds for probe in probes):

            def reserve_at(rows: int) -> float:
                return self.planner.seconds(probes[0], rows, folds) + self._final_seconds(probes[0], rows)

            try:
                reached = self._extract(model, 0, state.rows, reserve_at)
            except FAILURES as error:
                self.planner.not_tried[self.planner.ladder.label(model)] = f"It failed. {error}"
                return
            if reached < state.rows and self.board.entries:
                self.planner.not_tried[self.planner.ladder.label(model)] = "The time ran out on its features."
                return
            state.rows = reached
        for probe in probes:
            self._try(probe)

    def try_the_small_model(self) -> None:
        planner, self._untried_small = self.planner, None
        if planner.small is None:
            return
        self._try(small := planner.timed.trial(planner.small))
        for variation in planner.ladder.variations_of(planner.small) if small in self.board.entries else ():
            variation, seconds = planner.completed(variation), self.board.seconds(small)
            if variation.fields == planner.small.fields:  # the user's fields have undone it
                continue
            if variation.name not in self.state.updates and seconds > self.clock.left - self._reserve(small):
                self._miss(variation, seconds)
                continue
            try:
                planner.timed.time(variation)
            except FAILURES as error:
                self.give_up(variation, error)
            else:
                self._try(planner.timed.trial(variation))

    def try_tuning(self) -> None:
        ladder, metric, board = self.planner.ladder, self.problem.metric, self.board
        if not (probes := [each for each in board.entries if each.is_probe]):
            return
        probe = choose(probes, board.scores, metric, self.planner.row_seconds)
        for candidate in ladder.tuning_from(probe, self.planner.costs.speeds[probe.model].blocks):
            self._try(self.planner.completed(candidate))
        if tuned := [each for each in board.entries if each.is_tuned]:
            for candidate in ladder.finishing_of(best(tuned, board.scores, metric)):
                self._try(candidate)

    def repeat_the_choice(self) -> None:
        """With time to spare, make the runs from which the choice can be made without each domain."""
        entries, folds, chosen = self.board.entries, self.problem.inner_folds, self.board.chosen
        if not (self.problem.chooses_by_leaving_out and entries[1:]):
            return
        reserve = self._reserve(chosen) + self._for_a_better_final(chosen)
        if 0 < sum(self._forecast(each, folds) for each in entries) <= self.clock.left - reserve:
            self.clock.say("Repeating the choice without each domain.")
            with suppress(OutOfTime, *FAILURES):
                for candidate in entries:
                    self._run(candidate, folds, reserve)

    def score_two_domains(self) -> None:
        """Two are too few to choose by, but each can still be scored by a run on the other."""
        if len(self.problem.order) == 2:
            chosen = self.board.chosen
            with suppress(OutOfTime, *FAILURES):
                self._run(chosen, self.problem.folds, self.planner.seconds(chosen, self.state.rows, [()]))

    def rows_for_refit(self, chosen: Candidate) -> int:
        """As many as the time left allows. If scoring will use that up, the first few seconds still gain much."""
        start = max(self.state.rows, self.state.refitted.get(chosen.name, 0))
        load = self.planner.costs.speeds[chosen.model].load
        most = self.clock.left - LEAST_REFIT_SHARE * self.clock.limit
        return self._extract(
            chosen.model, start, self.problem.largest, lambda rows: min(most, load + self._final_seconds(chosen, rows))
        )
