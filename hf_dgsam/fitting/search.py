"""The contenders in their order: probes, the recipe, its challengers, and then the choice among them."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import torch

from ..common.files import without_local_paths, write_text
from ..common.formatting import duration
from ..common.recipe_files import dump_yaml
from ..common.types import Fields
from ..errors import NonFiniteError, UsageError, require
from ..metrics.table import metric_named
from ..modalities import IMAGES
from ..reports.estimate import COMPARABLE_LENGTH, make_estimate
from ..reports.store import WORK_FOLDER
from ..trainer.profile import rows_run_to_score
from ..trainer.runs.recipe import check_fields, override
from . import schedule
from .devices import Pace, accelerator, time_training, with_fallbacks
from .probes import Probe
from .rules import Recipes, can_end_at_any_update, fixed_parts, full_length, of_length, rows_per_update
from .runs import Runs
from .schedule import AMPLE_UPDATES, FEWEST_UPDATES, LONGEST_LOAD, Contender, Costs, Outcome, Plan, Round, State

logger = logging.getLogger(__name__)

RECIPE_FILE = Path(WORK_FOLDER, "recipe.yaml")
FAILURES = (UsageError, NonFiniteError, torch.OutOfMemoryError)
"""They end one contender, and not the fit."""
PROBE_SHARE, SCORING_SHARE = 0.05, 0.06
"""Of the limit: for a probe's first sample, and for scoring the rows that a recipe's runs leave out."""
NEXT_MODEL_COST = 2.5
"""Times that of the model before it, at the least."""
ENOUGH_PROBED_ROWS = 1500
STRONG_PROBE = 0.6
"""The share of a constant answer's errors that such a probe removes."""
SAVING_SECONDS, PROCESS_START_SECONDS = 2, 20
CHALLENGER_COST = 1.5
TOO_LITTLE_TIME = "There was too little time for it."
STOPPED = {
    "behind": "It was dropped early, since it was far behind at the sites that it had left out by then.",
    "slowed": "The machine became too slow for runs of equal length.",
}
TRAINED, READY_MADE = "a network that trained on your data", "a ready-made network that learnt only its last layer"


def _where(*compared: Contender) -> str:
    """The leaderboard shows scores as delivered, so a lead that counts `adapt` must say so."""
    counts_adapt = any(outcome == "adapted" for each in compared for outcome, _ in each.adapted.values())
    return "At left-out sites" + ", taking the mean of before and after adapting" * counts_adapt


