"""The recipe of the delivered model: its rows, its length, its temperature and its threshold."""

import io
from dataclasses import dataclass, replace
from typing import cast

from ...common.recipe_files import Fields
from ...results.estimate import MUCH_LONGER, is_telling
from ...tasks.classes import RowClasses
from ...tasks.outputs import Outputs
from ...training.calibration import PooledOutputs, choose_thresholds, fit_temperature
from .ladder import Candidate
from .runs import Deadline, EndInTime, logging_to
from .search import Search
from .timed import of_length

AIM, LATEST = 0.02, -0.04
"""Shares of the limit that are left when the final run should have ended, and when it must."""
SAVING_SECONDS = 3
FEWEST_CALIBRATING_ROWS = 100


@dataclass(frozen=True)
class Final:
    candidate: Candidate
    rows: int
    """Of each domain."""
    deadline: Deadline


def final_so_far(search: Search) -> Final:
    """No costlier than a compared run."""
    return Final(_calibrated(search, search.board.chosen), search.state.rows, Deadline(search.clock))


def final_for_the_time_left(search: Search, may_restart: bool) -> Final:
    planner, clock, state, chosen = search.planner, search.clock, search.state, search.board.chosen
    if not chosen.is_timed:
        state.refitted = {chosen.name: (rows := search.rows_for_refit(chosen))}
        return Final(_calibrated(search, chosen), rows, Deadline(clock))
    timed, scoring = planner.timed, planner.final_scoring(chosen)
    longer = timed.compiled_if_faster(chosen)
    seconds = clock.left - scoring - SAVING_SECONDS - AIM * clock.limit
    updates = max(chosen.fields["max_steps"], timed.updates_within(longer, seconds))
    earlier = state.final.get(chosen.name, {"max_steps": 0})
    fields = earlier if earlier["max_steps"] >= updates else _calibrated(search, of_length(longer, updates)).fields
    may_restart = may_restart and fields is not earlier and updates < timed.most_updates(chosen)
    reserve = SAVING_SECONDS + LATEST * clock.limit
    deadline = EndInTime(clock, reserve, scoring / timed.paces[chosen.name].update, may_restart)
    return Final(replace(chosen, fields=fields), search.problem.largest, deadline)


def _calibrated(search: Search, candidate: Candidate) -> Candidate:
    """By the compared runs' outputs for the domains that they left out, unless the user's fields say how."""
    problem, compared, given = search.problem, search.board.chosen, candidate.fields
    outputs = search.board.left_out_outputs(compared) if problem.task.has_row_classes else {}
    updates, longer = (each.get("max_steps", 0) for each in (compared.fields, given))
    is_much_longer = longer > MUCH_LONGER * updates
    if outputs and not is_telling(updates, longer):
        return candidate  # its classes train in balance, so 0.5 is a fair threshold
    if sum(len(logits) for logits, _ in outputs.values()) < FEWEST_CALIBRATING_ROWS or given.get("calibrate"):
        wanted = problem.can_validate and given.get("validation_fraction") != 0 and not given.get("thresholds")
        return replace(candidate, fields=({"choose_thresholds": True} if wanted else {}) | given)
    task, pooled = cast(RowClasses, problem.task), PooledOutputs.of(list(outputs.values()))
    with logging_to(io.StringIO()):
        fitted = float(f"{fit_temperature(pooled, task):.3g}")
    # Longer training is already more confident.
    fields: Fields = {"temperature": given.get("temperature") or (max(1.0, fitted) if is_much_longer else fitted)}
    if problem.needs_threshold and "choose_thresholds" not in given:
        classes = Outputs(task.output_names(problem.dataset), given.get("positive_class"))
        fields["thresholds"] = choose_thresholds(pooled, task, fields["temperature"], classes)
    return replace(candidate, fields=fields | given)
