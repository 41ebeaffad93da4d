"""The scheduler, on a simulated clock and with no model."""

from datetime import timedelta
from statistics import fmean

import pytest

from hf_dgsam.errors import UsageError
from hf_dgsam.fitting import schedule
from hf_dgsam.fitting.schedule import Contender, Costs, choose_fold_count, final_length, in_rounds, run_rounds
from hf_dgsam.metrics.details import restored_scores

FOLDS, COSTS, LIMIT = [("a",), ("b",), ("c",), ("d",)], Costs(update=0.2, fold=8, final=15), 600


class Machine:
    """A run's score follows from its updates. Finished runs are kept, as on a disk."""

    def __init__(self, slowdown=lambda now: 1, curve=lambda updates: 0.8, kill_at=None):
        self.now, self.slowdown, self.curve, self.kill_at, self.finished, self.started = (
            1.0,
            slowdown,
            curve,
            kill_at,
            {},
            0,
        )

    def clock(self, spent=0):
        (own := schedule.Clock(LIMIT, None, True, lambda: self.now)).charge(spent)
        return own

    def train(self, most, seconds, overhead):
        updates, end = 0, self.now + seconds
        while updates < most and self.now < end:
            self.now, updates = self.now + COSTS.update * self.slowdown(self.now), updates + 1
        self.now += overhead * self.slowdown(self.now)
        return updates

    def advance(self, contender, runs, seconds):
        if runs[0] not in self.finished:
            self.started += 1
            if self.started == self.kill_at:
                raise KeyboardInterrupt
            self.finished |= dict.fromkeys(runs, self.train(10**6, seconds, COSTS.fold))
        contender.costs = Costs(*(each * self.slowdown(self.now) for each in COSTS))
        for (site,) in filter(None, runs):
            contender.updates.append(self.finished[site,])
            contender.scores[site] = restored_scores({"accuracy": self.curve(contender.updates[-1])}, {"rows": 300})

    def fit(self, rival=None, spent=0):
        """The outcome, and the updates of the folds and of the last run."""
        contender, own = Contender("recipe", {}, COSTS), self.clock(spent)
        outcome = run_rounds(
            contender,
            in_rounds(FOLDS, 1),
            own,
            self.advance,
            lambda _, runs: runs[0] in self.finished,
            rival,
            "accuracy",
        )
        if outcome != "finished":
            return outcome, contender.updates, None
        return outcome, contender.updates, self.train(*final_length(contender, own, 10**6), COSTS.final)


def probe(score):
    scores = {site: restored_scores({"accuracy": score}, {"rows": 300}) for (site,) in FOLDS}
    return Contender("probe", {}, Costs(0, 0, 5), scores=scores)


def test_all_runs_are_of_one_length_and_end_at_the_limit():
    _, folds, final = (machine := Machine()).fit()
    assert [*folds, final] == pytest.approx([(600 - 4 * 8 - 15) / 5 / 0.2] * 5, abs=2)
    assert machine.now == pytest.approx(LIMIT, abs=2)


@pytest.mark.parametrize("start", [0, 100, 250])
@pytest.mark.parametrize("factor", [0.5, 1.5])
def test_on_a_machine_whose_pace_changes_the_model_is_still_like_the_folds(start, factor):
    outcome, folds, final = (machine := Machine(lambda now: factor if now > start else 1)).fit()
    assert outcome == "finished" and 1 / 1.5 <= final / fmean(folds) <= 1.26
    assert machine.now <= 1.1 * LIMIT and (factor < 1 or machine.now > 0.95 * LIMIT)


def test_a_machine_that_all_but_stops_gives_the_folds_up_while_there_is_time_for_a_model():
    outcome, folds, _ = (machine := Machine(lambda now: 4 if now > 230 else 1)).fit()
    assert (outcome, len(folds)) == ("slowed", 2) and machine.now < LIMIT / 2


@pytest.mark.parametrize("kill_at", [1, 2, 3, 4])
def test_a_kill_at_any_round_repeats_no_finished_run(kill_at):
    with pytest.raises(KeyboardInterrupt):
        (machine := Machine(kill_at=kill_at)).fit()
    outcome, folds, final = machine.fit(spent=machine.now - 1)
    assert (outcome, machine.started) == ("finished", 5) and machine.now <= 1.1 * LIMIT
    assert 1 / 1.5 <= final / fmean(folds) <= 1.26


def test_a_kill_in_the_last_run_keeps_the_folds():
    (machine := Machine()).fit()
    outcome, folds, final = machine.fit(spent=LIMIT - COSTS.of([[None]], machine.finished[FOLDS[0]]))
    assert (outcome, machine.started) == ("finished", 4) and final == pytest.approx(fmean(folds), abs=3)


def test_a_contender_that_improves_late_is_not_dropped():
    outcome, folds, _ = Machine(curve=lambda updates: 0.9 if updates > 500 else 0.3).fit(probe(0.8))
    assert (outcome, len(folds)) == ("finished", 4)


@pytest.mark.parametrize(("score", "outcome", "runs"), [(0.5, "behind", 1), (0.77, "finished", 4)])
def test_only_one_that_is_far_behind_at_its_full_length_is_dropped(score, outcome, runs):
    found, folds, _ = Machine(curve=lambda updates: score).fit(probe(0.8))
    assert (found, len(folds)) == (outcome, runs)


def test_on_many_devices_the_run_on_all_sites_goes_beside_the_folds():
    assert in_rounds(FOLDS, 8) == [[*FOLDS, None]] and in_rounds(FOLDS[:3], 2) == [FOLDS[:2], [FOLDS[2], None]]
    assert COSTS.updates_within(LIMIT, in_rounds(FOLDS, 8)) == pytest.approx((600 - 8 - 15) / 0.2)


@pytest.mark.parametrize(
    ("total", "workers", "folds"), [(9000, 1, 5), (3100, 1, 3), (900, 1, 2), (250, 1, 0), (300, 4, 3)]
)
def test_more_folds_come_only_after_ample_length_and_none_if_runs_would_be_undertrained(total, workers, folds):
    def length_with(count):
        return total / len(in_rounds([("x",)] * count, workers))

    assert choose_fold_count(range(2, 6), length_with, full_length=10**6) == folds


@pytest.mark.parametrize(
    ("given", "seconds"),
    [
        ("30m", 1800),
        ("1h30m", 5400),
        ("1.5 Hours", 5400),
        ("90", 90),
        (45, 45),
        ("10 min", 600),
        (timedelta(hours=2), 7200),
    ],
)
def test_limits_as_people_type_them(given, seconds):
    assert schedule.parse_time_limit(given) == seconds


@pytest.mark.parametrize("given", ["", "soon", "0", "-5m", "nan", "inf", "1,5h", "1:30", None, True, "9999999h"])
def test_other_limits_are_refused(given):
    with pytest.raises(UsageError, match="time_limit cannot be"):
        schedule.parse_time_limit(given)