class Search:
    def __init__(self, recipes: Recipes, runs: Runs, state: State, are_given: bool) -> None:
        """`are_given` says whether the user has named the models."""
        self.recipes, self.runs, self.state = recipes, runs, state
        self.problem, self.clock, self._metric = runs.problem, runs.clock, runs.problem.metric
        self._steps: int | None = self.problem.given.get("max_steps")
        self._has_accelerator = bool(accelerator(self.problem.given))
        self._waiting = recipes.probes[: 1 if self._steps and not (are_given or self._has_accelerator) else None]
        self.probe: Probe | None = None
        self.best_probe: Contender | None = None
        self._timed: Fields = {}
        """The recipe as it was timed, without a length."""
        self.board: dict[str, Contender] = {}
        self.not_tried: dict[str, str] = {}
        self.why = "It was the only model that was tried."
        for model, error in recipes.failures.items():
            self.give_up(self._name({"model_name_or_path": model}, "fine-tuned"), model, error)

    def save(self) -> None:
        self.state.seconds = self.clock.spent
        self.state.save(self.runs.output_dir)

    def _name(self, fields: Fields, kind: str) -> str:
        """Folders can share their last part, and their whole paths must not reach a card."""
        named = (each["model_name_or_path"] for each in (*self.recipes.probes, *self.recipes.sizes))
        models = list(dict.fromkeys([*named, *self.recipes.failures]))
        shown = [Path(each).resolve().name if os.path.exists(each) else without_local_paths(each) for each in models]
        place = models.index(fields["model_name_or_path"])
        return f"{shown[place]}{f' ({place + 1})' * (shown.count(shown[place]) > 1)}: {kind}"

    def give_up(self, name: str, model: str, error: Exception) -> None:
        logger.warning("Skipping %s. %s", name, error)
        self.board.pop(name, None)
        self.not_tried[name] = f"It failed. {str(error).replace(model, name.rpartition(': ')[0])}"

    @contextmanager
    def _trying(self, name: str, model: str) -> Iterator[None]:
        try:
            yield
        except FAILURES as error:
            self.give_up(name, model, error)
        self.save()

    def _enter(self, contender: Contender) -> None:
        mean = make_estimate(contender.scores, self._metric, left_out=False)["mean"]
        require(mean is not None, f"{self._metric} is undefined at every left-out site. Choose another metric.")
        self.board[contender.name] = contender
        self.clock.say(f"{contender.name}: {self._metric} {metric_named(self._metric).show(mean)}")

    def _in_words(self, lead: float) -> str:
        metric = metric_named(self._metric)
        return f"{metric.show_change(abs(lead))[1:]}{' points' * metric.is_percent} {'worse' if lead < 0 else 'better'}"

    # Probes

    def try_probes(self, seconds: float, rows: int = 0) -> None:
        """The next models, while each should take under `seconds`, and could then be delivered on so many rows."""
        problem, clock = self.problem, self.clock
        while self._waiting:
            if self.probe and not self._steps and not self._is_affordable(self.probe, NEXT_MODEL_COST, seconds, rows):
                return
            name = self._name(fields := self._waiting.pop(0), "probe")
            with self._trying(name, fields["model_name_or_path"]):
                probe = Probe(name, fields, problem, clock)
                wanted = self._steps * 32 if self._steps else PROBE_SHARE * clock.limit / probe.pace.row
                self.state.probed = self.state.probed or problem.sample_of(wanted)
                # Only images have a network that is cheaper to train than the first probe.
                is_needed = self._steps or not (self.probe or (self.recipes.sizes and problem.modality is IMAGES))
                allowed = seconds if self.probe else clock.limit / 4
                if not is_needed and not self._is_affordable(probe, 1, allowed, rows):
                    self.not_tried[name], self._waiting = TOO_LITTLE_TIME, []  # the others cost more
                    return
                probe.grow(self.state.probed)
                self._enter(found := probe.contender())
                if not self.best_probe or found.lead_over(self.best_probe, self._metric)[0] > 0:
                    self.probe, self.best_probe = probe, found

    def _is_affordable(self, probe: Probe, factor: float, seconds: float, rows: int) -> bool:
        first, last = self.problem.rows(self.state.probed), max(self.state.probed, self.problem.sample_of(rows))
        delivery = self.problem.rows(last) * probe.pace.row + probe.final_seconds(last)
        return factor * first * probe.pace.row <= seconds and factor * delivery <= self.clock.left + self.clock.grace

    def _grown_probe(self) -> Contender:
        """With all the time that is left, for a larger model and for more rows."""
        self.try_probes(self.clock.left / 3, ENOUGH_PROBED_ROWS)
        assert self.probe and self.best_probe
        if not self._steps:
            self.probe.grow(self.problem.largest, by_the_clock=True)
        if self.probe.per_site > self.state.probed:
            self._enter(self.probe.contender())
        return self.board[self.best_probe.name]

    # Fine-tuning

    def _rounds(self, folds: int) -> list[Round]:
        return schedule.in_rounds(self.problem.folds(folds), self.runs.workers)

    def _costs(self, fields: Fields, pace: Pace, folds: int, scored: int) -> Costs:
        problem, adapts = self.problem, fields.get("freeze_batchnorm") is False
        left_out = [len(rows[:scored]) for rows in problem.order.values()]
        fold = pace.row * rows_run_to_score(left_out[:: folds or 1], adapts, keeps_model=False)
        final = pace.row * rows_run_to_score(list(problem.held_out.values()), adapts, keeps_model=True)
        final += pace.read * (sum(left_out) + sum(problem.held_out.values())) + SAVING_SECONDS  # and the baseline
        launch = PROCESS_START_SECONDS if self.runs.workers > 1 else 0
        # A shortened model has other features than the probe. The first run to need a row's computes them.
        head = pace.row * problem.rows(fields.get("probe_rows_per_domain", 0)) * fields.get("drop_last_stage", False)
        fold, final = (fold + head / folds, final) if folds else (fold, final + head)
        return Costs(pace.update, pace.start + fold + launch, pace.start + final)

    def _of_length(self, fields: Fields, updates: float) -> Fields:
        most = full_length(fields, self.problem)
        fields = of_length(fields, int(max(1, min(most, updates))))
        if can_end_at_any_update(fields):  # so that the clock ends a run, and not a forecast
            fields["max_steps"] = min(most, round(COMPARABLE_LENGTH * fields["max_steps"]))
        return fields

    def _plan(self, size: int, fields: Fields, pace: Pace) -> Plan:
        problem, clock, most = self.problem, self.clock, full_length(fields, self.problem)
        rows = most * rows_per_update(fields, problem) if self._steps else SCORING_SHARE * clock.limit / pace.row
        scored, fewest = problem.sample_of(rows), problem.fold_counts[0]

        def length_with(folds: int) -> float:
            return min(most, self._costs(fields, pace, folds, scored).updates_within(clock.left, self._rounds(folds)))

        folds = schedule.choose_fold_count(problem.fold_counts, length_with, most)
        needed = self._costs(fields, pace, fewest, scored).of(self._rounds(fewest), min(FEWEST_UPDATES, most))
        return Plan(size, folds, int(length_with(folds)), scored, clock.spent + needed)

    def _sizes_to_time(self) -> list[int]:
        sizes = list(range(len(self.recipes.sizes)))
        if self.state.plan:
            return [self.state.plan.size]
        if self._steps:
            return sizes[::-1] if self._has_accelerator else sizes[:1]
        if sizes and self.probe and self.problem.modality is not IMAGES:  # the probe is of the same model, then
            rows = FEWEST_UPDATES * rows_per_update(self.recipes.sizes[0], self.problem)
            if 2 * rows * self.probe.pace.row > self.clock.left:
                self.not_tried[self._name(self.recipes.sizes[0], "fine-tuned")] = TOO_LITTLE_TIME
                return []
        return sizes

    def plan_the_recipe(self) -> Contender | None:
        """The largest whose runs still have ample length. With `max_steps`, the device decides."""
        found = None
        for size in self._sizes_to_time():
            name = self._name(fields := dict(self.recipes.sizes[size]), "fine-tuned")
            if self._name(fields, "probe") in self.board and "probe_penalty" in fields:  # it has shown their cost
                fields["probe_rows_per_domain"] = self.problem.given.get("probe_rows_per_domain", self.state.probed)
            self.clock.show(f"timing {name}")
            with self._trying(name, fields["model_name_or_path"]), self.clock.downloading():
                pace = with_fallbacks(partial(time_training, problem=self.problem), fields)
                pace = pace._replace(start=min(pace.start, LONGEST_LOAD))
                plan = self.state.plan or self._plan(size, fields, pace)
                is_ample = plan.folds and plan.updates >= min(AMPLE_UPDATES, full_length(fields, self.problem))
                found = (plan, name, fields, pace) if is_ample or not found else found
                if self._steps or not is_ample:
                    break
        if found is None:
            return None
        plan, name, self._timed, pace = found
        self.state.plan, self.runs.scored = plan, plan.scored
        self.save()
        self._announce(name, plan)
        costs = self._costs(self._timed, pace, plan.folds, plan.scored)
        return Contender(name, self._of_length(self._timed, plan.updates), costs, 1 / pace.row)

    def _announce(self, name: str, plan: Plan) -> None:
        path, reasons = self.runs.output_dir / RECIPE_FILE, self.recipes.describe(self._timed)
        comments = ["The rules' recipe. To change it, edit a copy, and give that as --recipe.", *reasons]
        write_text(path, "".join(f"# {line}\n" for line in comments) + dump_yaml(self.recipes.sizes[plan.size]))
        runs = f"{plan.folds} runs that leave sites out and one on all, each" if plan.folds else "one run on all sites"
        self.clock.say(f"{name}: {runs} of about {max(1, plan.updates):,} updates. The recipe is in {path}.")
        for reason in reasons:
            self.clock.say(reason)

    def _advance(self, contender: Contender, runs: Round, seconds: float) -> None:
        self.runs.advance(contender, runs, seconds)
        self.save()

    def _run_folds(self, contender: Contender, plan: Plan, rival: Contender | None) -> Outcome | None:
        """None if it has failed."""
        with self._trying(contender.name, contender.fields["model_name_or_path"]):
            rounds, is_done = self._rounds(plan.folds), self.runs.has_finished
            outcome = schedule.run_rounds(contender, rounds, self.clock, self._advance, is_done, rival, self._metric)
            if outcome == "finished":
                self._enter(contender)
            else:
                self.not_tried[contender.name] = STOPPED[outcome]
                self.clock.say(f"{contender.name}: {STOPPED[outcome]}")
            return outcome
        return None

    def _best_with_challengers(self, recipe: Contender, plan: Plan) -> Contender:
        """They are tried only if the recipe's runs have left time for as many again."""
        best = recipe
        for title, changes in fixed_parts()["challengers"].items() if "method" not in self.problem.given else ():
            fields = override(recipe.fields | {"max_steps": max(recipe.updates)}, check_fields(changes))
            costs = recipe.costs._replace(update=CHALLENGER_COST * recipe.costs.update)
            rival = Contender(f"{recipe.name} with {title}", fields, costs, recipe.rows_per_second)
            if self._steps or len(self.problem.order) < 3:
                self.not_tried[rival.name] = "It needs three sites or more, and a time_limit without max_steps."
            elif (seconds := costs.of(self._rounds(plan.folds), fields["max_steps"])) > self.clock.left:
                self.not_tried[rival.name] = f"It needs about {duration(seconds)} more."
            elif self._run_folds(rival, plan, best) == "finished":
                lead, noise = rival.lead_over(best, self._metric)
                if lead > noise:
                    self.why = f"{_where(rival, best)}, training with {title} scored {self._in_words(lead)}."
                    best = rival
        return best

    # The choice

    def choose(self, recipe: Contender | None) -> Contender:
        """Fine-tuning, unless a probe is better by more than chance would explain, and can be delivered in time."""
        probe, plan, clock = self.best_probe, self.state.plan, self.clock
        outcome = recipe and plan and (self._run_folds(recipe, plan, probe) if plan.folds else "slowed")
        if recipe and plan and outcome == "finished":
            if probe is None:
                return self._best_with_challengers(recipe, plan)
            lead, noise = probe.lead_over(recipe, self._metric)
            self.why = f"{_where(recipe, probe)}, {TRAINED} scored {self._in_words(-lead)} than {READY_MADE}."
            if lead <= noise or probe.costs.final > clock.left + clock.grace:
                excuse = " Chance can explain that." if lead <= noise else " No time was left to finish the latter."
                self.why += excuse * (lead > 0)
                return self._best_with_challengers(recipe, plan)
        elif recipe and outcome == "slowed" and not self._prefers_probe(recipe):
            return self._without_folds(recipe)
        elif recipe and outcome:
            self.not_tried.setdefault(recipe.name, "There was too little time to compare it.")
            lost = "did far worse" if outcome == "behind" else "could not be tested in the time"
            self.why = f"It is {READY_MADE}. At left-out sites, {TRAINED} {lost}."
        require(probe, f"No model could be used. {' '.join(dict.fromkeys(self.not_tried.values()))}")
        return self._grown_probe()

    def _without_folds(self, recipe: Contender) -> Contender:
        self.not_tried.pop(recipe.name, None)
        self.why = "There was time to train one network well, and none to compare it with others."
        least = self.clock.spent + recipe.costs.of([[None]], 1)
        require(least < 2 * self.clock.limit + 60, f"This takes at least {duration(least)} here. Raise time_limit.")
        fields = self._of_length(self._timed, recipe.costs.updates_within(self.clock.left, [[None]]))
        return Contender(recipe.name, fields, recipe.costs, recipe.rows_per_second)

    def _prefers_probe(self, recipe: Contender) -> bool:
        """Where there is no time to compare them: if it is strong, or if the recipe would be undertrained."""
        if not self.best_probe:
            return False
        found = make_estimate(self.best_probe.scores, self._metric, left_out=False)
        perfect = 0 if metric_named(self._metric).lower_is_better else 1
        errors = [abs(perfect - score) for score in (found["mean"], found["constant"] or perfect)]
        is_undertrained = recipe.costs.updates_within(self.clock.left, [[None]]) < FEWEST_UPDATES
        return is_undertrained or errors[0] < (1 - STRONG_PROBE) * errors[1]
